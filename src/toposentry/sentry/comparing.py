"""Scanning with a batch detector: one two-sample test of the batch against the reference."""

import hmac

import numpy as np

from toposentry.arrays import Floats, join, take
from toposentry.detectors import BatchDetector
from toposentry.errors import ToposentryError
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.results import BatchVerdict, ImageResult, Report
from toposentry.sentry.copies import find_scenes, first_frames, lowest_of_each
from toposentry.sentry.file import FittedSentry
from toposentry.sentry.measuring import measure_stream
from toposentry.sentry.reference import MIN_BATCH_SIZE, Reference
from toposentry.stats import TwoSampleTest


def compare(
    model: Model, fitted: FittedSentry, stream: ImageStream, alpha: float, *, progress: bool
) -> Report:
    detector, reference = fitted.detector, fitted.calibration
    assert isinstance(detector, BatchDetector)
    assert isinstance(reference, Reference)
    reference.check_alpha(alpha)
    fitted.fingerprint.check_device(model)
    limit = detector.max_images - reference.size
    _check_limit(stream.total or 0, limit)
    images, digests, sketches, parts = list[ImageResult](), list[bytes](), list[Floats](), []
    for measured in measure_stream(model, detector, fitted.key, stream, title="Scanning", progress=progress):
        pairs = zip(measured.frames, measured.arrays["predictions"][measured.starts, 0], strict=True)
        images += [ImageResult(frame.path, model.labels[index], frame=frame.frame) for frame, index in pairs]
        digests += measured.digests
        sketches += list(measured.sketches[read := measured.secret_readings()])
        parts.append(take(measured.arrays, read))
        _check_limit(len(images), limit)

    # A clean image of the fit is no independent draw, and in the holdout its features would be zero.
    new = [row for row, digest in enumerate(digests) if digest not in fitted.trusted]
    ranks, predictions = [digests[row] for row in new], [images[row].prediction for row in new]
    # A file stands in the test with its first new frame, which is the one that most services read.
    files = np.flatnonzero(
        first_frames([images[row].path for row in new], [images[row].frame for row in new])
    ).tolist()
    apart = lowest_of_each((ranks[place] for place in files), files, ranks)
    scenes = find_scenes(ranks, np.array(sketches)[new], predictions, fitted.radius)
    distinct = lowest_of_each(scenes[apart].tolist(), apart, ranks)

    def tested(places: list[int]) -> TwoSampleTest:
        # Sorting by keyed digest is a shuffle that the order of the files cannot change.
        rows = dict(sorted((ranks[place], new[place]) for place in places))
        seed = int.from_bytes(hmac.digest(fitted.key, b"".join(rows), "sha256")[:7])
        # Some tests read only the sample's first rows, and an unlucky few must not meet every batch.
        sample = take(reference.sample, np.random.default_rng([seed, 0, 1]).permutation(reference.size))
        batch = detector.describe(take(join(parts), np.array(list(rows.values()))))
        return detector.test(sample, batch, permutations=reference.permutations, seed=seed)

    test = None
    if len(distinct) >= MIN_BATCH_SIZE:
        test = tested(distinct)
        # As with the batch test of single images, it must fail with near copies both grouped and apart.
        if test.p_value <= alpha and len(distinct) < len(apart):
            test = max(test, tested(apart), key=lambda each: each.p_value)
    elif distinct:
        unread = "".join(f"; cannot read {file.path}: {file.reason}" for file in stream.unreadable)
        raise ToposentryError(
            f"{fitted.detector_name} tests whole batches, of at least {MIN_BATCH_SIZE} distinct images "
            f"that were not fitted on, and got {len(distinct)}; for single images, fit the default "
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
        distinct=len(distinct),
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
