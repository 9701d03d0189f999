"""Turns a detector's scores into p-values and verdicts.

A raw score means nothing until it is compared with those of clean images. `fit` therefore scores some clean
images that the detector did not learn from, and keeps these calibration scores. A new image's p-value is
about the fraction of them that are at least as high as its own (a conformal p-value). Flagging the image when
that is at most alpha gives a false positive rate of at most alpha.

Each image has two scores, one for each kind of verdict, and alpha is split between the two verdicts. Arrays
of scores have the shape (2, n), and `kind` is an index into them: 0 for `attacked`, and 1 for `altered`.

Tests of batches and streams count how many scores exceed each of a few high thresholds. A threshold's *tail
depth* is the fraction of calibration scores above it. Past the highest calibration score, a *fitted tail* (a
generalised Pareto distribution) can extrapolate how rare a score is.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from toposentry.arrays import Floats
from toposentry.detectors import ImageDetector
from toposentry.errors import ToposentryError, is_number
from toposentry.results import Verdict
from toposentry.stats import conformal_p_values
from toposentry.stats.extremes import FITTED_SHARE, FittedTail
from toposentry.stats.tail import DEPTHS, TOLERANCE, Tail

DEFAULT_ALPHA = 0.05
# A fitted tail supports this alpha once it has this many scores. A fit on 1,000 images gives about 800.
_LOW_ALPHA, _LOW_ALPHA_SIZE, _LOW_ALPHA_IMAGES = 0.001, 720, 1_000
# Alpha is multiplied by this, so that rounding in a division cannot turn p = alpha into p > alpha.
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Policy:
    """The settings that turn scores into verdicts. They are saved with the sentry.

    A saved sentry therefore gives the same verdicts after a release changes the defaults.

    Attributes:
        attacked_share: The fraction of alpha that goes to `attacked`. The rest goes to `altered`. It is 0 or
            1 for a detector that gives only one verdict.
        depths: The tail depths at which the batch test counts high scores.
        leeway: For each depth, a further fraction of a batch that may score above that depth's threshold
            before the batch is `attacked`. Harmless changes can double the number of mildly high scores, so
            an excess within the leeway gives `altered`.
        risk: The probability, over fits, that the calibration scores happen to be so low that the batch
            test's false positive rate exceeds alpha.
        tolerance: What is added, at every depth, to the fraction of clean scores that is expected above the
            threshold. It covers small drifts such as rounding.
        has_light_tail: Whether a fitted tail is used. It is copied from the `ImageDetector` at the fit.
        reading_margins: What is subtracted from an image's two scores when its file is decoded in an unusual
            way. It is copied from the `ImageDetector` too.
        storage_margins: The same for every reading of a palette or deep grey file, by `Frame.storage`. It is
            empty unless the clean images were mostly ordinary colour images.
        tail_share: The fraction of the highest scores to which the tail is fitted.
        trusted_up_to: Scans do not flag a trusted image, which is one that recurred among the clean images,
            unless its score for `attacked` is above this. None means no limit.
    """

    attacked_share: float = 0.75
    depths: tuple[float, ...] = DEPTHS
    leeway: tuple[float, ...] = (0.0, 0.0, 0.015, 0.05)
    risk: float = 0.05
    tolerance: float = TOLERANCE
    has_light_tail: bool = False
    reading_margins: tuple[float, float] = (0.0, 0.0)
    trusted_up_to: float | None = None
    storage_margins: dict[str, tuple[float, float]] = field(default_factory=dict)
    tail_share: float = FITTED_SHARE

    def __post_init__(self) -> None:
        if not 0 < self.tail_share <= 1:
            raise ToposentryError(f"tail_share is {self.tail_share}; give a fraction above 0")
        if not 0 <= self.attacked_share <= 1:
            raise ToposentryError(f"attacked_share is {self.attacked_share}; give a number from 0 to 1")
        if len(self.leeway) != len(self.depths):
            raise ToposentryError("the leeway needs a number for each depth")
        pairs = self.reading_margins, *self.storage_margins.values()
        if not all(0 <= margin < math.inf for pair in pairs for margin in pair):
            raise ToposentryError("each reading margin must be a number from 0 up")

    @property
    def shares(self) -> tuple[float, float]:
        """The fractions of alpha for `attacked` and for `altered`."""
        return self.attacked_share, 1 - self.attacked_share


@dataclass(frozen=True)
class PValues:
    """The two p-values of an image or a batch.

    Each has been divided by its verdict's share of alpha, so it can be compared with alpha directly.
    """

    attacked_p_value: float
    altered_p_value: float

    @property
    def p_value(self) -> float:
        """The smaller of the two p-values. The verdict is `clean` if this is above alpha."""
        return min(self.attacked_p_value, self.altered_p_value)

    def verdict(self, alpha: float) -> Verdict:
        """Return the verdict at the false positive rate `alpha`. If both apply, `attacked` wins."""
        if self.attacked_p_value <= alpha * _ROUNDING:
            return "attacked"
        return "altered" if self.altered_p_value <= alpha * _ROUNDING else "clean"


@dataclass(frozen=True)
class Calibration:
    """The scores of clean images that the detector did not learn from.

    Attributes:
        scores: The scores of n independent images, of shape (2, n). A group of near copies gives only one.
        policy: The settings that turn scores into verdicts.
        scores_with_copies: The (2, m) scores with every near copy included, or None if there were no copies.
            A scan judges each copy too, so an image's p-value is the larger of those against the two sets.
        set_aside: The indices of the images that the fit left out as outliers. It is not saved.
        harmless_outliers: The score of each outlier that is known to be harmless, by index. It is not saved.
    """

    scores: Floats
    policy: Policy
    scores_with_copies: Floats | None = None
    set_aside: tuple[int, ...] = field(default=(), compare=False)
    harmless_outliers: dict[int, float] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        for scores in self._score_sets:
            if scores.ndim != 2 or len(scores) != 2 or not scores.size or np.isnan(scores).any():
                raise ToposentryError("the calibration needs two scores for each of its images; fit again")

    @property
    def _score_sets(self) -> list[Floats]:
        return [scores for scores in (self.scores, self.scores_with_copies) if scores is not None]

    @property
    def size(self) -> int:
        """The number of independent calibration images."""
        return int(self.scores.shape[1])

    @property
    def main_verdict(self) -> Verdict:
        """The verdict that an image's reported score is evidence for."""
        return "attacked" if self.policy.attacked_share else "altered"

    @property
    def main_scores(self) -> Floats:
        """The calibration scores for the `main_verdict`."""
        return np.array(self.scores[int(self.main_verdict == "altered")])

    @property
    def smallest_alpha(self) -> float:
        """The lowest alpha that a scan accepts. Below `smallest_exact_alpha` it rests on the fitted tail."""
        has_tail = self.size >= _LOW_ALPHA_SIZE and self.fitted_tail is not None
        return min(self.smallest_exact_alpha, _LOW_ALPHA if has_tail else math.inf)

    @property
    def smallest_exact_alpha(self) -> float:
        """The lowest alpha at which the rank of a score can earn each of the verdicts.

        Only `attacked` has a fitted tail, so no image is called `altered` at a lower alpha.
        """
        return 1 / ((self.size + 1) * min(filter(None, self.policy.shares)))

    def check_alpha(self, alpha: float, detector: ImageDetector) -> None:
        """Raise an error if `alpha` is below `smallest_alpha`, and say how many clean images it needs."""
        if alpha * _ROUNDING < self.smallest_alpha:
            size = math.ceil((self.size + 1) * self.smallest_exact_alpha / alpha / _ROUNDING) - 1
            needed = size + min((size - 1) // (detector.reference_every - 1), detector.max_reference)
            if self.policy.has_light_tail and alpha * _ROUNDING >= _LOW_ALPHA and self.size < _LOW_ALPHA_SIZE:
                needed = min(needed, _LOW_ALPHA_IMAGES)
            raise ToposentryError(
                f"too few clean images for alpha {alpha:g}; fit on at least {needed:,} "
                f"distinct ones, or use an alpha of {round_up(self.smallest_alpha):g} or more"
            )

    def threshold(self, alpha: float, verdict: Verdict | None = None) -> float:
        """Return the score above which an image gets `verdict`, which is by default the main verdict."""
        kind = int((verdict or self.main_verdict) == "altered")
        rate = alpha * _ROUNDING * self.policy.shares[kind]
        if rate * (self.size + 1) < 1 and alpha * _ROUNDING >= self.smallest_alpha:
            tail = self.fitted_tail if kind == 0 else None
            return math.inf if tail is None else max(self._highest(0), tail.threshold(rate))
        ordered = (np.sort(scores[kind]) for scores in self._score_sets)
        return max(float(scores[-max(1, math.floor(rate * (len(scores) + 1)))]) for scores in ordered)

    def p_values(self, kind: int, scores: Floats) -> Floats:
        """Return the p-values of `scores` of any shape, before division by the share of alpha.

        They are conformal down to 1 / (n + 1). Smaller values come from the fitted tail, if there is one.
        """
        flat = scores.ravel()
        p_values = np.max([conformal_p_values(flat, clean[kind]) for clean in self._score_sets], axis=0)
        if kind == 0 and (tail := self.fitted_tail) is not None:
            p_values = np.minimum(p_values, np.where(flat > self._highest(0), tail.chances(flat), 1))
        return np.reshape(p_values, scores.shape)

    def judge_images(self, scores: Floats) -> list[PValues]:
        """Return the p-values of each of m images, from their (2, m) `scores`."""
        p_values = [self.per_share(kind, self.p_values(kind, scores[kind])) for kind in (0, 1)]
        return [PValues(*pair) for pair in np.transpose(p_values).tolist()]

    def per_share(self, kind: int, p_values: Floats) -> Floats:
        """Divide `p_values` by this kind's share of alpha. With a share of 0, they all become 1."""
        share = self.policy.shares[kind]
        return (p_values / share).clip(max=1) if share else np.ones_like(p_values)

    def tail(self, kind: int, *, lenient: bool = False) -> Tail:
        """Return the threshold at each tail depth, with a bound on the fraction of clean scores above it.

        If `lenient`, the policy's leeway is added to the bounds.
        """
        policy = self.policy
        tail = Tail.of(
            self.scores[kind],
            depths=policy.depths,
            risk=policy.risk * policy.shares[kind],
            tolerance=policy.tolerance,
            leeway=policy.leeway if lenient else (),
        )
        tail = Tail(np.append(self._highest(kind), tail.thresholds[1:]), tail.bounds)
        return tail.extended(self.fitted_tail if kind == 0 else None)

    def _highest(self, kind: int) -> float:
        return max(float(scores[kind].max()) for scores in self._score_sets)

    @cached_property
    def fitted_tail(self) -> FittedTail | None:
        """The tail of the scores for `attacked`, if the policy has one and there are enough scores."""
        if not self.policy.has_light_tail:
            return None
        return FittedTail.of(self.scores[0], self._highest(0), top=self.policy.tail_share)


def check_rate(alpha: float) -> None:
    """Raise an error unless `alpha` is a number between 0 and 1."""
    if not is_number(alpha) or not 1e-12 < alpha < 1:
        raise ToposentryError(f"alpha is {alpha!r}; give a false-alarm rate between 0 and 1, such as 0.05")


def round_up(alpha: float) -> float:
    """Round `alpha` up to two significant digits, so that a value shown to the user is one that works."""
    scale = 10.0 ** (1 - math.floor(math.log10(alpha)))
    return math.ceil(alpha * scale / _ROUNDING) / scale
