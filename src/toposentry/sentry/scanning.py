"""Scanning with a per-image detector: each image's verdict, and then the batch's."""

import heapq
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from toposentry.arrays import Array, Floats
from toposentry.detectors import Scores
from toposentry.detectors.protocol import checked_scores
from toposentry.images import ImageStream
from toposentry.images.convert import rescale, to_levels
from toposentry.models import Model
from toposentry.results import ImageCard, ImageResult, Report, suspicion
from toposentry.sentry.batch_test import Grouping, judge_batches
from toposentry.sentry.copies import find_scenes, first_frames
from toposentry.sentry.file import FittedSentry
from toposentry.sentry.measuring import Measured, measure_stream, worst_readings

MAX_CARDS = 48
_THUMBNAIL_SIDE = 224


@dataclass(frozen=True)
class ScoredImages:
    """A few `images`, with what a test of many needs: their (2, n) `scores`, `digests` and `sketches`.

    The `cards` are of the flagged ones and the most suspicious, and are numbered within these images.
    """

    images: list[ImageResult]
    scores: Floats
    digests: list[bytes]
    sketches: Floats
    cards: list[ImageCard]


def judge(
    model: Model, fitted: FittedSentry, stream: ImageStream, alpha: float, *, progress: bool
) -> Iterator[ScoredImages]:
    detector, calibration = fitted.per_image(alpha)
    fitted.fingerprint.check_device(model)
    for measured in measure_stream(model, detector, fitted.key, stream, title="Scanning", progress=progress):
        scores, policy, starts = (
            checked_scores(detector, measured.arrays),
            calibration.policy,
            measured.starts,
        )
        worst, rows = worst_readings(scores.both(), starts, policy.reading_margins)
        # An image that makes up much of the source, such as a placeholder, could break the false-alarm rate
        # by itself if it were flagged each time it came.
        is_trusted = np.array([digest in fitted.trusted for digest in measured.digests])
        is_trusted &= worst[0] <= (np.inf if policy.trusted_up_to is None else policy.trusted_up_to)
        if fitted.familiar is not None:
            classes = measured.arrays["predictions"][rows[0], 0]
            is_trusted |= fitted.familiar.excuse(measured.sketches[rows[0]], classes, worst[0], fitted.radius)
        judged = np.where(is_trusted, -np.inf, worst)
        judgements = calibration.judge_images(judged)
        verdicts = np.array([judgement.verdict(alpha) for judgement in judgements])
        shown = np.select([verdicts == "attacked", verdicts == "altered"], list(rows), starts)
        images = [
            ImageResult(
                path=frame.path,
                prediction=model.labels[measured.arrays["predictions"][row, 0]],
                verdict=judgement.verdict(alpha),
                p_value=judgement.p_value,
                score=float(worst[int(calibration.main_verdict == "altered"), place]),
                frame=frame.frame,
                attacked_p_value=judgement.attacked_p_value,
                altered_p_value=judgement.altered_p_value,
                evidence={name: float(values[row]) for name, values in scores.evidence.items()},
                reading=[None, *frame.other_readings][row - starts[place]],
                trusted=bool(is_trusted[place]),
            )
            for place, (frame, judgement, row) in enumerate(
                zip(measured.frames, judgements, shown, strict=True)
            )
        ]
        most_suspicious = min(images, key=suspicion)
        cards = [
            _card(model, measured, scores, place, shown[place])
            for place, image in enumerate(images)
            if image.verdict != "clean" or image is most_suspicious
        ]
        yield ScoredImages(images, judged, measured.digests, measured.sketches[shown], cards)


def scan(model: Model, fitted: FittedSentry, stream: ImageStream, alpha: float, *, progress: bool) -> Report:
    return gather(fitted, judge(model, fitted, stream, alpha, progress=progress), stream, alpha)


def gather(fitted: FittedSentry, parts: Iterable[ScoredImages], stream: ImageStream, alpha: float) -> Report:
    """The report on `parts`, in input order. Once they end, `stream` has listed what was left out."""
    _, calibration = fitted.per_image(alpha)
    images, cards, digests = list[ImageResult](), list[ImageCard](), list[bytes]()
    scores, sketches = list[Floats]([np.empty((2, 0))]), []
    for part in parts:
        cards += [replace(card, index=len(images) + card.index) for card in part.cards]
        images += part.images
        digests += part.digests
        scores.append(part.scores)
        sketches.append(part.sketches)
        cards = heapq.nsmallest(MAX_CARDS, cards, key=lambda card: suspicion(images[card.index]))

    is_first = first_frames([image.path for image in images], [image.frame for image in images])
    files = np.flatnonzero(is_first)
    described = (
        [digests[row] for row in files],
        np.concatenate(sketches or [np.empty(0)])[files],
        [images[row].prediction for row in files],
    )
    # In a large batch, independent images may run together into one scene, and leave the unusual ones over.
    grouped, apart = (Grouping(is_first, find_scenes(*described, radius)) for radius in (fitted.radius, 0))
    pairs = np.concatenate(scores, axis=1)
    batch, worst = judge_batches(
        calibration, np.stack([pairs, np.full_like(pairs, np.inf)], 1), [grouped, apart]
    )
    is_flagged = np.array([image.verdict != "clean" for image in images], bool)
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
        distinct=grouped.size,
        flagged_scenes=len(np.unique(grouped.scenes[is_first.cumsum() - 1][is_flagged])),
        too_small=worst.verdict(alpha) != calibration.main_verdict,
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
        images=tuple(images),
        clean_scores=calibration.main_scores,
        cards=tuple(cards),
    )


def _card(model: Model, measured: Measured, scores: Scores, place: int, row: int) -> ImageCard:
    others = tuple(model.labels[index] for index in measured.arrays["predictions"][row, 1:])
    cloud = None if scores.clouds is None else scores.clouds[row].copy()
    return ImageCard(
        place, _thumbnail(measured.frames[place].readings[row - measured.starts[place]]), cloud, others
    )


def _thumbnail(pixels: Tensor) -> Array:
    pixels = to_levels(pixels)
    if (scale := _THUMBNAIL_SIDE / max(pixels.shape[1:])) < 1:
        size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
        pixels = rescale(pixels, *size)
    return pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
