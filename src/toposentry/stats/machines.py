"""SVMs and kernel ridge classifiers on precomputed distances D, with the kernel exp(-D / scale).

Each one chooses its hyperparameters from its training images alone. Higher scores are more suspicious. The
guarded model is the network whose inputs are being checked for attacks.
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
    """A trained SVM or ridge classifier, whose output is a weighted sum of kernels at its training images.

    Attributes:
        support: The indices of the training images that the sum runs over.
        weights: A row for each of those images. There is a column for each class, or one column for an SVM.
            If an SVM's weights are all positive, its sum is a density, and a low density scores high.
        scale: The kernel's scale, as an array of one number.
        classes: The class indices of a ridge classifier. An SVM has none.
    """

    support: Integers
    weights: Floats
    scale: Floats
    classes: Integers

    def __call__(self, distances: Floats, predictions: Integers) -> Floats:
        """Return (m,) scores, from (m, support) `distances` and the guarded model's (m,) `predictions`."""
        # einsum avoids NumPy's BLAS threads, which would keep spinning through the next model pass.
        sums: Floats = np.einsum("ms,sc->mc", np.exp(-distances / self.scale), self.weights)
        if len(self.classes):
            return doubt(torch.from_numpy(sums), self.classes == predictions[:, None]).numpy()
        return np.arcsinh(-np.log(sums[:, 0] + _MIN_DENSITY)) if (self.weights > 0).all() else sums[:, 0]

    def arrays(self) -> dict[str, Array]:
        """Return the arrays to save."""
        return asdict(self)

    @classmethod
    def restore(cls, arrays: Mapping[str, Array]) -> Self:
        """Rebuild the classifier from the result of `arrays`."""
        return cls(**arrays)


def one_class(distances: Floats, width: float) -> KernelMachine:
    """Fit a one-class SVM to clean images' (n, n) `distances`. Its scale is `width` times their median."""
    from sklearn.svm import OneClassSVM

    scale = width * _median(distances)
    svm = OneClassSVM(kernel="precomputed", nu=_OUTLIER_SHARE)
    return _from_svm(svm.fit(np.exp(-distances / scale)), scale)


def two_class(distances: Floats, is_attacked: Mask) -> KernelMachine:
    """Fit an SVM that tells attacked from clean images. Cross-validated AUC chooses its scale and penalty."""
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    def search(scale: Floats) -> tuple[GridSearchCV, Floats]:
        classifier = SVC(kernel="precomputed", class_weight="balanced")
        grid = GridSearchCV(classifier, {"C": _PENALTIES}, scoring="roc_auc", cv=_FOLDS)
        return grid.fit(np.exp(-distances / scale), is_attacked), scale

    searches = (search(factor * _median(distances)) for factor in _SCALES)
    grid, scale = max(searches, key=lambda found: found[0].best_score_)
    return _from_svm(grid.best_estimator_, scale)


def second_opinion(
    distances: Floats, predictions: Integers, is_attacked: Mask
) -> tuple[KernelMachine, Floats]:
    """Fit a `ridge` classifier whose score is how strongly it disagrees with the guarded model.

    Return the classifier, and the leave-one-out scores of the clean training images.
    """
    scale = opinion_scale(distances)
    classes, weights, doubts = ridge(np.exp(-distances / scale), predictions, is_attacked)
    return KernelMachine(np.arange(len(distances)), weights, scale, classes), doubts[~is_attacked]


def opinion_scale(distances: Floats) -> Floats:
    """Return the kernel scale for a ridge classifier, which is a fixed share of the median distance."""
    return _OPINION_WIDTH * _median(distances)


def ridge(kernel: Floats, predictions: Integers, is_attacked: Mask) -> tuple[Integers, Floats, Floats]:
    """Fit kernel ridge regression to the guarded model's own `predictions`.

    The target of an attacked image is negated, so it counts against the class that the guarded model gave it.

    Returns:
        The class indices, the (n, classes) weights, and each image's `doubt` under a fit that leaves it out.
    """
    classes = np.unique(predictions)
    is_own = predictions[:, None] == classes
    targets = (is_own - 1 / len(classes)) * np.where(is_attacked, -1, 1)[:, None]
    weights, held_out = ridge_regression(kernel, targets)
    return classes, weights, doubt(torch.from_numpy(held_out), is_own).numpy()


def ridge_regression(kernel: Floats, targets: Floats) -> tuple[Floats, Floats]:
    """Return the weights for (n, outputs) `targets`, and each row's estimate from the other rows."""
    inverse = np.linalg.inv(kernel + _RIDGE * np.eye(len(kernel)))
    weights = inverse @ targets
    return weights, targets - weights / np.diag(inverse)[:, None]


def doubt(votes: Tensor, is_own: Mask) -> Tensor:
    """Return how far the best other class leads the predicted one, in the (n, classes) ridge outputs `votes`.

    `is_own` marks the class that the guarded model predicted. The result is negative where the ridge
    classifier agrees with that model. A predicted class that the fit never saw has a vote of zero.
    """
    own = torch.from_numpy(is_own)
    return votes.masked_fill(own, -1).amax(dim=1) - (votes * own).sum(dim=1)


def _median(distances: Floats) -> Floats:
    usable = distances[(distances > 0) & np.isfinite(distances)]
    return np.array([np.median(usable) if len(usable) else 1.0], np.float64)


def _from_svm(svm: Any, scale: Floats) -> KernelMachine:
    # The intercept is left out, as scores are only ever compared with those of clean images.
    return KernelMachine(svm.support_, svm.dual_coef_.T, scale, np.empty(0, np.int64))
