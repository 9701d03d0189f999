"""The description of a model that a `.sentry` file stores."""

from dataclasses import dataclass, field
from typing import Literal

from toposentry.compute.hardware import Precision
from toposentry.models.preprocess import Preprocess

Task = Literal["single-label", "multi-label", "embedding"]


@dataclass(frozen=True)
class ModelSource:
    """A record of where a model came from.

    Attributes:
        kind: `hub` for the Hugging Face Hub, `folder` for a local checkpoint, `file` for an `.onnx` or
            `.pt2` file, or `code` for the user's own model.
        name: The Hub id, the folder's or the file's path, or the name of the user's function or class. The
            name of a function or class in a `.sentry` file is only shown. It is never imported, so that
            opening the file cannot run code.
        revision: The commit of a model on the Hub.
    """

    kind: Literal["hub", "folder", "file", "code"]
    name: str
    revision: str | None = None


@dataclass(frozen=True)
class Layers:
    """The layers that features are read from, by their names in `named_modules()`.

    The name "" means the network's output, and "NAME:input" means the input of the layer NAME. In an
    exported model the names are those of values in its graph, and for a callable they are keys of its result.
    For both, "" means that there is no such layer.

    Attributes:
        embedding: The layer that gives the embedding.
        hidden: The early layer that gives the hidden features.
        tokens: The late layer in which patches and written words are looked for, or "" for none.
            It follows from the network, and so does not tell one model from another.
    """

    embedding: str
    hidden: str
    tokens: str = field(default="", compare=False, repr=False)


@dataclass(frozen=True)
class ModelRecipe:
    """A recipe holds everything that decides a model's features, except its weights.

    Attributes:
        source: Where the model came from.
        preprocess: How images are resized, cropped and normalised.
        layers: The layers that give the embedding and the hidden features.
        labels: The class names, in the order of the logits. An embedding model has none.
        template: A zero-shot model's prompt, with `{}` in place of the class name. It is None for a
            classifier.
        precision: The dtype that the model computes in, `float32` or `bfloat16`.
        probabilities: Whether the class scores come from a softmax or a sigmoid, and so are not logits.
        logit_bias: The number that a zero-shot model such as SigLIP adds to its logits.
        int8_views: Whether `Model.embed_views` multiplies in 8-bit integers.
        output: The key or index of the class scores, for a classifier that returns several tensors.
        is_settled: Whether `probabilities`, `output` and `labels` were checked when the model was loaded. It
            is false in an old `.sentry` file, of format 1. Such sentries guessed the first two, and took each
            line of a labels file as a class name.
        task: Whether the model chooses one class, decides on each label by itself, or gives only an
            embedding.
        thresholds: The probability at which each label of a multi-label model is on. A classifier with a
            single output may have one too. For an embedding model it is the cosine similarity below which an
            attack has moved the embedding away.
        is_precision_named: Whether the user named the precision. A second model then uses no int8 either.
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
    task: Task = "single-label"
    thresholds: tuple[float, ...] = ()
    is_precision_named: bool = field(default=False, compare=False, repr=False)

    @property
    def output_summary(self) -> str:
        """A phrase that says what the model gives, such as "10 classes"."""
        count = f"{len(self.labels):,}"
        phrases = {"single-label": f"{count} classes", "multi-label": f"{count} independent labels"}
        return phrases.get(self.task, "an embedding")

    @property
    def has_sigmoids(self) -> bool:
        """Whether the model's outputs come from sigmoids that are compared with thresholds."""
        return self.probabilities and bool(self.thresholds)
