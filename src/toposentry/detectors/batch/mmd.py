"""Implements `mmd` and `sammd`, which test the maximum mean discrepancy between two samples.

Their kernel has a base factor and, except in `mmd`, a guiding factor. Each factor is a Gaussian kernel on one
representation of the images, such as their pixels or embeddings.

The two-factor kernel is `((1 - floor) * guide + floor) * base`, so two images count as alike only if both
representations are close.
"""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays
from toposentry.detectors.batch.base import EmbeddingDetector
from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels
from toposentry.models import Model
from toposentry.stats import TwoSampleTest
from toposentry.stats.kernels import FLOOR, median_parameters, product_kernel, train_kernel
from toposentry.stats.mmd import kernel_test, squared_distances


class MMD(EmbeddingDetector):
    """Uses a Gaussian kernel on the embeddings alone, as a control for the two-factor kernels.

    Without training, each bandwidth is the median distance among the images of both samples. That median does
    not depend on which sample an image is in, so the permutation test keeps its false positive rate.

    Args:
        floor: The smallest value that the guiding factor can take, between 0 and 1.
    """

    def __init__(self, floor: float = FLOOR) -> None:
        super().__init__()
        if not 0 < floor < 1:
            raise ToposentryError(f"floor is {floor}; give a number between 0 and 1")
        self.floor = floor

    def train(self, clean: Arrays, attacked: Arrays, seed: int) -> Self:
        self._learnt = train_kernel(self._squared_distances(clean, attacked), self.floor)
        return self

    def test(self, reference: Arrays, batch: Arrays, *, permutations: int, seed: int) -> TwoSampleTest:
        squared = self._squared_distances(reference, batch)
        kernel = product_kernel(squared, self._learnt or median_parameters(squared, self.floor))
        return kernel_test(kernel, len(reference["embeddings"]), permutations=permutations, seed=seed)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {"floor": self.floor}, super().state()[1]

    def _squared_distances(self, first: Arrays, second: Arrays) -> list[Tensor]:
        return [squared_distances(points) for points in self._representations(first, second)]

    def _representations(self, first: Arrays, second: Arrays) -> list[Tensor]:
        """Return both samples' points for the kernel's base factor, and then for any guiding factor."""
        return [pooled("embeddings", first, second)]


class SAMMD(MMD):
    """Uses a kernel on the pixels, guided by one on the embeddings (Gao et al., 2021)."""

    keeps_pixels = True

    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        return {**super().measure(model, pixels, seeds), "pixels": to_levels(pixels).flatten(1).numpy()}

    def describe(self, measured: Arrays) -> Arrays:
        return {"embeddings": measured["embeddings"], "pixels": measured["pixels"]}

    def _representations(self, first: Arrays, second: Arrays) -> list[Tensor]:
        return [pooled("pixels", first, second), pooled("embeddings", first, second)]


def pooled(name: str, first: Arrays, second: Arrays) -> Tensor:
    """Return the rows of the array `name` from both samples, as one tensor."""
    return torch.from_numpy(np.concatenate([first[name], second[name]]))
