"""A model described as data."""

from dataclasses import dataclass
from typing import Literal

from toposentry.compute.hardware import Precision
from toposentry.models.preprocess import Preprocess


@dataclass(frozen=True)
class ModelSource:
    """Where a model came from. For `code`, `name` is only ever shown, never imported."""

    kind: Literal["hub", "folder", "code"]
    name: str
    revision: str | None = None


@dataclass(frozen=True)
class Layers:
    """Names from `named_modules()`. "" is the network's output, and "NAME:input" what a layer receives."""

    embedding: str
    hidden: str


@dataclass(frozen=True)
class ModelRecipe:
    """All that decides a model's features, but its weights.

    Only zero-shot models have a `template` and a `logit_bias`. With `int8_views`, `Model.embed_views`
    multiplies in 8-bit integers.

    Where a classifier returns several tensors, `output` names the one with the classes' scores.
    `probabilities` says that those come from a softmax or a sigmoid. `is_settled` is false only for a file of
    format 1, which guessed both and read its labels file as plain lines.
    """

    source: ModelSource
    preprocess: Preprocess
    layers: Layers
    labels: tuple[str, ...]
    template: str | None
    precision: Precision
    probabilities: bool = False
    logit_bias: float = 0.0
    int8_views: bool = False
    output: str | None = None
    is_settled: bool = False
