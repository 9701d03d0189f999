"""Decides whether each flag of a scan is beyond doubt, or may be chance.

A scan flags about alpha of its clean images, so a large batch always has flags. How much one of them means
therefore depends on how many images were scanned, and not only on its own p-value.

- A flag is *beyond doubt* if at most one clean scan of this size in 100 would hold any image with so high a
  score for `attacked` (Bonferroni's bound). This rests on the fitted tail, and so is empirical. `altered` has
  no fitted tail, and is never beyond doubt.
- A flag is *unlikely to be chance* if the batch test supports its verdict, and the Benjamini-Hochberg
  procedure selects it at a false discovery rate of 10%. That takes many similar flags, or a small batch.
- Any other flag *may be chance*.
"""

from typing import Literal

import numpy as np

from toposentry.arrays import Floats, Mask
from toposentry.results import Report
from toposentry.stats.extremes import SMALLEST_CHANCE, FittedTail

Certainty = Literal["beyond doubt", "unlikely to be chance", "may be chance"]
CERTAINTIES: tuple[Certainty, ...] = ("beyond doubt", "unlikely to be chance", "may be chance")
_RISK_PER_SCAN, _FALSE_DISCOVERY_RATE = 0.01, 0.1
# A smaller batch is judged as one of this size, or a lone image would be beyond doubt at a p-value of 0.01.
_MIN_SIZE = 100
# The smallest p-value that is ever reported, with room for its division by the verdict's share of alpha.
_FLOOR = 2 * SMALLEST_CHANCE
# The batch verdicts that support each verdict on an image. The batch test counts near copies once, so a
# burst of one unlucky clean image gets no support.
_SUPPORTED_BY = {"attacked": ("attacked",), "altered": ("attacked", "altered")}


def certainties(report: Report) -> list[Certainty | None]:
    """Return the certainty of each image's flag, in the order of `report.images`. It is None if unflagged."""
    verdicts = np.array([str(image.verdict) for image in report.images], str)
    # An `attacked` image may have a lower p-value for `altered`, which is no evidence of an attack.
    own = (
        image.attacked_p_value if image.verdict == "attacked" else image.p_value for image in report.images
    )
    p_values = np.array([1.0 if p_value is None else p_value for p_value in own])
    levels = np.full(len(verdicts), None, object)
    is_certain = (verdicts == "attacked") & _is_extreme(report, p_values)
    for verdict, supporters in _SUPPORTED_BY.items():
        # Flags that are beyond doubt are left out, so that they lend no credit to chance flags beside them.
        is_open = (verdicts == verdict) & ~is_certain
        levels[is_open] = "may be chance"
        if report.verdict in supporters:
            levels[_discoveries(np.where(is_open, p_values, 1))] = "unlikely to be chance"
    if report.verdict == "attacked":
        # An image with the smallest p-value that is ever reported does take credit from those beyond doubt.
        is_selected = _discoveries(np.where(verdicts == "attacked", p_values, 1))
        levels[is_selected & (p_values <= _FLOOR)] = "unlikely to be chance"
    levels[is_certain] = "beyond doubt"
    return list(levels)


def _is_extreme(report: Report, p_values: Floats) -> Mask:
    limit = _RISK_PER_SCAN / max(len(p_values), _MIN_SIZE)
    is_extreme: Mask = p_values <= limit
    # A large scan needs a limit below the floor. An image that is at the floor is then judged by its score.
    is_at_floor = p_values <= _FLOOR
    if is_at_floor.any() and (tail := FittedTail.of(report.clean_scores, float(report.clean_scores.max()))):
        scores = np.array([image.score for image in report.images], float)
        is_extreme |= is_at_floor & (scores > tail.threshold(limit))
    return is_extreme


def _discoveries(p_values: Floats) -> Mask:
    """Return which of `p_values` the Benjamini-Hochberg procedure selects."""
    ordered = np.sort(p_values)
    passes = ordered * len(ordered) <= _FALSE_DISCOVERY_RATE * np.arange(1, len(ordered) + 1)
    selected: Mask = p_values <= ordered[passes].max(initial=-1)
    return selected
