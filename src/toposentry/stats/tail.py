"""The batch test: do more scores lie in the tail than chance allows?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc, betaincinv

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
    batch, clean = as_scores(scores, "scores"), np.sort(as_scores(calibration, "calibration"))
    if len(clean) == 0:
        raise ToposentryError("calibration is empty; give the scores of clean images")
    if not (len(depths) and all(0 <= depth < 1 for depth in depths) and 0 < risk < 1 and 0 <= tolerance < 1):
        raise ToposentryError("give depths and tolerance in [0, 1), and risk in (0, 1)")
    above = np.unique(np.floor(np.asarray(depths) * len(clean)).astype(int))
    thresholds = clean[-1 - above]
    bounds = np.minimum(1, betaincinv(above + 1, len(clean) - above, 1 - risk / len(above)) + tolerance)
    counts = (batch[:, None] > thresholds).sum(axis=0)

    # chances[depth, c] = P(count >= c). Counts are whole, so a depth often cannot come as low as the smallest
    # chance seen; adding the lowest that each can reach is a union bound, and tighter than Bonferroni's.
    chances = bdtrc(np.arange(-1, len(batch)), len(batch), bounds[:, None])
    smallest = chances[np.arange(len(counts)), counts].min()
    p_value = np.where(chances <= smallest, chances, 0).max(axis=1).sum()
    rows = zip(thresholds.tolist(), bounds.tolist(), counts.tolist(), strict=True)
    return TailTest(min(1.0, float(p_value)), tuple(TailDepth(*row) for row in rows))
