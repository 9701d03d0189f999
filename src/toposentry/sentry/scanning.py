"""Scanning a batch."""

import heapq
from collections.abc import Iterator

import numpy as np
from torch import Tensor

from toposentry.arrays import Array
from toposentry.detectors import BatchDetector, Scores
from toposentry.images import ImageStream
from toposentry.images.convert import rescale, to_levels
from toposentry.models import Model
from toposentry.results import Exhibit, ImageResult, Report, suspicion
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.file import Fitted
from toposentry.sentry.measuring import Measured, measure, one_frame_a_file

MOST_EXHIBITS = 48
_THUMBNAIL_SIDE = 224


def scan(model: Model, fitted: Fitted, stream: ImageStream, alpha: float, *, progress: bool) -> Report:
    detector, calibration = fitted.detector, fitted.calibration
    assert not isinstance(detector, BatchDetector)
    assert isinstance(calibration, Calibration)
    calibration.check_alpha(alpha, detector)
    images: list[ImageResult] = []
    exhibits: list[Exhibit] = []
    judged = [np.empty((2, 0))]
    digests: list[bytes] = []
    for measured in measure(model, detector, fitted.key, stream, title="Scanning", progress=progress):
        scores, start = detector.score(measured.arrays), len(images)
        # An image that recurs in the source, such as a placeholder, counted once in the calibration. Were it
        # flagged each time it came, it alone could break the false-alarm rate.
        is_recurring = [digest in fitted.trusted for digest in measured.digests]
        judged.append(np.where(is_recurring, -np.inf, scores.both()))
        digests += measured.digests
        for row, judgement in enumerate(calibration.judge_images(judged[-1])):
            frame = measured.frames[row]
            images.append(
                ImageResult(
                    path=frame.path,
                    prediction=model.labels[measured.arrays["predictions"][row, 0]],
                    verdict=judgement.verdict(alpha),
                    p_value=judgement.p_value,
                    score=float(scores.main[row]),
                    frame=frame.frame,
                    attacked_p_value=judgement.attacked_p_value,
                    altered_p_value=judgement.altered_p_value,
                    evidence={name: float(values[row]) for name, values in scores.evidence.items()},
                )
            )
        exhibits += _exhibits(model, measured, scores, start)
        exhibits = heapq.nsmallest(
            MOST_EXHIBITS, exhibits, key=lambda exhibit: suspicion(images[exhibit.index])
        )

    rows = one_frame_a_file([image.path for image in images], digests)
    identities, worst = np.array(digests)[rows], np.full((2, len(rows)), np.inf)
    batch = calibration.judge_batch(np.concatenate(judged, axis=1)[:, rows], identities)
    verdict = batch.verdict(alpha)
    return Report(
        verdict="incomplete" if verdict == "clean" and stream.unreadable else verdict,
        p_value=batch.p_value,
        alpha=alpha,
        detector=fitted.detector_name,
        tells_attacks=calibration.main_verdict == "attacked",
        threshold=calibration.threshold(alpha),
        statistic=None,
        model=model.recipe.source.name,
        distinct=len(set(identities)),
        too_small=calibration.judge_batch(worst, identities).verdict(alpha) != calibration.main_verdict,
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
        images=tuple(images),
        clean_scores=calibration.main_scores,
        exhibits=tuple(exhibits),
    )


def _exhibits(model: Model, measured: Measured, scores: Scores, start: int) -> Iterator[Exhibit]:
    for row, frame in enumerate(measured.frames):
        others = tuple(model.labels[index] for index in measured.arrays["predictions"][row, 1:])
        cloud = None if scores.clouds is None else scores.clouds[row]
        yield Exhibit(start + row, _thumbnail(frame.pixels), cloud, others)


def _thumbnail(pixels: Tensor) -> Array:
    pixels = to_levels(pixels)
    if (scale := _THUMBNAIL_SIDE / max(pixels.shape[1:])) < 1:
        size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
        pixels = rescale(pixels, *size)
    return pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
