"""What the two-sample detectors share: one model pass an image, and parameters that training may set."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, prefixed, under
from toposentry.detectors.protocol import embedded
from toposentry.models import Model
from toposentry.stats.training import Parameters


class EmbeddingDetector:
    """The part of `BatchDetector` that a test on embeddings alone needs."""

    passes = 1
    keeps_pixels = False
    holdout_size = 0
    most_images = 6_000

    def __init__(self) -> None:
        self._learnt: Parameters = {}

    def check_model(self, model: Model) -> None:
        """Any model has embeddings."""

    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        return embedded(model, pixels)

    def anchor(self, holdout: Arrays, class_vectors: Floats | None) -> Self:
        return self

    def describe(self, measured: Arrays) -> Arrays:
        return {"embeddings": measured["embeddings"]}

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, prefixed("learnt", {name: values.numpy() for name, values in self._learnt.items()})

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = cls(**settings)
        detector._learnt = {name: torch.tensor(values) for name, values in under("learnt", arrays).items()}
        return detector
