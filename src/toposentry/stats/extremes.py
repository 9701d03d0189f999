"""A fitted tail for scores past the highest clean one, where ranks say nothing more."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import gammaincinv

from toposentry.arrays import Floats

# No smaller chance is ever claimed, because too few clean scores have been seen to check one.
SMALLEST_CHANCE = 1e-5
_FITTED_SHARE = 0.2
_MIN_FITTED = 8
# The generalised Pareto shape. An exponential tail has 0, and a larger value makes the tail heavier.
_SHAPE = 0.05
_RISK = 0.1
# The tail must give n clean scores at least this chance of reaching the highest that was seen.
_HIGHEST_CHANCE = 0.05
# Outliers are so high that at most this share of them would be clean, and each has at most this chance.
_CLEAN_AMONG_OUTLIERS, _OUTLIER_CHANCE = 0.25, 0.006
_MIN_KEPT = 20


@dataclass(frozen=True)
class FittedTail:
    """P(score > s) = share * (1 + shape * (s - start) / scale) ^ (-1 / shape), for s above `start`.

    This is a generalised Pareto tail (Pickands, 1975) that is made too heavy on purpose: its shape is above
    that of the scores it was tried on, and its scale is an upper confidence limit. Unlike a conformal
    p-value it is a model, so its rate is measured and not proved.
    """

    start: float
    share: float
    scale: float

    @classmethod
    def of(cls, clean: Floats, highest: float = -np.inf) -> Self | None:
        """Fit the top fifth of the (n,) `clean` scores, or give None if too few of those differ.

        The tail is widened until a clean score of `highest` is no surprise.
        """
        start = float(np.quantile(clean, min(1 - _FITTED_SHARE, max(0, 1 - 16 / len(clean))), method="lower"))
        excesses = clean[clean > start] - start
        if len(excesses) < _MIN_FITTED or not np.isfinite(excesses).all():
            return None
        share = len(excesses) / len(clean)
        # The sum of k exponential excesses, divided by their scale, has a Gamma(k) law.
        scale = excesses.sum() / gammaincinv(len(excesses), _RISK)
        widened = (highest - start) / cls(0, share, 1).threshold(_HIGHEST_CHANCE / len(clean))
        return cls(start, share, float(max(scale, widened)))

    def chances(self, scores: Floats) -> Floats:
        """For each score, the chance that a clean one is higher. It is 1 below the tail's start."""
        excesses = np.maximum(scores - self.start, 0) / self.scale
        chances = np.maximum(self.share * (1 + _SHAPE * excesses) ** (-1 / _SHAPE), SMALLEST_CHANCE)
        return np.where(scores > self.start, chances, 1)

    def threshold(self, chance: float) -> float:
        """The score that has this chance."""
        return float(self.start + self.scale * ((self.share / chance) ** _SHAPE - 1) / _SHAPE)


def outlier_limit(scores: Floats) -> float:
    """The score above which some of the (n,) `scores` stand far apart from the tail of those below.

    It is infinite if none do. Each number k of outliers is tried against a tail fitted without them, from
    half of the scores downwards (Rosner, 1983), so that outliers never widen the tail that they are judged
    by.
    """
    ordered, size = np.sort(scores), len(scores)
    most = min(size // 2, size - _MIN_KEPT)
    for count in np.unique(np.geomspace(1, most, 400).astype(int))[::-1] if most > 0 else ():
        if (tail := FittedTail.of(ordered[:-count])) is not None:
            # A lone outlier does little harm, and many clean samples have one, so it must be further out.
            chance = _CLEAN_AMONG_OUTLIERS * (count - 0.9) / size
            limit = tail.threshold(min(_OUTLIER_CHANCE, chance))
            if ordered[-count] > limit:
                return limit
    return np.inf
