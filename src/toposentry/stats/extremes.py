"""Estimates how rare a score is when it is above every clean score.

All such scores have the same rank among the clean ones. A distribution that is fitted to the highest clean
scores, the fitted tail, tells them apart.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaincinv

from toposentry.arrays import Floats

# No smaller probability is ever reported, because too few clean scores have been seen to check one.
SMALLEST_CHANCE = 1e-5
# By default the tail is fitted to this share of the highest scores, and needs at least this many.
FITTED_SHARE, _MIN_FITTED = 0.2, 8
# The generalised Pareto shape. An exponential tail has 0, and a larger value makes the tail heavier. The
# second number is added in full for no scores at all, and not at all from `_RELIABLE_SIZE` scores on.
_SHAPE, _EXTRA_SHAPE = 0.05, 0.1
# The scale is an upper confidence limit, which is too low with this probability.
_RISK = 0.1
# Under the fitted tail, n clean scores must have at least this chance of reaching the highest real one.
_HIGHEST_CHANCE = 0.05
# Outliers must be so high that clean scores would explain at most the first fraction of them. A clean score
# must also reach each outlier with a probability below the second number.
_CLEAN_AMONG_OUTLIERS, _OUTLIER_CHANCE = 0.25, 0.006
_MIN_KEPT = 20
# A tail that is fitted to fewer scores than this is unreliable, so it is made heavier, and their outliers
# must be further out.
_RELIABLE_SIZE = 250


@dataclass(frozen=True)
class FittedTail:
    """A generalised Pareto model of the highest clean scores (Pickands, 1975).

    For s above `start`, `P(score > s) = share * (1 + shape * (s - start) / scale) ** (-1 / shape)`.

    The tail is made too heavy on purpose. Its shape is 0.05, or more for a small sample, and its scale is an
    upper confidence limit. Unlike a conformal p-value it is
    a model, so its false positive rate is known from experiments and has no proof.
    """

    start: float
    share: float
    scale: float
    shape: float = _SHAPE

    @classmethod
    def of(
        cls, clean: Floats, highest: float = -np.inf, shape: float | None = None, top: float = FITTED_SHARE
    ) -> Self | None:
        """Fit the fraction `top` of the (n,) `clean` scores. Return None if too few of those differ.

        The tail is then widened until a clean score as high as `highest` is plausible among n scores. By
        default, the `shape` depends on n.
        """
        start = float(np.quantile(clean, min(1 - top, max(0, 1 - 16 / len(clean))), method="lower"))
        excesses = clean[clean > start] - start
        if len(excesses) < _MIN_FITTED or not np.isfinite(excesses).all():
            return None
        share = len(excesses) / len(clean)
        # The sum of k exponential excesses, divided by their scale, has a Gamma(k) law.
        scale = excesses.sum() / gammaincinv(len(excesses), _RISK)
        shape = shape or _SHAPE + _EXTRA_SHAPE * max(0, 1 - len(clean) / _RELIABLE_SIZE)
        widened = (highest - start) / cls(0, share, 1, shape).threshold(_HIGHEST_CHANCE / len(clean))
        return cls(start, share, float(max(scale, widened)), shape)

    def chances(self, scores: Floats) -> Floats:
        """Return the probability that a clean score exceeds each of `scores`, or 1 below `start`."""
        excesses = np.maximum(scores - self.start, 0) / self.scale
        chances = np.maximum(self.share * (1 + self.shape * excesses) ** (-1 / self.shape), SMALLEST_CHANCE)
        return np.where(scores > self.start, chances, 1)

    def threshold(self, chance: float) -> float:
        """Return the score that a clean image exceeds with the probability `chance`."""
        return float(self.start + self.scale * ((self.share / chance) ** self.shape - 1) / self.shape)


def outlier_limit(scores: Floats) -> float:
    """Return the score above which the (n,) `scores` are outliers, or infinity if there are none.

    Each number k of outliers is tested against a tail fitted without the k highest scores, so outliers never
    widen the tail that judges them. The search starts at half of the scores and goes down (Rosner, 1983).
    """
    ordered, size = np.sort(scores), len(scores)
    max_outliers = min(size // 2, size - _MIN_KEPT)
    for count in np.unique(np.geomspace(1, max_outliers, 400).astype(int))[::-1] if max_outliers > 0 else ():
        if (tail := FittedTail.of(ordered[:-count], shape=_SHAPE)) is not None:
            # A lone outlier does little harm, and many clean samples have one, so it must be further out.
            chance = _CLEAN_AMONG_OUTLIERS * (count - 0.9) / size
            limit = tail.threshold(min(_OUTLIER_CHANCE, chance) * min(1, size / _RELIABLE_SIZE) ** 2)
            if ordered[-count] > limit:
                return limit
    return np.inf
