"""Scans with a per-image detector. `judge` gives each image its verdict, and `gather` judges the batch.

The two steps are separate so that a stream can use `judge` alone, and several workers can each run `judge` on
a part of one batch.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch

from toposentry.arrays import Floats
from toposentry.detectors import Scores
from toposentry.detectors.default.detector import second_model_of
from toposentry.detectors.default.rescaled import RESCALED
from toposentry.detectors.protocol import checked_scores
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.results import ImageCard, ImageResult, Report, Verdict
from toposentry.sentry.batch_test import Grouping, judge_batches
from toposentry.sentry.cards import keep_cards, make_cards
from toposentry.sentry.copies import find_scenes, first_frames
from toposentry.sentry.file import FittedSentry
from toposentry.sentry.measuring import measure_stream, worst_readings
from toposentry.sentry.traces import Trace, trace_of


@dataclass(frozen=True)
class ScoredImages:
    """The results for a few images, with what the test of a batch or a stream needs to know of them.

    Attributes:
        images: The result for each of n images.
        scores: Their (2, n) scores for `attacked` and for `altered`. A trusted image, such as a placeholder
            that was common among the clean images, has minus infinity so that it is never flagged.
        digests: Hashes of their pixels, made with the sentry's secret key, for finding exact copies.
        sketches: Their 8 x 8 thumbnails, for finding near copies.
        cards: What the HTML report shows of the flagged images and of the most suspicious one. A card's
            `index` refers to `images`.
        traces: A keyed summary of each image, for finding repeated queries. It is empty unless asked for.
    """

    images: list[ImageResult]
    scores: Floats
    digests: list[bytes]
    sketches: Floats
    cards: list[ImageCard]
    traces: list[Trace]


def judge(
    model: Model,
    fitted: FittedSentry,
    stream: ImageStream,
    alpha: float,
    *,
    progress: bool,
    with_outputs: bool = False,
    with_traces: bool = False,
) -> Iterator[ScoredImages]:
    """Score the images of `stream`, and yield their verdicts one model batch at a time.

    With `with_outputs`, each result also has the model's `outputs` and `embedding`. With `with_traces`,
    each image's trace is computed too, which a `Monitor` needs.
    """
    detector, calibration = fitted.per_image(alpha)
    policy = calibration.policy
    fitted.fingerprint.check_device(model)
    if fitted.second is not None and (second := second_model_of(detector)) is not None:
        fitted.second.fingerprint.check_device(second)
    options = {"progress": progress, "with_outputs": with_outputs}
    for measured in measure_stream(model, detector, fitted.key, stream, title="Scanning", **options):
        scores = checked_scores(detector, measured.arrays)
        classes, starts = measured.arrays["predictions"][:, 0], measured.starts
        worst, rows = worst_readings(scores.both(), starts, (one.storage for one in measured.frames), policy)
        # An image that makes up much of the source, such as a placeholder, could break the false positive
        # rate by itself if it were flagged each time it came.
        is_trusted = np.array([digest in fitted.trusted for digest in measured.digests])
        is_trusted &= worst[0] <= (np.inf if policy.trusted_up_to is None else policy.trusted_up_to)
        if (outliers := fitted.harmless_outliers) is not None:
            sketches = measured.sketches[rows[0]]
            is_trusted |= outliers.excuse(sketches, classes[rows[0]], worst[0], fitted.radius)
        judged = np.where(is_trusted, -np.inf, worst)
        p_values = calibration.judge_images(judged)
        verdicts = np.array([each.verdict(alpha) for each in p_values])
        # A file may be decoded in several ways, called readings. A result describes the reading that earned
        # its verdict or, for a clean image, the usual reading.
        shown = np.select([verdicts == "attacked", verdicts == "altered"], list(rows), starts)
        boxes = [_box(scores, verdict, row) for verdict, row in zip(verdicts, shown, strict=True)]
        images = [
            ImageResult(
                path=frame.path,
                prediction=measured.predictions[row],
                verdict=own.verdict(alpha),
                p_value=own.p_value,
                score=float(worst[int(calibration.main_verdict == "altered"), index]),
                frame=frame.frame,
                attacked_p_value=own.attacked_p_value,
                altered_p_value=own.altered_p_value,
                evidence={
                    name: None if np.isnan(values[row]) else float(values[row])
                    for name, values in scores.evidence.items()
                },
                reading=[None, *frame.other_readings][row - starts[index]],
                trusted=bool(is_trusted[index]),
                reason=_reason(scores, own.verdict(alpha), row),
                recovered=_recovered(model, scores, row, measured.predictions[starts[index]])
                if verdicts[index] == "attacked"
                else None,
                region=None if (box := boxes[index]) is None else frame.box(row - starts[index], box),
                **{name: values[row].copy() for name, values in measured.features.items()},
            )
            for index, (frame, own, row) in enumerate(zip(measured.frames, p_values, shown, strict=True))
        ]
        cards = make_cards(images, measured, scores, shown, boxes)
        traces = [trace_of(fitted.key, frame.pixels) for frame in measured.frames if with_traces]
        yield ScoredImages(images, judged, measured.digests, measured.sketches[shown], cards, traces)


def _reason(scores: Scores, verdict: Verdict, row: int) -> str | None:
    if verdict == "clean":
        return None
    return scores.reasons[verdict][row] if verdict in scores.reasons else "unusual"


def _box(scores: Scores, verdict: str, row: int) -> list[float] | None:
    """Return the local cause of an `attacked` reading, in fractions of the model's input, if it has one."""
    if verdict != "attacked" or scores.regions is None or np.isnan(scores.regions[row]).any():
        return None
    return list(map(float, scores.regions[row]))


def _recovered(model: Model, scores: Scores, row: int, usual: str) -> str | None:
    """Return an `attacked` reading's earlier prediction, given the prediction for the `usual` reading."""
    if scores.recovered is None:
        return None
    if _reason(scores, "attacked", row) == RESCALED:
        return usual
    if scores.recovered.ndim == 1:
        return model.labels[int(scores.recovered[row])]
    return model.rule.names(torch.from_numpy(np.where(scores.recovered[[row]], 1.0, -1.0)))[0]


def scan(model: Model, fitted: FittedSentry, stream: ImageStream, alpha: float, *, progress: bool) -> Report:
    """Return the report on `stream`, with a verdict on each image and one on the whole batch."""
    return gather(fitted, judge(model, fitted, stream, alpha, progress=progress), stream, alpha)


def gather(fitted: FittedSentry, parts: Iterable[ScoredImages], stream: ImageStream, alpha: float) -> Report:
    """Join the `parts` that `judge` gave, in input order, and add the verdict on the whole batch.

    `stream` supplies the lists of unreadable and skipped files, which are complete once `parts` is exhausted.
    """
    _, calibration = fitted.per_image(alpha)
    images, cards, digests = list[ImageResult](), list[ImageCard](), list[bytes]()
    scores, sketches = list[Floats]([np.empty((2, 0))]), []
    for part in parts:
        cards += [replace(card, index=len(images) + card.index) for card in part.cards]
        images += part.images
        digests += part.digests
        scores.append(part.scores)
        sketches.append(part.sketches)
        cards = keep_cards(cards, images)

    is_first = first_frames([image.path for image in images], [image.frame for image in images])
    files = np.flatnonzero(is_first)
    digests, predictions = [digests[row] for row in files], [images[row].prediction for row in files]
    file_sketches = np.concatenate(sketches or [np.empty(0)])[files]
    # In a large batch, ordinary images may be mistaken for near copies and merge, which overweights the
    # unusual ones. The batch is therefore tested with near copies grouped, and with exact copies only.
    grouped = Grouping(is_first, find_scenes(digests, file_sketches, predictions, fitted.radius))
    ungrouped = Grouping(is_first, find_scenes(digests, file_sketches, predictions, 0))
    # A second batch with infinite scores shows whether one of this size could have been flagged at all.
    batches = np.stack([actual := np.concatenate(scores, axis=1), np.full_like(actual, np.inf)], axis=1)
    batch, worst_case = judge_batches(calibration, batches, [grouped, ungrouped])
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
        too_small=worst_case.verdict(alpha) != calibration.main_verdict,
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
        images=tuple(images),
        clean_scores=calibration.main_scores,
        cards=tuple(cards),
        protect=tuple(dict.fromkeys(fitted.fingerprint.recipe.labels[index] for index in fitted.protected)),
    )
