"""Kernel machines on precomputed distances D, under the kernel exp(-D / scale).

Each reads only the images that it is fitted on, its settings included. Higher scores are more suspicious.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Floats, Integers, Mask

_OUTLIER_SHARE = 0.1
_SCALES, _PENALTIES, _FOLDS = (1.0, 0.3, 3.0), (1.0, 10.0, 100.0), 3
_OPINION_WIDTH, _RIDGE = 0.4, 0.1
_MIN_DENSITY = 1e-300


@dataclass(frozen=True)
class KernelMachine:
    """A weighted sum of kernels at the training images numbered in `support`.

    `weights` has a column for each of the `classes`, or one column if there are none. Where they are all
    positive the sum is a density.
    """

    support: Integers
    weights: Floats
    scale: Floats
    classes: Integers

    def __call__(self, distances: Floats, predictions: Integers) -> Floats:
        """The (m,) scores, from (m, support) `distances` and the model's (m,) `predictions`."""
        # Not a matrix product, because NumPy's BLAS threads would keep spinning through the next model pass.
        sums: Floats = np.einsum("ms,sc->mc", np.exp(-distances / self.scale), self.weights)
        if len(self.classes):
            return doubt(torch.from_numpy(sums), self.classes == predictions[:, None]).numpy()
        return np.arcsinh(-np.log(sums[:, 0] + _MIN_DENSITY)) if (self.weights > 0).all() else sums[:, 0]

    def arrays(self) -> dict[str, Array]:
        return asdict(self)

    @classmethod
    def restore(cls, arrays: Mapping[str, Array]) -> Self:
        return cls(**arrays)


def one_class(distances: Floats, width: float) -> KernelMachine:
    """A one-class SVM on the (n, n) `distances` of clean images, its scale `width` times their median."""
    from sklearn.svm import OneClassSVM

    scale = width * _median(distances)
    return _from_svm(
        OneClassSVM(kernel="precomputed", nu=_OUTLIER_SHARE).fit(np.exp(-distances / scale)), scale
    )


def two_class(distances: Floats, is_attacked: Mask) -> KernelMachine:
    """An SVC of clean against attacked images, its scale and penalty chosen by cross-validated AUC."""
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def search(scale: Floats) -> tuple[GridSearchCV, Floats]:
        classifier = SVC(kernel="precomputed", class_weight="balanced")
        grid = GridSearchCV(classifier, {"C": _PENALTIES}, scoring="roc_auc", cv=_FOLDS)
        return grid.fit(np.exp(-distances / scale), is_attacked), scale

    grid, scale = max(
        (search(factor * _median(distances)) for factor in _SCALES), key=lambda found: found[0].best_score_
    )
    return _from_svm(grid.best_estimator_, scale)


def second_opinion(
    distances: Floats, predictions: Integers, is_attacked: Mask
) -> tuple[KernelMachine, Floats]:
    """A `ridge` classifier that scores how far it doubts a prediction, and the clean images' own doubts."""
    scale = opinion_scale(distances)
    classes, weights, doubts = ridge(np.exp(-distances / scale), predictions, is_attacked)
    return KernelMachine(np.arange(len(distances)), weights, scale, classes), doubts[~is_attacked]


def opinion_scale(distances: Floats) -> Floats:
    return _OPINION_WIDTH * _median(distances)


def ridge(kernel: Floats, predictions: Integers, is_attacked: Mask) -> tuple[Integers, Floats, Floats]:
    """Kernel ridge regression on the model's own `predictions`. An attacked image counts against its class.

    Gives the classes, the (n, classes) weights, and each image's `doubt` in a fit without it.
    """
    classes = np.unique(predictions)
    is_own = predictions[:, None] == classes
    inverse = np.linalg.inv(kernel + _RIDGE * np.eye(len(kernel)))
    targets = (is_own - 1 / len(classes)) * np.where(is_attacked, -1, 1)[:, None]
    weights = inverse @ targets
    held_out = targets - weights / np.diag(inverse)[:, None]
    return classes, weights, doubt(torch.from_numpy(held_out), is_own).numpy()


def doubt(votes: Tensor, is_own: Mask) -> Tensor:
    """The best other class's lead: negative where the votes agree. A class new to the fit has no votes."""
    own = torch.from_numpy(is_own)
    return votes.masked_fill(own, -1).amax(dim=1) - (votes * own).sum(dim=1)


def _median(distances: Floats) -> Floats:
    usable = distances[(distances > 0) & np.isfinite(distances)]
    return np.array([np.median(usable) if len(usable) else 1.0], np.float64)


def _from_svm(svm: Any, scale: Floats) -> KernelMachine:
    # The intercept is left out, as scores are only ever compared with those of clean images.
    return KernelMachine(svm.support_, svm.dual_coef_.T, scale, np.empty(0, np.int64))
