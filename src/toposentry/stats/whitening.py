"""Whitening of feature vectors, and cross-validated scores for the vectors that a fit learns from."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from toposentry.arrays import Floats, Integers

_FOLDS = 5
_MIN_SHRINKAGE = 1e-3


@dataclass(frozen=True)
class Whitening:
    """A linear map that whitens h-dimensional features without holding an h x h matrix.

    It scales the direction `axes[i]` by `gains[i]`, and every direction outside those axes by `gains[-1]`.
    """

    axes: Floats
    gains: Floats

    @classmethod
    def fit(cls, points: Floats) -> Self:
        """Fit to the covariance of (n, h) `points`, shrunk towards a sphere as in Ledoit and Wolf (2004)."""
        from sklearn.covariance import ledoit_wolf_shrinkage

        centred = points - points.mean(axis=0, dtype=np.float64)
        shrinkage = max(ledoit_wolf_shrinkage(centred, assume_centered=True), _MIN_SHRINKAGE)
        _, singular, axes = np.linalg.svd(centred, full_matrices=False)
        variances = np.append(singular**2 / len(centred), 0)
        sphere = variances.sum() / centred.shape[1] or 1.0
        return cls(axes.astype(np.float32), ((1 - shrinkage) * variances + shrinkage * sphere) ** -0.5)

    def __call__(self, features: Floats | torch.Tensor) -> torch.Tensor:
        """Return the whitened (n, h) `features`, in float64 on the CPU."""
        # This uses torch, because NumPy's BLAS threads would keep spinning through the next model pass.
        points, (axes, gains) = torch.as_tensor(features).to("cpu", torch.float64), self._tensors
        return points * gains[-1] + (points @ axes.T * (gains[:-1] - gains[-1])) @ axes

    @cached_property
    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        with torch.inference_mode(False):
            return torch.tensor(self.axes).double(), torch.tensor(self.gains).double()


def held_out(score: Callable[[Integers, Integers], Floats], count: int) -> Floats:
    """Score each of `count` rows by five-fold cross-validation, so that no row is scored by a fit on itself.

    `score` takes the indices of the rows to fit on, and then the indices of the rows to score.
    """
    folds, scores = np.arange(count) % _FOLDS, np.empty(count)
    for fold in range(min(count, _FOLDS)):
        scores[folds == fold] = score(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold))
    return scores
