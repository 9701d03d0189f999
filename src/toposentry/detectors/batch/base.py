"""Holds what the batch detectors share: one model pass per image, and parameters that training may set."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from toposentry.arrays import Arrays, add_prefix, strip_prefix
from toposentry.detectors.protocol import BatchDetector, measure_embeddings
from toposentry.models import Model
from toposentry.stats.training import Parameters


class EmbeddingDetector(BatchDetector):
    """A batch detector that reads the images' embeddings."""

    def __init__(self) -> None:
        self._learnt: Parameters = {}

    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        return measure_embeddings(model, pixels)

    def describe(self, measured: Arrays) -> Arrays:
        return {"embeddings": measured["embeddings"]}

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, add_prefix("learnt", {name: values.numpy() for name, values in self._learnt.items()})

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = cls(**settings)
        learnt = strip_prefix("learnt", arrays)
        detector._learnt = {name: torch.tensor(values) for name, values in learnt.items()}
        return detector
