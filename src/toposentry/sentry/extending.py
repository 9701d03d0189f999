"""Adds clean images to a fitted sentry, without the images that it was first fitted on.

The detector stays as it is, so the saved calibration scores remain valid. The new images are scored exactly
as a scan scores them, and their scores join the calibration.
"""

from dataclasses import replace

import numpy as np

from toposentry.arrays import Floats, Integers, Mask
from toposentry.detectors.default.rescaled import RESCALED
from toposentry.errors import ToposentryError
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.results import Extension, FitSummary
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration
from toposentry.sentry.clean_set import TooManyOutliersError, are_too_many
from toposentry.sentry.copies import find_scenes, first_frames, one_per_group
from toposentry.sentry.file import SEEN_BYTES, FittedSentry
from toposentry.sentry.measuring import nothing_usable
from toposentry.sentry.missing import missing_evidence
from toposentry.sentry.scanning import judge
from toposentry.sentry.second_record import second_summary
from toposentry.stats.extremes import outlier_limit

# The new images are refused if many of them score as high as this share of the old source does. Few of the
# images that a scan flags by chance do. The share is lower for a small calibration, whose tail is uncertain.
_RARE_SHARE, _RELIABLE_SIZE = 1e-3, 250


def extend(
    model: Model, fitted: FittedSentry, stream: ImageStream, *, screen: bool, progress: bool
) -> tuple[FittedSentry, FitSummary]:
    """Return `fitted` with the images of `stream` in its calibration, and a summary of how they were used."""
    detector, old = fitted.per_image()
    alpha = max(DEFAULT_ALPHA, old.smallest_alpha)
    images, digests, score_parts, sketch_parts = [], [], [], []
    for part in judge(model, fitted, stream, alpha, progress=progress):
        images += part.images
        digests += part.digests
        score_parts.append(part.scores)
        sketch_parts.append(part.sketches)
    if not images:
        raise nothing_usable(stream)
    scores, sketches = np.concatenate(score_parts, axis=1), np.concatenate(sketch_parts)

    # An image that the detector learnt from scores low, and one that is in the calibration would count twice.
    is_new = np.array([digest[:SEEN_BYTES] not in fitted.seen for digest in digests])
    is_first = first_frames([image.path for image in images], [image.frame for image in images])
    if not (files := np.flatnonzero(is_first & is_new).tolist()):
        raise ToposentryError("the sentry was already fitted on all of these images; give new ones")
    predictions = [images[row].prediction for row in files]
    groups = find_scenes([digests[row] for row in files], sketches[files], predictions, fitted.radius)
    scenes = np.array(one_per_group(groups.tolist(), files, digests))

    limit = _screen(old, scores[0], is_new, scenes, [image.path for image in images]) if screen else np.inf
    # A hidden picture's fixed score would raise the threshold above every attack, so it is never kept.
    is_outlier = (scores[0] > limit) | [image.reason == RESCALED for image in images]
    outliers, is_kept = np.flatnonzero(is_new & is_outlier), is_new & ~is_outlier
    scenes = scenes[is_kept[scenes]]

    with_copies = None
    if old.scores_with_copies is not None or is_kept.sum() > len(scenes):
        before = old.scores if old.scores_with_copies is None else old.scores_with_copies
        with_copies = np.concatenate([before, scores[:, is_kept]], axis=1)
    new = Calibration(np.concatenate([old.scores, scores[:, scenes]], axis=1), old.policy, with_copies)
    seen = fitted.seen | {digests[row][:SEEN_BYTES] for row in np.flatnonzero(is_kept)}

    # The old scores show how far the threshold has moved.
    kind, verdict = int(new.main_verdict == "altered"), new.main_verdict
    above = float(np.mean(old.scores[kind] > new.threshold(alpha, verdict)))
    flagged = sum(images[row].verdict != "clean" for row in scenes)
    summary = FitSummary(
        reference=fitted.reference_size or 0,
        calibration=new.size,
        holdout=0,
        training=0,
        unused=0,
        duplicates=len(images) - len(scenes) - len(outliers),
        set_aside=tuple(dict.fromkeys(images[row].path for row in outliers)),
        trusted=(),
        keeps_pixels=detector.keeps_pixels,
        tells_attacks=verdict == "attacked",
        smallest_alpha=new.smallest_alpha,
        smallest_exact_alpha=new.smallest_exact_alpha,
        accuracy=None,
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
        missing=missing_evidence(model, detector),
        second_model=second_summary(detector),
        extension=Extension(len(scenes), flagged, alpha, above / old.policy.shares[kind]),
    )
    return replace(fitted, calibration=new, seen=seen), summary


def _screen(old: Calibration, scores: Floats, is_new: Mask, scenes: Integers, paths: list[str]) -> float:
    """Return the score above which a new image is set aside, or raise an error if many look attacked.

    Many attacks would pass for a heavy tail among all the scores, so the old ones alone decide on a refusal.
    Setting clean images aside would raise the false positive rate, so that needs both tests to agree.
    """
    if (tail := old.fitted_tail) is None:
        return np.inf
    rare = tail.threshold(_RARE_SHARE * min(1, old.size / _RELIABLE_SIZE) ** 2)
    doubtful = tuple(np.flatnonzero(is_new & (scores > rare)).tolist())
    if are_too_many(len(doubtful), int(is_new.sum())) or (scores[scenes] > rare).all():
        raise TooManyOutliersError(doubtful, int(is_new.sum())).naming(paths)
    return max(rare, outlier_limit(np.concatenate([old.scores[0], scores[scenes]])))
