"""Scanning with a per-image detector: each image's verdict, and then the batch's."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from toposentry.arrays import Array, Floats
from toposentry.detectors import Scores
from toposentry.images import ImageStream
from toposentry.images.convert import rescale, to_levels
from toposentry.models import Model
from toposentry.results import Exhibit, ImageResult, Report, suspicion
from toposentry.sentry.calibration import Judgement
from toposentry.sentry.copies import distinct_rows, independent_rows
from toposentry.sentry.file import Fitted
from toposentry.sentry.measuring import Measured, measure

MOST_EXHIBITS = 48
_THUMBNAIL_SIDE = 224


@dataclass(frozen=True)
class Judged:
    """A few `images`, with what a test of many needs: their (2, n) `scores`, `digests` and `sketches`.

    The `exhibits` are of the flagged ones and the most suspicious, and are numbered within these images.
    """

    images: list[ImageResult]
    scores: Floats
    digests: list[bytes]
    sketches: Floats
    exhibits: list[Exhibit]


def judge(
    model: Model, fitted: Fitted, stream: ImageStream, alpha: float, *, progress: bool
) -> Iterator[Judged]:
    detector, calibration = fitted.per_image(alpha)
    fitted.fingerprint.check_device(model)
    for measured in measure(model, detector, fitted.key, stream, title="Scanning", progress=progress):
        scores = detector.score(measured.arrays)
        # An image that recurs in the source, such as a placeholder, counted once in the calibration. Were it
        # flagged each time it came, it alone could break the false-alarm rate.
        is_recurring = [digest in fitted.trusted for digest in measured.digests]
        judged = np.where(is_recurring, -np.inf, scores.both())
        images = [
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
            for row, (frame, judgement) in enumerate(
                zip(measured.frames, calibration.judge_images(judged), strict=True)
            )
        ]
        worst = min(images, key=suspicion)
        shown = [row for row, image in enumerate(images) if image.verdict != "clean" or image is worst]
        exhibits = [_exhibit(model, measured, scores, row) for row in shown]
        yield Judged(images, judged, measured.digests, measured.sketches, exhibits)


def scan(model: Model, fitted: Fitted, stream: ImageStream, alpha: float, *, progress: bool) -> Report:
    return gather(fitted, judge(model, fitted, stream, alpha, progress=progress), stream, alpha)


def gather(fitted: Fitted, parts: Iterable[Judged], stream: ImageStream, alpha: float) -> Report:
    """The report on `parts`, in input order. Once they end, `stream` has listed what was left out."""
    _, calibration = fitted.per_image(alpha)
    images, exhibits, digests = list[ImageResult](), list[Exhibit](), list[bytes]()
    scores, sketches = list[Floats]([np.empty((2, 0))]), []
    for part in parts:
        exhibits += [replace(exhibit, index=len(images) + exhibit.index) for exhibit in part.exhibits]
        images += part.images
        digests += part.digests
        scores.append(part.scores)
        sketches.append(part.sketches)
        exhibits = heapq.nsmallest(
            MOST_EXHIBITS, exhibits, key=lambda exhibit: suspicion(images[exhibit.index])
        )

    distinct, pairs = distinct_rows([image.path for image in images], digests), np.concatenate(scores, axis=1)
    predictions = [image.prediction for image in images]
    rows = independent_rows(
        distinct, digests, np.concatenate(sketches or [np.empty(0)]), predictions, fitted.radius
    )
    tested = pairs[:, rows]
    grouped, worst = calibration.judge_batches(np.stack([tested, np.full_like(tested, np.inf)], axis=1))
    # In a large batch, independent images may run together and leave the unusual ones over. One of the two
    # counts is then the right one, so the batch must fail both.
    (apart,) = calibration.judge_batches(pairs[:, None, distinct])
    batch = Judgement(
        max(grouped.attacked_p_value, apart.attacked_p_value), max(grouped.p_value, apart.p_value)
    )
    verdict = batch.verdict(alpha)
    return Report(
        verdict="incomplete" if verdict == "clean" and stream.unreadable else verdict,
        p_value=batch.p_value,
        alpha=alpha,
        detector=fitted.detector_name,
        tells_attacks=calibration.main_verdict == "attacked",
        threshold=calibration.threshold(alpha),
        statistic=None,
        model=fitted.fingerprint.recipe.source.name,
        distinct=len(rows),
        too_small=worst.verdict(alpha) != calibration.main_verdict,
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
        images=tuple(images),
        clean_scores=calibration.main_scores,
        exhibits=tuple(exhibits),
    )


def _exhibit(model: Model, measured: Measured, scores: Scores, row: int) -> Exhibit:
    others = tuple(model.labels[index] for index in measured.arrays["predictions"][row, 1:])
    cloud = None if scores.clouds is None else scores.clouds[row].copy()
    return Exhibit(row, _thumbnail(measured.frames[row].pixels), cloud, others)


def _thumbnail(pixels: Tensor) -> Array:
    pixels = to_levels(pixels)
    if (scale := _THUMBNAIL_SIDE / max(pixels.shape[1:])) < 1:
        size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
        pixels = rescale(pixels, *size)
    return pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
