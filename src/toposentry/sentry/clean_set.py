"""Fits a per-image detector on some of the clean images, and calibrates it on the others.

A detector gives low scores to the images that it learnt from, so those cannot show what a new clean image
scores. The clean images are therefore split at random into a reference, for the detector's `fit`, and a
calibration set. The split is over scenes (groups of near copies), each of which is represented by one image.

The clean images are also screened. A few attacked images among them would raise the threshold, which is the
score above which an image is flagged, until most other attacks passed. Images that score far above the rest
are set aside, and the detector is fitted again without them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from toposentry.arrays import Array, Arrays, Floats, Integers, Mask, take
from toposentry.detectors import ImageDetector, Scores
from toposentry.detectors.protocol import checked_scores
from toposentry.errors import ToposentryError
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration, Policy
from toposentry.sentry.measuring import worst_readings
from toposentry.stats.extremes import outlier_limit

MIN_IMAGES = 25
_MIN_EXAMPLES = 5
# A fit is refused if its outliers exceed both this fraction of its images and this count.
_MAX_OUTLIER_SHARE, _MAX_OUTLIER_COUNT = 0.05, 6
# An image that is known to be harmless is left out of the calibration if its score is above this quantile of
# the scenes' scores.
_HARMLESS_QUANTILE = 0.98
# The number of calibration images at which `altered` can be reached with its share of the default alpha.
_ENOUGH_FOR_DEFAULT_ALPHA = round(1 / (DEFAULT_ALPHA * (1 - Policy.attacked_share))) - 1


@dataclass(frozen=True)
class CleanLayout:
    """Says which rows belong together in the arrays that a detector's `measure` gave for the clean images.

    An image has one row for each of its readings, which are the different ways to decode its file.

    Attributes:
        starts: The row at which each image's readings begin. The usual reading comes first.
        scenes: The index of one image from each scene.
        scene_of: The number of each image's scene.
        is_harmless: For each image, whether it is known to be harmless however it scores, like a blank image.
        is_trusted: For each image, whether it recurs so often that a scan will not flag it.
        storages: Each image's `Frame.storage`.
        is_colour: Whether most images are ordinary colour images that a palette or a grey scale would change.
    """

    starts: Integers
    scenes: Integers
    scene_of: Integers
    is_harmless: Mask
    is_trusted: Mask
    storages: Array
    is_colour: bool = False


class TooManyOutliersError(ToposentryError):
    """Raised if so many supposedly clean images score far above the rest that the whole set is in doubt.

    Attributes:
        images: The indices of those images.
    """

    def __init__(self, images: tuple[int, ...], total: int) -> None:
        message = f"{len(images):,} of the {total:,} clean images score far above the rest, like attacks"
        super().__init__(message)
        self.images = images

    def naming(self, paths: Sequence[str]) -> ToposentryError:
        """Return an error that names a few of the images, given every image's path, and says what to do."""
        names = ", ".join(paths[image] for image in self.images[:3])
        return ToposentryError(
            f"{self} (such as {names}); find out where they came from and remove them or, if you know "
            "them to be harmless, use --no-screen, or screen=False in Python"
        )


def calibrate(
    detector: ImageDetector,
    clean: Arrays,
    seed: int,
    attacked: Arrays | None = None,
    *,
    layout: CleanLayout | None = None,
    screen: bool = True,
) -> Calibration:
    """Fit `detector` on a random part of the scenes, and score the other images as a scan would.

    Args:
        detector: The detector, which is fitted in place.
        clean: What its `measure` gave for the clean images.
        seed: The seed for the split.
        attacked: What `measure` gave for attacked examples, if there are any.
        layout: How the rows of `clean` belong together. By default each row is an independent image.
        screen: Whether to set outliers aside. This applies only if the detector `has_light_tail`.
    """
    rows = np.arange(len(clean["predictions"]))
    nowhere = np.zeros(len(rows), bool)
    layout = layout or CleanLayout(rows, rows, rows, nowhere, nowhere, np.full(len(rows), ""))
    policy = Policy(
        has_light_tail=detector.has_light_tail,
        reading_margins=detector.reading_margins,
        storage_margins=dict(detector.storage_margins) if layout.is_colour else {},
    )
    counts = np.diff(layout.starts, append=len(rows))
    is_kept = np.ones(len(layout.starts), bool)

    def fit_on_kept() -> tuple[Integers, Integers]:
        """Fit the detector, and return the reference images and the calibration images."""
        scenes = layout.scenes[is_kept[layout.scenes]]
        reference, held_out = (scenes[part] for part in split(detector, len(scenes), seed))
        # Setting a few images aside must not cost a small fit the default alpha, so the reference gives way.
        lacking = _ENOUGH_FOR_DEFAULT_ALPHA - len(held_out)
        if 0 < lacking <= min(len(layout.scenes) - len(scenes), _MAX_OUTLIER_COUNT):
            reference, held_out = np.split(np.concatenate([reference, held_out]), [len(reference) - lacking])
        check_examples(attacked)
        detector.fit(take(clean, layout.starts[reference]), attacked)
        return reference, held_out

    def score(measured: Arrays, is_scored: Mask) -> tuple[Scores, Floats]:
        """Return the raw scores of these images' readings, and each image's highest."""
        raw = checked_scores(detector, take(measured, np.repeat(is_scored, counts)))
        starts, scores = counts[is_scored].cumsum() - counts[is_scored], np.zeros((2, len(is_kept)))
        scores[:, is_scored] = worst_readings(raw.both(), starts, layout.storages[is_scored], policy)[0]
        return raw, scores

    reference, held_out = fit_on_kept()
    screened = None
    if screen and detector.has_light_tail:
        _, scores = screened = score(clean, is_kept)
        limit = outlier_limit(scene_scores := scores[0, layout.scenes])
        # The many copies of a common scene could raise the threshold without being outliers.
        harmless_limit = min(limit, float(np.quantile(scene_scores, _HARMLESS_QUANTILE)))
        is_kept = scores[0] <= np.where(layout.is_harmless, harmless_limit, limit)
    set_aside = tuple(np.flatnonzero(~is_kept & ~layout.is_harmless).tolist())
    if are_too_many(len(set_aside), len(is_kept)):
        raise TooManyOutliersError(set_aside, len(is_kept))
    if not is_kept.all():
        (reference, held_out), screened = fit_on_kept(), None

    # The scenes are numbered in the order of their content, so the folds do not depend on file names.
    ranks = np.argsort(layout.scene_of[layout.scenes])
    scenes = np.repeat(ranks[layout.scene_of], counts)
    measured = detector.cross_fit(clean, scenes, layout.starts[reference], layout.starts[held_out])
    if screened is None or measured is not clean:
        is_scored = is_kept | layout.is_harmless
        is_scored[reference] = False
        screened = score(measured, is_scored)
    raw, scores = screened
    as_scanned = scores
    if measured is not clean and layout.is_harmless.any():
        as_scanned = score(clean, layout.is_harmless)[1]
        if screen:
            # The screening could not yet see what `cross_fit` adds to the copies of a common scene.
            is_high = scores[0] > np.quantile(scores[0, held_out], _HARMLESS_QUANTILE)
            is_high[layout.scenes] = False
            is_kept &= ~(is_high & layout.is_harmless)
    harmless = {int(i): float(as_scanned[0, i]) for i in np.flatnonzero(~is_kept & layout.is_harmless)}
    scores[:, layout.is_trusted] = -np.inf

    policy = replace(policy, tail_share=detector.tail_share)
    if raw.attacked is None or raw.altered is None:
        policy = replace(policy, attacked_share=float(raw.altered is None))
    others = np.setdiff1d(np.flatnonzero(is_kept), reference)
    scores_with_copies = scores[:, others] if len(others) > len(held_out) else None
    return Calibration(scores[:, held_out], policy, scores_with_copies, set_aside, harmless)


def are_too_many(outliers: int, images: int) -> bool:
    """Return whether this many outliers among the clean images are too many to set aside."""
    return outliers > max(_MAX_OUTLIER_COUNT, _MAX_OUTLIER_SHARE * images)


def split(detector: ImageDetector, count: int, seed: int) -> list[Integers]:
    """Split `count` independent images at random. Return the indices for the fit, and for calibration."""
    check_enough(count)
    shuffled = np.random.default_rng(seed).permutation(count)
    return np.split(shuffled, [min(count // detector.reference_every, detector.max_reference)])


def check_examples(attacked: Arrays | None) -> None:
    """Raise an error if there are attacked examples, but too few to train on."""
    if attacked is not None and (count := len(attacked["predictions"])) < _MIN_EXAMPLES:
        raise ToposentryError(
            f"too few attacked examples: {count} that are distinct and not among the clean images; "
            f"give at least {_MIN_EXAMPLES}, and better 50 or more"
        )


def check_enough(count: int) -> None:
    """Raise an error if `count` clean images are too few for any fit."""
    if count < MIN_IMAGES:
        raise ToposentryError(
            f"too few clean images: at most {count} distinct ones; "
            f"give at least 100 for alpha {DEFAULT_ALPHA}, and better 1,000 or more"
        )
