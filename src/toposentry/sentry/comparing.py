"""Scans with a batch detector, by one two-sample test of the batch against the clean reference sample.

A two-sample test asks whether two sets of images come from the same distribution. The reference sample is a
set of clean images that the fit kept for this.

The test needs independent images. It therefore takes one frame of each file and one image of each scene (a
group of near copies), and leaves out the images that the sentry was fitted on.
"""

import hmac

import numpy as np

from toposentry.arrays import Floats, join, take
from toposentry.detectors import BatchDetector
from toposentry.errors import ToposentryError
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.results import BatchVerdict, ImageResult, Report
from toposentry.sentry.copies import find_scenes, first_frames, one_per_group
from toposentry.sentry.file import FittedSentry
from toposentry.sentry.measuring import measure_stream
from toposentry.sentry.reference import MIN_BATCH_SIZE, Reference
from toposentry.stats import TwoSampleTest


def compare(
    model: Model, fitted: FittedSentry, stream: ImageStream, alpha: float, *, progress: bool
) -> Report:
    """Run the model on `stream`, and report whether its images as a whole differ from the reference.

    No image gets its own verdict.
    """
    detector, reference = fitted.detector, fitted.calibration
    assert isinstance(detector, BatchDetector)
    assert isinstance(reference, Reference)
    reference.check_alpha(alpha)
    fitted.fingerprint.check_device(model)
    limit = detector.max_images - reference.size
    _check_limit(stream.total or 0, limit)
    images, digests, sketches, parts = list[ImageResult](), list[bytes](), list[Floats](), []
    for measured in measure_stream(model, detector, fitted.key, stream, title="Scanning", progress=progress):
        pairs = zip(measured.frames, measured.starts, strict=True)
        images += [
            ImageResult(frame.path, measured.predictions[row], frame=frame.frame) for frame, row in pairs
        ]
        digests += measured.digests
        sketches += list(measured.sketches[readings := measured.secret_readings()])
        parts.append(take(measured.arrays, readings))
        _check_limit(len(images), limit)

    # An image from the fit is not independent of the reference. If it is in the holdout (the clean images
    # that topological features are computed against), its features would also be zero.
    new = [row for row, digest in enumerate(digests) if digest not in fitted.trusted]
    digests, predictions = [digests[row] for row in new], [images[row].prediction for row in new]
    # A file is represented by its first new frame, which is the one that most services read.
    is_first = first_frames([images[row].path for row in new], [images[row].frame for row in new])
    files = np.flatnonzero(is_first).tolist()
    distinct = one_per_group((digests[index] for index in files), files, digests)
    scenes = find_scenes(digests, np.array(sketches)[new], predictions, fitted.radius)
    independent = one_per_group(scenes[distinct].tolist(), distinct, digests)

    def run_test(indices: list[int]) -> TwoSampleTest:
        # Sorting by a secret hash of the pixels is a shuffle that the order of the files cannot change.
        rows = dict(sorted((digests[index], new[index]) for index in indices))
        seed = int.from_bytes(hmac.digest(fitted.key, b"".join(rows), "sha256")[:7])
        # Some tests read only the reference's first rows. Shuffling it for each batch means that an unlucky
        # choice of those rows cannot bias every scan.
        sample = take(reference.sample, np.random.default_rng([seed, 0, 1]).permutation(reference.size))
        batch = detector.describe(take(join(parts), np.array(list(rows.values()))))
        return detector.test(sample, batch, permutations=reference.permutations, seed=seed)

    test = None
    if len(independent) >= MIN_BATCH_SIZE:
        test = run_test(independent)
        # Independent images can be mistaken for near copies, so the batch is flagged only if the test also
        # finds a difference with near copies counted separately.
        if test.p_value <= alpha and len(independent) < len(distinct):
            test = max(test, run_test(distinct), key=lambda each: each.p_value)
    elif independent:
        unread = "".join(f"; cannot read {file.path}: {file.reason}" for file in stream.unreadable)
        raise ToposentryError(
            f"{fitted.detector_name} tests whole batches, of at least {MIN_BATCH_SIZE} distinct images "
            f"that were not fitted on, and got {len(independent)}; for single images, fit the default "
            f"detector{unread}"
        )
    p_value = test.p_value if test else 1.0
    # A two-sample test shows that the batch differs, and cannot tell an attack from a harmless change.
    verdict: BatchVerdict = "altered" if p_value <= alpha else "incomplete" if stream.unreadable else "clean"
    return Report(
        verdict=verdict,
        p_value=p_value,
        alpha=alpha,
        detector=fitted.detector_name,
        tells_attacks=False,
        threshold=None,
        statistic=test.statistic if test else None,
        model=model.recipe.source.name,
        distinct=len(independent),
        flagged_scenes=0,
        too_small=False,
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
        images=tuple(images),
        clean_scores=test.null if test else np.empty(0),
        cards=(),
    )


def _check_limit(count: int, limit: int) -> None:
    if count > limit:
        raise ToposentryError(
            f"the batch is over this sentry's limit of {limit:,} images a scan; "
            "scan it in parts, or fit the default detector"
        )
