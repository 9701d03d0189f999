"""From scores to p-values and verdicts, against clean images that the detector was not fitted on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toposentry.arrays import Arrays, Floats, take
from toposentry.detectors import ImageDetector
from toposentry.detectors.protocol import checked_scores
from toposentry.errors import ToposentryError
from toposentry.results import Verdict
from toposentry.stats import conformal_p_values
from toposentry.stats.tail import DEPTHS, TOLERANCE, Tail

DEFAULT_ALPHA = 0.05
FEWEST_IMAGES = 25
_FEWEST_EXAMPLES = 5
# So that rounding in a division cannot turn p = alpha into p > alpha.
_SLACK = 1 + 1e-9


@dataclass(frozen=True)
class Policy:
    """How alpha and `risk`, the share of fits whose batch test may not keep its level, are spent.

    A detector that gives only one verdict has an `attacked_share` of 0 or 1. Harmless changes can double
    the share of mildly high scores, so a batch whose excess is within each depth's `leeway` is `altered`.
    """

    attacked_share: float = 0.75
    depths: tuple[float, ...] = DEPTHS
    leeway: tuple[float, ...] = (0.0, 0.0, 0.015, 0.05)
    risk: float = 0.05
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        if not 0 <= self.attacked_share <= 1:
            raise ToposentryError(f"attacked_share is {self.attacked_share}; give a number from 0 to 1")
        if len(self.leeway) != len(self.depths):
            raise ToposentryError("the leeway needs a number for each depth")

    @property
    def shares(self) -> tuple[float, float]:
        return self.attacked_share, 1 - self.attacked_share


@dataclass(frozen=True)
class Judgement:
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
    """The (2, n) `scores` of the calibration images: for `attacked`, and for `altered`."""

    scores: Floats
    policy: Policy

    def __post_init__(self) -> None:
        if self.scores.ndim != 2 or len(self.scores) != 2 or not self.size or np.isnan(self.scores).any():
            raise ToposentryError("the calibration needs two scores for each of its images; fit again")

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
            needed = size + min((size - 1) // (detector.reference_every - 1), detector.most_reference)
            raise ToposentryError(
                f"too few clean images for alpha {alpha:g}; fit on at least {needed:,} "
                f"distinct ones, or use an alpha of {round_up(self.smallest_alpha):g} or more"
            )

    def threshold(self, alpha: float, verdict: Verdict | None = None) -> float:
        """An image earns the `verdict`, by default the main one, when its score for it is above this."""
        kind = int((verdict or self.main_verdict) == "altered")
        allowed = math.floor(alpha * _SLACK * self.policy.shares[kind] * (self.size + 1))
        return float(np.sort(self.scores[kind])[-allowed])

    def judge_images(self, scores: Floats) -> list[Judgement]:
        """From (2, m) `scores`."""
        p_values = map(conformal_p_values, scores, self.scores, strict=False)
        return [self._judge(pair) for pair in zip(*p_values, strict=True)]

    def tail(self, kind: int, *, lenient: bool = False) -> Tail:
        """Of the scores for `attacked` (0) or `altered` (1). A `lenient` one has the policy's leeway."""
        policy = self.policy
        return Tail.of(
            self.scores[kind],
            depths=policy.depths,
            risk=policy.risk * policy.shares[kind],
            tolerance=policy.tolerance,
            leeway=policy.leeway if lenient else (),
        )

    def judge_batches(self, scores: Floats) -> list[Judgement]:
        """From the (2, batches, m) `scores` of independent images."""

        def tested(kind: int, lenient: bool = False) -> Floats:
            if not (share := self.policy.shares[kind]):
                return np.ones(scores.shape[1])
            return (self.tail(kind, lenient=lenient).p_values(scores[kind]) / share).clip(max=1)

        # Any excess still counts against `clean`, so the leeway changes neither the level nor the p-value.
        excess = tested(0)
        p_values = np.maximum(excess, tested(0, lenient=True)), np.minimum(excess, tested(1))
        return [Judgement(*pair) for pair in np.transpose(p_values).tolist()]

    def _judge(self, p_values: Sequence[float]) -> Judgement:
        pairs = zip(p_values, self.policy.shares, strict=True)
        return Judgement(*(min(1.0, float(p_value) / share) if share else 1.0 for p_value, share in pairs))


def calibrate(
    detector: ImageDetector, clean: Arrays, seed: int, attacked: Arrays | None = None
) -> Calibration:
    """Fit `detector` on a random part of the distinct clean images, and score the rest."""
    scores = checked_scores(detector, fit_on_part(detector, clean, seed, attacked))
    if scores.attacked is None or scores.altered is None:
        return Calibration(scores.both(), Policy(attacked_share=float(scores.altered is None)))
    return Calibration(scores.both(), Policy())


def fit_on_part(detector: ImageDetector, clean: Arrays, seed: int, attacked: Arrays | None) -> Arrays:
    """Fit `detector` on its share of the clean images, and give the others."""
    count = len(clean["predictions"])
    check_enough(count)
    check_examples(attacked)
    shuffled = np.random.default_rng(seed).permutation(count)
    reference, left = np.split(shuffled, [min(count // detector.reference_every, detector.most_reference)])
    detector.fit(take(clean, reference), attacked)
    return take(clean, left)


def check_examples(attacked: Arrays | None) -> None:
    if attacked is not None and (count := len(attacked["predictions"])) < _FEWEST_EXAMPLES:
        raise ToposentryError(
            f"too few attacked examples: {count} that are distinct and not among the clean images; "
            f"give at least {_FEWEST_EXAMPLES}, and better 50 or more"
        )


def check_rate(alpha: float) -> None:
    if not 1e-12 < alpha < 1:
        raise ToposentryError(f"alpha is {alpha}; give a false-alarm rate between 0 and 1, such as 0.05")


def check_enough(count: int) -> None:
    if count < FEWEST_IMAGES:
        raise ToposentryError(
            f"too few clean images: at most {count} distinct ones; "
            f"give at least 100 for alpha {DEFAULT_ALPHA}, and better 1,000 or more"
        )


def round_up(alpha: float) -> float:
    """`alpha` to two significant digits, upwards, so that the figure shown is one that works."""
    scale = 10.0 ** (1 - math.floor(math.log10(alpha)))
    return math.ceil(alpha * scale / _SLACK) / scale
