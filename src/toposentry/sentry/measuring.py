"""Runs the model over a stream of images, and keeps the results that a detector needs.

The detector's `measure` method does that for one batch, and the arrays that it returns are the measurements.

A frame is one image, or one frame of an animated file. A reading is one way to decode a frame, such as with
or without its EXIF orientation. Most frames have only the usual reading, and every reading is measured.
"""

import hashlib
import hmac
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, compress

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, Integers, take
from toposentry.detectors import Detector
from toposentry.detectors.default.detector import DefaultDetector, second_model_of
from toposentry.detectors.default.disagreement import measure_second
from toposentry.detectors.default.rescaled import RESCALED, find_rescaled
from toposentry.errors import ToposentryError
from toposentry.images import Frame, ImageStream
from toposentry.images.convert import stack_images
from toposentry.models import Features, Model
from toposentry.models.model import Watch
from toposentry.models.second import detail_preprocess
from toposentry.progress import progress_bar
from toposentry.results import Unreadable
from toposentry.sentry.calibration import Policy
from toposentry.sentry.copies import sketch


@dataclass(frozen=True)
class Measured:
    """The measurements of one batch of frames.

    Attributes:
        frames: The frames, at the model's input size.
        digests: Each frame's hash, which depends on the sentry's secret key and on all of the frame's
            readings.
        starts: The row at which each frame's readings begin. The usual reading comes first.
        sketches: An 8 x 8 thumbnail of each reading, for finding near copies.
        arrays: What the detector's `measure` gave, with one row per reading.
        predictions: The model's prediction for each reading, as text.
        features: The model's `embedding` and `outputs` for each reading, if they were asked for.
    """

    frames: list[Frame]
    digests: list[bytes]
    starts: Integers
    sketches: Floats
    arrays: Arrays
    predictions: list[str]
    features: Arrays

    def secret_readings(self) -> Integers:
        """Return the row of one reading per frame, chosen by the secret key.

        A batch detector scores no single image, so it cannot pick the most suspicious reading. A secret
        choice at least keeps an attacker from knowing which one will be tested.
        """
        pairs = zip(self.frames, self.digests, strict=True)
        drawn = [int.from_bytes(digest[-4:]) % len(frame.readings) for frame, digest in pairs]
        return self.starts + np.array(drawn, np.int64)


def measure_stream(
    model: Model,
    detector: Detector,
    key: bytes,
    stream: ImageStream,
    *,
    title: str,
    progress: bool,
    with_outputs: bool = False,
) -> Iterator[Measured]:
    """Decode a stream, and yield the measurements of its images one batch at a time.

    An image for which the model gives NaN or infinity is added to `stream.unreadable`.
    """
    frames = frames_for(model, detector, stream)
    with progress_bar(title, stream.total, shown=progress) as show:
        for measured in measure(model, detector, key, frames, stream.unreadable, with_outputs=with_outputs):
            yield measured
            show(stream.done)
        show(stream.done)


def frames_for(model: Model, detector: Detector, stream: ImageStream) -> Iterator[Frame]:
    """Return the frames of `stream` at the model's input size, with the detail that a second model needs."""
    second = second_model_of(detector)
    detail = None if second is None else detail_preprocess(model.preprocess, second.preprocess)
    return stream.resized_frames(model.preprocess, detail, ahead=2 * model.inference_batch_size)


def measure(
    model: Model,
    detector: Detector,
    key: bytes,
    frames: Iterable[Frame],
    unscored: list[Unreadable],
    *,
    with_outputs: bool = False,
) -> Iterator[Measured]:
    """Call the detector's `measure`, one batch at a time. Fits, scans and evaluations all go through here.

    Args:
        model: The model to guard.
        detector: A detector that has been prepared for the model.
        key: The secret from which each image's seed is derived, so that an attacker cannot predict it.
        frames: Images at the model's input size.
        unscored: A list to which frames are added if the model gives NaN or infinity for them.
        with_outputs: Whether to fill in `Measured.features`.
    """
    for batch in batched(frames, model.inference_batch_size, strict=False):
        images = [pixels for frame in batch for pixels in frame.readings]
        seeds = [keyed_digest(key, image) for image in images]
        pixels = stack_images(images)
        details = [pixels for frame in batch for pixels in frame.details or frame.readings]
        arrays = measure_batch(model.watched(watch := Watch(pixels)), detector, pixels, details, seeds)
        if watch.gave_nan and len(batch) > 1:
            # A detector may keep nothing that shows a NaN, so the frame that caused it is found by trial.
            for frame in batch:
                yield from measure(model, detector, key, [frame], unscored, with_outputs=with_outputs)
            continue
        has_rows = all(np.shape(values)[:1] == (len(images),) for values in arrays.values())
        predictions = np.asarray(arrays.get("predictions"))
        if not has_rows or predictions.ndim != 2 or predictions.dtype.kind not in "iu":
            raise ToposentryError(
                f"{type(detector).__name__}.measure must give arrays with one row per image, and among them "
                "`predictions`, with one column of class indices per model pass"
            )
        if isinstance(detector, DefaultDetector):
            arrays = {
                **arrays,
                RESCALED: find_rescaled(model.recipe, bool(detector.protected), batch, arrays),
            }
        counts = np.array([len(frame.readings) for frame in batch])
        finite = [np.isfinite(values).reshape(len(images), -1).all(1) for values in arrays.values()]
        starts = counts.cumsum() - counts
        is_scored = np.logical_and.reduceat(np.all(finite, axis=0), starts) & (not watch.gave_nan)
        for frame in compress(batch, ~is_scored):
            unscored.append(Unreadable(frame.path, "the model gave NaN or infinity for it"))
        if is_scored.any():
            rows, counts = np.repeat(is_scored, counts), counts[is_scored]
            pairs = zip(starts[is_scored], counts, strict=True)
            digests = [joined_digest(seeds[start : start + count]) for start, count in pairs]
            scored, starts = list(compress(batch, is_scored)), counts.cumsum() - counts
            if model.recipe.task == "single-label":
                names = [model.labels[index] for index in predictions[rows, 0]]
            else:
                names = list(compress(model.rule.names(_features(model, watch).logits), rows))
            features = take(_as_arrays(_features(model, watch)), rows) if with_outputs else {}
            yield Measured(scored, digests, starts, sketch(pixels)[rows], take(arrays, rows), names, features)


@torch.no_grad()
def measure_batch(
    model: Model, detector: Detector, pixels: Tensor, details: Sequence[Tensor], seeds: Sequence[bytes]
) -> Arrays:
    """Return the detector's measurements of `pixels`, with those of any second model for their `details`."""
    if not isinstance(detector, DefaultDetector) or detector.second_model is None:
        return detector.measure(model, pixels, seeds)
    tensors = measure_second(detector.second_model, model.recipe, details)
    second = {name: values.numpy() for name, values in tensors.items()}
    return {**detector.measure_through_gate(model, pixels, seeds, second), **second}


@torch.no_grad()
def _features(model: Model, watch: Watch) -> Features:
    """Return the model's results for the watched batch. They cost a pass only if the detector made none."""
    return watch.features or model.watched(watch)(watch.pixels)


def _as_arrays(features: Features) -> Arrays:
    return {name: getattr(features, name).detach().cpu().numpy() for name in ("embedding", "outputs")}


def nothing_usable(stream: ImageStream) -> ToposentryError:
    """Return the error for a stream that has been read to its end, and of which no image could be scored."""
    file = stream.unreadable[0]
    return ToposentryError(f"none of the images could be used; the first, {file.path}: {file.reason}")


def worst_readings(
    scores: Floats, starts: Integers, storages: Iterable[str], policy: Policy
) -> tuple[Floats, Integers]:
    """Find each image's most suspicious reading, separately for `attacked` and for `altered`.

    Args:
        scores: The scores of all readings, of shape (2, rows), with one row per verdict.
        starts: The index at which each of the N images' readings begin.
        storages: Each image's `Frame.storage`.
        policy: The margins to subtract first. Even a harmless image looks a little odd on its side, on a
            black background or in a palette. A reading gets the larger of the margins that apply to it.

    Returns:
        The highest scores, and the indices of the readings that gave them. Both have the shape (2, N).
    """
    images = np.searchsorted(starts, np.arange(scores.shape[1]), side="right") - 1
    of_files = np.array([policy.storage_margins.get(storage, (0.0, 0.0)) for storage in storages])
    margins = np.maximum(of_files[images], policy.reading_margins)
    margins[starts] = of_files
    lowered = scores - margins.T
    rows = np.array([np.lexsort((-values, images))[starts] for values in lowered])
    return np.take_along_axis(lowered, rows, axis=1), rows


def joined_digest(digests: Sequence[bytes]) -> bytes:
    """Return one digest for all of an image's readings.

    Two files can have the same usual reading and differ in another, so one reading would not identify a file.
    """
    return digests[0] if len(digests) == 1 else hashlib.sha256(b"".join(digests)).digest()


def keyed_digest(key: bytes, pixels: Tensor) -> bytes:
    """Return a digest of `pixels` that cannot be computed without `key`. It is also the image's seed."""
    return hmac.digest(key, content_digest(pixels), "sha256")


def content_digest(pixels: Tensor) -> bytes:
    """Return a digest of the pixels that the model sees, whatever the file's name or format."""
    return hashlib.sha256(pixels.permute(1, 2, 0).contiguous().numpy().data).digest()
