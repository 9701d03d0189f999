"""How far feature vectors sit outside a reference cloud: insertion after whitening."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch

from toposentry.arrays import Floats
from toposentry.topology import ReferenceCloud

_FOLDS = 5
_LEAST_SHRINKAGE = 1e-3


@dataclass(frozen=True)
class Novelty:
    """The (n, h) `reference`, and a whitening of it that never needs an h x h matrix.

    The whitening multiplies by `gains[-1]`, except along the rows of `axes`, which have the other gains.
    """

    reference: Floats
    axes: Floats
    gains: Floats

    @classmethod
    def fit(cls, reference: Floats) -> Self:
        """Whiten by the covariance, shrunk towards a sphere as in Ledoit and Wolf (2004)."""
        from sklearn.covariance import ledoit_wolf_shrinkage

        centred = reference - reference.mean(axis=0, dtype=np.float64)
        shrinkage = max(ledoit_wolf_shrinkage(centred, assume_centered=True), _LEAST_SHRINKAGE)
        _, singular, axes = np.linalg.svd(centred, full_matrices=False)
        variances = np.append(singular**2 / len(centred), 0)
        sphere = variances.sum() / centred.shape[1] or 1.0
        return cls(
            reference, axes.astype(np.float32), ((1 - shrinkage) * variances + shrinkage * sphere) ** -0.5
        )

    @classmethod
    def held_out(cls, reference: Floats) -> Floats:
        """The novelty of each reference point to a fit without it. To its own fit it would be zero."""
        folds = np.arange(len(reference)) % _FOLDS
        novelty = np.empty(len(reference))
        for fold in range(_FOLDS):
            novelty[folds == fold] = cls.fit(reference[folds != fold])(reference[folds == fold])
        return novelty

    def __call__(self, features: Floats) -> Floats:
        change: Floats = self._cloud.insert(self._whiten(features)).change.numpy()
        return change

    @cached_property
    def _cloud(self) -> ReferenceCloud:
        return ReferenceCloud(self._whiten(self.reference))

    @cached_property
    def _whitening(self) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.tensor(self.axes).double(), torch.tensor(self.gains).double()

    def _whiten(self, features: Floats) -> torch.Tensor:
        # In torch, because NumPy's BLAS threads would keep spinning through the model pass that follows.
        points, (axes, gains) = torch.tensor(features).double(), self._whitening
        return points * gains[-1] + (points @ axes.T * (gains[:-1] - gains[-1])) @ axes
