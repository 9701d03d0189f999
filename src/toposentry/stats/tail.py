"""The batch test: do more scores lie in the tail than chance allows?"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import bdtrc, betaincinv

from toposentry.arrays import Floats, Integers
from toposentry.errors import ToposentryError
from toposentry.stats.conformal import Scores, as_scores

DEPTHS = (0.0, 0.004, 0.015, 0.05)
TOLERANCE = 0.0005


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
    """The part of `tail_test` that the calibration alone decides, for any number of batches."""

    thresholds: Floats
    bounds: Floats

    @classmethod
    def of(
        cls,
        calibration: Scores,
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

    def counts(self, batches: Floats) -> Integers:
        """(batches, depths), from (batches, m) scores."""
        counts: Integers = (batches[:, :, None] > self.thresholds).sum(axis=1)
        return counts

    def p_values(self, batches: Floats) -> Floats:
        # chances[depth, c] = P(count >= c). Counts are whole, so a depth often cannot come as low as the
        # smallest chance seen; adding the lowest that each can reach is a tighter bound than Bonferroni's.
        size = batches.shape[1]
        chances = bdtrc(np.arange(-1, size), size, self.bounds[:, None])
        smallest = chances[np.arange(len(chances)), self.counts(batches)].min(axis=1)[:, None, None]
        p_values: Floats = np.minimum(1, np.where(chances <= smallest, chances, 0).max(axis=2).sum(axis=1))
        return p_values


def tail_test(
    scores: Scores,
    calibration: Scores,
    *,
    depths: Sequence[float] = DEPTHS,
    risk: float = 0.05,
    tolerance: float = TOLERANCE,
) -> TailTest:
    """Test a batch of (m,) `scores` for an excess of high ones over the (n,) clean `calibration`.

    At each depth the threshold is the calibration score with k = floor(depth * n) above it. The true share of
    clean scores above that is at most Beta(k + 1, n - k) in distribution. The bound is an upper quantile of
    that law (Bates et al., 2023) plus `tolerance`, and the count is compared with Binomial(m, bound).

    For all but the share `risk` of calibration sets every bound is true, and the p-value is then valid for
    that one set, for independent clean scores and at any batch size.
    """
    batch = as_scores(scores, "scores")
    tail = Tail.of(calibration, depths=depths, risk=risk, tolerance=tolerance)
    rows = zip(
        tail.thresholds.tolist(), tail.bounds.tolist(), tail.counts(batch[None])[0].tolist(), strict=True
    )
    return TailTest(float(tail.p_values(batch[None])[0]), tuple(TailDepth(*row) for row in rows))
