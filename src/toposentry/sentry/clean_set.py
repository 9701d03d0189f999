"""Splitting the clean images between the detector's fit and its calibration, and screening them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from toposentry.arrays import Arrays, Floats, Integers, Mask, take
from toposentry.detectors import ImageDetector, Scores
from toposentry.detectors.protocol import checked_scores
from toposentry.errors import ToposentryError
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration, Policy
from toposentry.sentry.measuring import worst_readings
from toposentry.stats.extremes import outlier_limit

MIN_IMAGES = 25
_MIN_EXAMPLES = 5
# A fit is refused if more than this share of its images are outliers, unless they are this few.
_MAX_SET_ASIDE, _FEW = 0.05, 6
_ORDINARY = 0.98


@dataclass(frozen=True)
class CleanSet:
    """How the rows of the clean measurements belong together.

    Image i has a row for each of its readings, from row `starts[i]` on. `scenes` lists one image of each
    group of near copies. `is_harmless` marks the images that are no attacks however they score, such as blank
    ones, and `is_trusted` those that a scan will not flag.
    """

    starts: Integers
    scenes: Integers
    is_harmless: Mask
    is_trusted: Mask

    @classmethod
    def of_independent(cls, count: int) -> Self:
        """Images with one reading each, and no copies."""
        return cls(np.arange(count), np.arange(count), np.zeros(count, bool), np.zeros(count, bool))


class TooManyOutliersError(ToposentryError):
    """So many clean images score as attacks do that the rest cannot be trusted. `images` lists them."""

    def __init__(self, images: tuple[int, ...], total: int) -> None:
        super().__init__(
            f"{len(images):,} of the {total:,} clean images score far above the rest, as attacks do"
        )
        self.images = images


def calibrate(
    detector: ImageDetector,
    clean: Arrays,
    seed: int,
    attacked: Arrays | None = None,
    *,
    layout: CleanSet | None = None,
    screen: bool = True,
) -> Calibration:
    """Fit `detector` on a random part of the scenes, and score the other images as a scan would.

    With `screen`, images whose score for `attacked` stands far apart are set aside, and the fit is repeated
    without them. A few attacked images would otherwise raise the threshold above most other attacks.
    """
    layout = layout or CleanSet.of_independent(len(clean["predictions"]))
    counts = np.diff(layout.starts, append=len(clean["predictions"]))
    is_kept = np.ones(len(layout.starts), bool)

    def fit_and_score(*, scores_reference: bool) -> tuple[Integers, Integers, Scores, Floats]:
        scenes = layout.scenes[is_kept[layout.scenes]]
        reference, left = (scenes[part] for part in split(detector, len(scenes), seed))
        check_examples(attacked)
        detector.fit(take(clean, layout.starts[reference]), attacked)
        is_scored = is_kept | layout.is_harmless
        is_scored[reference] = scores_reference
        found = checked_scores(detector, take(clean, np.repeat(is_scored, counts)))
        starts, scores = counts[is_scored].cumsum() - counts[is_scored], np.zeros((2, len(is_kept)))
        scores[:, is_scored] = worst_readings(found.both(), starts, detector.reading_margins)[0]
        return reference, left, found, scores

    screen &= detector.has_light_tail
    reference, left, found, scores = fit_and_score(scores_reference=screen)
    if screen:
        limit = outlier_limit(of_scenes := scores[0, layout.scenes])
        # The many rows of a common scene could raise the threshold without being outliers.
        limits = np.where(layout.is_harmless, min(limit, float(np.quantile(of_scenes, _ORDINARY))), limit)
        is_kept = scores[0] <= limits
    set_aside = tuple(np.flatnonzero(~is_kept & ~layout.is_harmless).tolist())
    if are_too_many(len(set_aside), len(is_kept)):
        raise TooManyOutliersError(set_aside, len(is_kept))
    if not is_kept.all():
        reference, left, found, scores = fit_and_score(scores_reference=False)
    familiar = {
        int(image): float(scores[0, image]) for image in np.flatnonzero(~is_kept & layout.is_harmless)
    }
    scores[:, layout.is_trusted] = -np.inf

    gives_both = found.attacked is not None and found.altered is not None
    policy = Policy(
        Policy.attacked_share if gives_both else float(found.altered is None),
        has_light_tail=detector.has_light_tail,
        reading_margins=detector.reading_margins,
    )
    others = np.setdiff1d(np.flatnonzero(is_kept), reference)
    rows = scores[:, others] if len(others) > len(left) else None
    return Calibration(scores[:, left], policy, rows, set_aside, familiar)


def are_too_many(outliers: int, images: int) -> bool:
    return outliers > max(_FEW, _MAX_SET_ASIDE * images)


def split(detector: ImageDetector, count: int, seed: int) -> list[Integers]:
    """Which of `count` independent images the detector is fitted on, and which calibrate it."""
    check_enough(count)
    shuffled = np.random.default_rng(seed).permutation(count)
    return np.split(shuffled, [min(count // detector.reference_every, detector.max_reference)])


def check_examples(attacked: Arrays | None) -> None:
    if attacked is not None and (count := len(attacked["predictions"])) < _MIN_EXAMPLES:
        raise ToposentryError(
            f"too few attacked examples: {count} that are distinct and not among the clean images; "
            f"give at least {_MIN_EXAMPLES}, and better 50 or more"
        )


def check_enough(count: int) -> None:
    if count < MIN_IMAGES:
        raise ToposentryError(
            f"too few clean images: at most {count} distinct ones; "
            f"give at least 100 for alpha {DEFAULT_ALPHA}, and better 1,000 or more"
        )
