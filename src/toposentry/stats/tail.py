"""The batch test: do more scores lie in the tail than chance allows?"""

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
# A fitted depth is left out where more clean scores than this may be expected to pass it.
_MAX_EXPECTED = 0.25


@dataclass(frozen=True)
class TailDepth:
    """`count` scores passed `threshold`, which at most the share `bound` of clean scores pass."""

    threshold: float
    bound: float
    count: int


@dataclass(frozen=True)
class TailTest:
    p_value: float
    depths: tuple[TailDepth, ...]


@dataclass(frozen=True)
class Tail:
    """The part of `tail_test` that the calibration alone decides, for any number of batches.

    At most the share `bounds[d]` of clean scores pass `thresholds[d]`. The first threshold is the highest
    clean score. With a `fitted` tail, the last few depths are that tail's.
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
        """`leeway` is a further tolerance for each depth."""
        clean = np.sort(as_scores(calibration, "calibration"))
        if len(clean) == 0:
            raise ToposentryError("calibration is empty; give the scores of clean images")
        if not (
            len(depths) and all(0 <= depth < 1 for depth in depths) and 0 < risk < 1 and 0 <= tolerance < 1
        ):
            raise ToposentryError("give depths and tolerance in [0, 1), and risk in (0, 1)")
        above, kept = np.unique(np.floor(np.asarray(depths) * len(clean)).astype(int), return_index=True)
        bounds = betaincinv(above + 1, len(clean) - above, 1 - risk / len(above)) + tolerance
        return cls(clean[-1 - above], np.minimum(1, bounds + (np.array(leeway)[kept] if leeway else 0)))

    @property
    def exact_depths(self) -> int:
        """How many of the depths rest on ranks alone."""
        return len(self.bounds) - (0 if self.fitted is None else len(FITTED_BOUNDS))

    def extended(self, fitted: FittedTail | None) -> Self:
        """With depths past the highest clean score, if there is a `fitted` tail."""
        if fitted is None:
            return self
        further = np.maximum([fitted.threshold(bound) for bound in FITTED_BOUNDS], self.thresholds[0])
        return type(self)(np.append(self.thresholds, further), np.append(self.bounds, FITTED_BOUNDS), fitted)

    def chances(self, scores: Floats) -> Floats:
        """For each score, a bound on the share of clean scores that are as high."""
        chances: Floats = np.where(scores[..., None] > self.thresholds, self.bounds, 1).min(axis=-1)
        if self.fitted is None:
            return chances
        return np.where(
            scores > self.thresholds[0], np.minimum(chances, self.fitted.chances(scores)), chances
        )

    def counts(self, batches: Floats) -> Integers:
        """(batches, depths), from (batches, m) scores."""
        counts: Integers = (batches[:, :, None] > self.thresholds).sum(axis=1)
        return counts

    def _bounds_for(self, size: int) -> Floats:
        """A fitted depth is for a few high scores. In a large batch, a small error in it would add up."""
        is_fitted = np.arange(len(self.bounds)) >= self.exact_depths
        return np.where(is_fitted & (size * self.bounds > _MAX_EXPECTED), 1.0, self.bounds)

    def p_values(self, batches: Floats) -> Floats:
        # chances[depth, c] = P(count >= c). Counts are whole, so a depth often cannot come as low as the
        # smallest chance seen; adding the lowest that each can reach is a tighter bound than Bonferroni's.
        size = batches.shape[1]
        chances = bdtrc(np.arange(-1, size), size, self._bounds_for(size)[:, None])
        smallest = chances[np.arange(len(chances)), self.counts(batches)].min(axis=1)[:, None, None]
        p_values: Floats = np.minimum(1, np.where(chances <= smallest, chances, 0).max(axis=2).sum(axis=1))
        return p_values

    def grouped_p_value(self, counts: Floats, size: int) -> float:
        """For (depths,) `counts` that add up `size` independent shares from 0 to 1, not zeros and ones.

        A group's share of members past a threshold is the mean of their e-values, times the bound. Such a sum
        S is less spread than the binomial B with the same mean (Hoeffding, 1956), so for every h below c,
        P(S >= c) <= E max(B - h, 0) / (c - h). The best h is taken, and the depths are joined by Bonferroni.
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
    """Test a batch of (m,) `scores` for an excess of high ones over the (n,) clean `calibration`.

    At each depth the threshold is the calibration score with k = floor(depth * n) above it. The true share of
    clean scores above that is at most Beta(k + 1, n - k) in distribution. The bound is an upper quantile of
    that law (Bates et al., 2023) plus `tolerance`, and the count is compared with Binomial(m, bound).

    For all but the share `risk` of calibration sets every bound is true, and the p-value is then valid for
    that one set, for independent clean scores and at any batch size.

    With `extend`, three more depths lie past the highest calibration score, so that the size of a score
    counts as well as its rank. Their bounds come from a `FittedTail`, which suits light-tailed scores only.
    """
    batch = as_scores(scores, "scores")
    tail = Tail.of(calibration, depths=depths, risk=risk, tolerance=tolerance)
    tail = tail.extended(
        FittedTail.of(as_scores(calibration, "calibration"), tail.thresholds[0]) if extend else None
    )
    rows = zip(
        tail.thresholds.tolist(), tail.bounds.tolist(), tail.counts(batch[None])[0].tolist(), strict=True
    )
    return TailTest(float(tail.p_values(batch[None])[0]), tuple(TailDepth(*row) for row in rows))
