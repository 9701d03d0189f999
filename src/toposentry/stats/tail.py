"""Tests whether a batch has more high scores than a clean batch of its size plausibly would.

The test looks at several tail depths. A depth of 0.05 sets a threshold that 5% of the calibration scores
exceed, and a depth of 0 sets it at the highest of them. Calibration scores are those of images that are known
to be clean. A fitted tail is a distribution fitted to the highest of them, which adds depths beyond them all.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtrc, betaincinv

from toposentry.arrays import Floats, Integers
from toposentry.errors import ToposentryError
from toposentry.stats.conformal import ScoreValues, as_scores
from toposentry.stats.extremes import SMALLEST_CHANCE, FittedTail

DEPTHS = (0.0, 0.004, 0.015, 0.05)
TOLERANCE = 0.0005
# The bounds of the depths that a fitted tail adds.
FITTED_BOUNDS = (1e-3, 1e-4, SMALLEST_CHANCE)
# A fitted depth is left out where more clean scores than this may be expected above its threshold.
_MAX_EXPECTED = 0.25


@dataclass(frozen=True)
class TailDepth:
    """What `tail_test` found at one depth of the tail.

    Attributes:
        threshold: The score at which this depth begins.
        bound: An upper confidence bound on the share of clean scores above the threshold.
        count: The number of the batch's scores above the threshold.

    Example:
        >>> (depth,) = tail_test([50, 200, 300], calibration=np.arange(100), depths=[0.05]).depths
        >>> depth.threshold, round(depth.bound, 2), depth.count
        (94.0, 0.1, 2)
    """

    threshold: float
    bound: float
    count: int


@dataclass(frozen=True)
class TailTest:
    """The result of `tail_test`.

    Attributes:
        p_value: The p-value of the whole batch. A low value means that too many of its scores are high.
        depths: The threshold, bound and count at each depth. Depths with the same rank among the calibration
            scores appear once.

    Example:
        >>> test = tail_test([50, 200, 300], calibration=np.arange(100), depths=[0, 0.05])
        >>> test.p_value < 0.05, [depth.count for depth in test.depths]
        (True, [2, 2])
    """

    p_value: float
    depths: tuple[TailDepth, ...]


@dataclass(frozen=True)
class Tail:
    """The thresholds and bounds of `tail_test`. They depend on the calibration alone, so batches share them.

    At most the share `bounds[d]` of clean scores exceed `thresholds[d]`. The first threshold is the highest
    clean score. If there is a `fitted` tail, the last three depths come from it.
    """

    thresholds: Floats
    bounds: Floats
    fitted: FittedTail | None = None

    @classmethod
    def of(
        cls,
        calibration: ScoreValues,
        *,
        depths: Sequence[float],
        risk: float,
        tolerance: float,
        leeway: Sequence[float] = (),
    ) -> Self:
        """Compute the thresholds and bounds from the clean `calibration` scores, as `tail_test` describes.

        `leeway` has one number for each depth, which is added to its bound on top of `tolerance`.
        """
        clean = np.sort(as_scores(calibration, "calibration"))
        if len(clean) == 0:
            raise ToposentryError("calibration is empty; give the scores of clean images")
        if not (len(depths) and all(0 <= share < 1 for share in (*depths, tolerance)) and 0 < risk < 1):
            raise ToposentryError("give depths and tolerance in [0, 1), and risk in (0, 1)")
        above, kept = np.unique(np.floor(np.asarray(depths) * len(clean)).astype(int), return_index=True)
        bounds = betaincinv(above + 1, len(clean) - above, 1 - risk / len(above)) + tolerance
        return cls(clean[-1 - above], np.minimum(1, bounds + (np.array(leeway)[kept] if leeway else 0)))

    @property
    def exact_depths(self) -> int:
        """The number of depths that rest on ranks alone, and not on the fitted tail."""
        return len(self.bounds) - (0 if self.fitted is None else len(FITTED_BOUNDS))

    def extended(self, fitted: FittedTail | None) -> Self:
        """Return this tail with three more depths past the highest clean score, unless `fitted` is None."""
        if fitted is None:
            return self
        further = np.maximum([fitted.threshold(bound) for bound in FITTED_BOUNDS], self.thresholds[0])
        return type(self)(np.append(self.thresholds, further), np.append(self.bounds, FITTED_BOUNDS), fitted)

    def chances(self, scores: Floats) -> Floats:
        """Return, for each score, an upper bound on the share of clean scores that are as high."""
        chances: Floats = np.where(scores[..., None] > self.thresholds, self.bounds, 1).min(axis=-1)
        if self.fitted is None:
            return chances
        fitted = np.minimum(chances, self.fitted.chances(scores))
        return np.where(scores > self.thresholds[0], fitted, chances)

    def counts(self, batches: Floats) -> Integers:
        """Count the (batches, m) scores above each threshold. The result has the shape (batches, depths)."""
        counts: Integers = (batches[:, :, None] > self.thresholds).sum(axis=1)
        return counts

    def _bounds_for(self, size: int) -> Floats:
        """Return the bounds for a batch of `size` scores. A bound of 1 switches its depth off.

        The fitted depths are meant to catch a few very high scores. They are switched off in a large batch,
        where a small error in the fit would add up.
        """
        is_fitted = np.arange(len(self.bounds)) >= self.exact_depths
        return np.where(is_fitted & (size * self.bounds > _MAX_EXPECTED), 1.0, self.bounds)

    def p_values(self, batches: Floats) -> Floats:
        """Return the p-value of each row of the (batches, m) independent scores."""
        # chances[depth, c] = P(count >= c). Counts are whole, so a depth often cannot come as low as the
        # smallest chance seen; adding the lowest that each can reach is a tighter bound than Bonferroni's.
        size = batches.shape[1]
        chances = bdtrc(np.arange(-1, size), size, self._bounds_for(size)[:, None])
        smallest = chances[np.arange(len(chances)), self.counts(batches)].min(axis=1)[:, None, None]
        p_values: Floats = np.minimum(1, np.where(chances <= smallest, chances, 0).max(axis=2).sum(axis=1))
        return p_values

    def grouped_p_value(self, counts: Floats, size: int) -> float:
        """Return the p-value of a batch of `size` independent groups of images, such as near copies.

        Each group adds to the (depths,) `counts` the share of its members above each threshold. That share
        is the mean of their e-values, times the bound. Such a sum S is less spread than the binomial B with
        the same mean (Hoeffding, 1956), so `P(S >= c) <= E[max(B - h, 0)] / (c - h)` for every h below c. The
        best h is taken, and Bonferroni's rule joins the depths.
        """
        cuts = np.arange(size)
        excesses = np.cumsum(bdtrc(cuts, size, self._bounds_for(size)[:, None])[:, ::-1], axis=1)[:, ::-1]
        gaps = counts[:, None] - cuts
        chances = np.divide(excesses, gaps, out=np.ones_like(excesses), where=gaps > 0)
        return min(1.0, len(self.bounds) * float(chances.min(initial=1)))


def tail_test(
    scores: ScoreValues,
    calibration: ScoreValues,
    *,
    depths: Sequence[float] = DEPTHS,
    risk: float = 0.05,
    tolerance: float = TOLERANCE,
    extend: bool = False,
) -> TailTest:
    """Test whether a batch has more high scores than clean images would give.

    At each depth, the threshold is the calibration score with `k = floor(depth * n)` scores above it. The
    true share of clean scores above that is at most Beta(k + 1, n - k) in distribution. The bound is an upper
    quantile of that distribution (Bates et al., 2023) plus `tolerance`, and the batch's count above the
    threshold is compared with Binomial(m, bound).

    The bounds are estimated from `calibration`, and are all true with a probability of at least 1 - `risk`.
    If they are, then P(p <= a) <= a for a batch of independent clean scores of any size, however often the
    same calibration scores are reused.

    Args:
        scores: The (m,) scores of the batch. Higher means more suspicious.
        calibration: The (n,) scores of clean images.
        depths: The shares of the calibration scores that lie above each threshold, each in [0, 1).
        risk: The probability, over calibration sets, that any of the bounds is too low.
        tolerance: An addition to every bound, which covers small drifts such as rounding.
        extend: Whether to add three depths past the highest calibration score, so that a score far above that
            one counts for more than a score just above it. Their bounds come from a generalised Pareto fit,
            which suits light-tailed scores only, and the guarantee above does not cover them.

    Returns:
        The p-value, and the threshold, bound and count at each depth.

    Example:
        >>> calibration, batch = np.split(np.random.default_rng(0).normal(size=1100), [1000])
        >>> tail_test(batch, calibration).p_value > 0.05
        True
        >>> batch[:10] += 6
        >>> tail_test(batch, calibration).p_value < 0.001
        True
    """
    batch = as_scores(scores, "scores")
    tail = Tail.of(calibration, depths=depths, risk=risk, tolerance=tolerance)
    if extend:
        tail = tail.extended(FittedTail.of(as_scores(calibration, "calibration"), tail.thresholds[0]))
    columns = tail.thresholds.tolist(), tail.bounds.tolist(), tail.counts(batch[None])[0].tolist()
    return TailTest(float(tail.p_values(batch[None])[0]), tuple(map(TailDepth, *columns, strict=True)))
