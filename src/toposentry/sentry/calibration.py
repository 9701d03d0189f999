"""From scores to p-values and verdicts, against clean images that the detector was not fitted on."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from toposentry.arrays import Floats
from toposentry.detectors import ImageDetector
from toposentry.errors import ToposentryError, is_number
from toposentry.results import Verdict
from toposentry.stats import conformal_p_values
from toposentry.stats.extremes import FittedTail
from toposentry.stats.tail import DEPTHS, TOLERANCE, Tail

DEFAULT_ALPHA = 0.05
# So that rounding in a division cannot turn p = alpha into p > alpha.
_SLACK = 1 + 1e-9


@dataclass(frozen=True)
class Policy:
    """How alpha and `risk`, the share of fits whose batch test may not keep its level, are spent.

    A detector that gives only one verdict has an `attacked_share` of 0 or 1. Harmless changes can double
    the share of mildly high scores, so a batch whose excess is within each depth's `leeway` is `altered`.

    `has_light_tail` and `reading_margins` are the detector's, as they were at the fit. A trusted image that
    scores above `trusted_up_to` for `attacked` is judged like any other.
    """

    attacked_share: float = 0.75
    depths: tuple[float, ...] = DEPTHS
    leeway: tuple[float, ...] = (0.0, 0.0, 0.015, 0.05)
    risk: float = 0.05
    tolerance: float = TOLERANCE
    has_light_tail: bool = False
    reading_margins: tuple[float, float] = (0.0, 0.0)
    trusted_up_to: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.attacked_share <= 1:
            raise ToposentryError(f"attacked_share is {self.attacked_share}; give a number from 0 to 1")
        if len(self.leeway) != len(self.depths):
            raise ToposentryError("the leeway needs a number for each depth")
        if not all(0 <= margin < math.inf for margin in self.reading_margins):
            raise ToposentryError("each reading margin must be a number from 0 up")

    @property
    def shares(self) -> tuple[float, float]:
        return self.attacked_share, 1 - self.attacked_share


@dataclass(frozen=True)
class PValues:
    """p-values of an image or a batch. Each kind's is divided by its share, and so compares with alpha."""

    attacked_p_value: float
    altered_p_value: float

    @property
    def p_value(self) -> float:
        return min(self.attacked_p_value, self.altered_p_value)

    def verdict(self, alpha: float) -> Verdict:
        if self.attacked_p_value <= alpha * _SLACK:
            return "attacked"
        return "altered" if self.altered_p_value <= alpha * _SLACK else "clean"


@dataclass(frozen=True)
class Calibration:
    """The (2, n) `scores` of the calibration images: for `attacked`, and for `altered`.

    Those images are independent: one stands for each group of near copies. Where there were such groups,
    `rows` holds the (2, m) scores of all their members as well, since a scan judges each of them too.
    `set_aside` lists the images that the fit left out as outliers, and `familiar` gives the score of each
    outlier that is known to be harmless. They serve the fit's caller, and are not saved.
    """

    scores: Floats
    policy: Policy
    rows: Floats | None = None
    set_aside: tuple[int, ...] = field(default=(), compare=False)
    familiar: dict[int, float] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for scores in self._samples:
            if scores.ndim != 2 or len(scores) != 2 or not scores.size or np.isnan(scores).any():
                raise ToposentryError("the calibration needs two scores for each of its images; fit again")

    @property
    def _samples(self) -> list[Floats]:
        return [self.scores] if self.rows is None else [self.scores, self.rows]

    @property
    def size(self) -> int:
        return int(self.scores.shape[1])

    @property
    def main_verdict(self) -> Verdict:
        """The verdict that an image's reported score is evidence for."""
        return "attacked" if self.policy.attacked_share else "altered"

    @property
    def main_scores(self) -> Floats:
        return np.array(self.scores[int(self.main_verdict == "altered")])

    @property
    def smallest_alpha(self) -> float:
        """Below this, even a score above all the clean ones could not earn every verdict."""
        return 1 / ((self.size + 1) * min(filter(None, self.policy.shares)))

    def check_alpha(self, alpha: float, detector: ImageDetector) -> None:
        if alpha * _SLACK < self.smallest_alpha:
            size = math.ceil((self.size + 1) * self.smallest_alpha / alpha / _SLACK) - 1
            needed = size + min((size - 1) // (detector.reference_every - 1), detector.max_reference)
            raise ToposentryError(
                f"too few clean images for alpha {alpha:g}; fit on at least {needed:,} "
                f"distinct ones, or use an alpha of {round_up(self.smallest_alpha):g} or more"
            )

    def threshold(self, alpha: float, verdict: Verdict | None = None) -> float:
        """An image earns the `verdict`, by default the main one, when its score for it is above this."""
        kind = int((verdict or self.main_verdict) == "altered")
        rate = alpha * _SLACK * self.policy.shares[kind]
        ordered = (np.sort(scores[kind]) for scores in self._samples)
        return max(float(scores[-max(1, math.floor(rate * (len(scores) + 1)))]) for scores in ordered)

    def p_values(self, kind: int, scores: Floats) -> Floats:
        """Of `scores` of any shape, for `attacked` (0) or `altered` (1), before division by the kind's share.

        They are conformal down to 1 / (n + 1), which decides every verdict on an image, and fitted below
        that.
        """
        flat = scores.ravel()
        p_values = np.max([conformal_p_values(flat, clean[kind]) for clean in self._samples], axis=0)
        if (fitted := self._fitted_tail if kind == 0 else None) is not None:
            p_values = np.where(
                flat > self._highest(kind), np.minimum(p_values, fitted.chances(flat)), p_values
            )
        return np.reshape(p_values, scores.shape)

    def judge_images(self, scores: Floats) -> list[PValues]:
        """From (2, m) `scores`."""
        p_values = [self.per_share(kind, self.p_values(kind, scores[kind])) for kind in (0, 1)]
        return [PValues(*pair) for pair in np.transpose(p_values).tolist()]

    def per_share(self, kind: int, p_values: Floats) -> Floats:
        """`p_values` divided by their kind's share of alpha."""
        share = self.policy.shares[kind]
        return (p_values / share).clip(max=1) if share else np.ones_like(p_values)

    def tail(self, kind: int, *, lenient: bool = False) -> Tail:
        """Of the scores for `attacked` (0) or `altered` (1). A `lenient` one has the policy's leeway."""
        policy = self.policy
        tail = Tail.of(
            self.scores[kind],
            depths=policy.depths,
            risk=policy.risk * policy.shares[kind],
            tolerance=policy.tolerance,
            leeway=policy.leeway if lenient else (),
        )
        tail = Tail(np.append(self._highest(kind), tail.thresholds[1:]), tail.bounds)
        return tail.extended(self._fitted_tail if kind == 0 else None)

    def _highest(self, kind: int) -> float:
        return max(float(scores[kind].max()) for scores in self._samples)

    @cached_property
    def _fitted_tail(self) -> FittedTail | None:
        return FittedTail.of(self.scores[0], self._highest(0)) if self.policy.has_light_tail else None


def check_rate(alpha: float) -> None:
    if not is_number(alpha) or not 1e-12 < alpha < 1:
        raise ToposentryError(f"alpha is {alpha!r}; give a false-alarm rate between 0 and 1, such as 0.05")


def round_up(alpha: float) -> float:
    """`alpha` to two significant digits, upwards, so that the figure shown is one that works."""
    scale = 10.0 ** (1 - math.floor(math.log10(alpha)))
    return math.ceil(alpha * scale / _SLACK) / scale
