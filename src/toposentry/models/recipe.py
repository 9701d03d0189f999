"""A model described as data."""

from dataclasses import dataclass
from typing import Literal

from toposentry.models.preprocess import Preprocess

Precision = Literal["float32", "bfloat16"]


@dataclass(frozen=True)
class Source:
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

    Only zero-shot models have a `template` and a `logit_bias`. `probabilities` says that the network ends in
    softmax or sigmoid. With `int8_views`, `Model.rough` multiplies in 8-bit integers.
    """

    source: Source
    preprocess: Preprocess
    layers: Layers
    labels: tuple[str, ...]
    template: str | None
    precision: Precision
    probabilities: bool = False
    logit_bias: float = 0.0
    int8_views: bool = False
