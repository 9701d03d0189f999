"""From scores to p-values and verdicts, against clean images that the detector was not fitted on."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from toposentry.arrays import Array, Floats
from toposentry.detectors import Arrays, ImageDetector
from toposentry.errors import ToposentryError
from toposentry.results import Verdict
from toposentry.sentry.measuring import take
from toposentry.stats import conformal_p_values, tail_test
from toposentry.stats.tail import DEPTHS, TOLERANCE

DEFAULT_ALPHA = 0.05
FEWEST_IMAGES = 25
_REFERENCE_EVERY = 5
_MOST_REFERENCE = 2_000
# So that rounding in a division cannot turn p = alpha into p > alpha.
_SLACK = 1 + 1e-9


@dataclass(frozen=True)
class Policy:
    """How alpha and `risk`, the share of fits whose batch test may not keep its level, are spent."""

    attacked_share: float = 0.75
    depths: tuple[float, ...] = DEPTHS
    risk: float = 0.05
    tolerance: float = TOLERANCE

    def __post_init__(self) -> None:
        if not 0 < self.attacked_share < 1:
            raise ToposentryError(f"attacked_share is {self.attacked_share}; give a number between 0 and 1")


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
    """The two scores of each calibration image."""

    attacked: Floats
    altered: Floats
    policy: Policy

    @property
    def smallest_alpha(self) -> float:
        """Below this, even a score above all the clean ones could not earn both verdicts."""
        return 1 / ((len(self.attacked) + 1) * self._smaller_share)

    @property
    def _smaller_share(self) -> float:
        return min(self.policy.attacked_share, 1 - self.policy.attacked_share)

    def images_needed(self, alpha: float) -> int:
        calibration = math.ceil(1 / (alpha * self._smaller_share) / _SLACK) - 1
        return calibration + min((calibration - 1) // (_REFERENCE_EVERY - 1), _MOST_REFERENCE)

    def check_alpha(self, alpha: float) -> None:
        check_rate(alpha)
        if alpha * _SLACK < self.smallest_alpha:
            raise ToposentryError(
                f"too few clean images for alpha {alpha:g}; fit on at least {self.images_needed(alpha):,} "
                f"distinct ones, or use an alpha of {round_up(self.smallest_alpha):g} or more"
            )

    def threshold(self, alpha: float) -> float:
        """An image is `attacked` when its score is above this."""
        allowed = math.floor(alpha * _SLACK * self.policy.attacked_share * (len(self.attacked) + 1))
        return float(np.sort(self.attacked)[-allowed])

    def judge_images(self, attacked: Floats, altered: Floats) -> list[Judgement]:
        p_values = conformal_p_values(attacked, self.attacked), conformal_p_values(altered, self.altered)
        return [self._judge(*pair) for pair in zip(*p_values, strict=True)]

    def judge_batch(self, attacked: Floats, altered: Floats, identities: Array) -> Judgement:
        """Images of one identity count once: the test needs independent images, which copies are not."""
        policy, rows = self.policy, np.unique(identities, return_index=True)[1]
        test = partial(tail_test, depths=policy.depths, tolerance=policy.tolerance)
        attacked_risk = policy.risk * policy.attacked_share
        return self._judge(
            test(attacked[rows], self.attacked, risk=attacked_risk).p_value,
            test(altered[rows], self.altered, risk=policy.risk - attacked_risk).p_value,
        )

    def _judge(self, attacked: float, altered: float) -> Judgement:
        share = self.policy.attacked_share
        return Judgement(min(1.0, float(attacked) / share), min(1.0, float(altered) / (1 - share)))


def calibrate(detector: ImageDetector, clean: Arrays, seed: int) -> Calibration:
    """Fit `detector` on a random fifth of the distinct clean images, and score the rest.

    Most go to calibration because the batch test's power rests on knowing the far tail.
    """
    count = len(clean["predictions"])
    check_enough(count)
    shuffled = np.random.default_rng(seed).permutation(count)
    reference, held_out = np.split(shuffled, [min(count // _REFERENCE_EVERY, _MOST_REFERENCE)])
    scores = detector.fit(take(clean, reference)).score(take(clean, held_out))
    return Calibration(scores.attacked, scores.altered, Policy())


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
