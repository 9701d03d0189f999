"""From a stream of images to a detector's measurements."""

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
from toposentry.errors import ToposentryError
from toposentry.images import Frame, ImageStream
from toposentry.images.convert import to_unit_range
from toposentry.models import Model
from toposentry.progress import progress_bar
from toposentry.results import Unreadable
from toposentry.sentry.copies import sketch


@dataclass(frozen=True)
class Measured:
    """A few frames at the model's size, with their keyed `digests`.

    `sketches` and `arrays` have a row for each reading. Frame i's rows begin at `starts[i]`, with its usual
    one.
    """

    frames: list[Frame]
    digests: list[bytes]
    starts: Integers
    sketches: Floats
    arrays: Arrays

    def secret_readings(self) -> Integers:
        """The row of one reading of each frame, drawn by the secret key.

        A batch detector scores no single image, so it cannot tell which reading is the worst.
        """
        pairs = zip(self.frames, self.digests, strict=True)
        drawn = [int.from_bytes(digest[-4:]) % len(frame.readings) for frame, digest in pairs]
        return self.starts + np.array(drawn, np.int64)


def measure_stream(
    model: Model, detector: Detector, key: bytes, stream: ImageStream, *, title: str, progress: bool
) -> Iterator[Measured]:
    """Decode a stream and `measure` it. An image that the model cannot score joins `stream.unreadable`."""
    frames = stream.resized_frames(model.preprocess, ahead=2 * model.inference_batch_size)
    with progress_bar(title, stream.total, shown=progress) as show:
        for measured in measure(model, detector, key, frames, stream.unreadable):
            yield measured
            show(stream.done)
        show(stream.done)


def measure(
    model: Model, detector: Detector, key: bytes, frames: Iterable[Frame], unscored: list[Unreadable]
) -> Iterator[Measured]:
    """Run the detector's model passes, one batch at a time. Fits, scans and evaluations all go through here.

    Args:
        model: The model to guard.
        detector: A detector that has been prepared for the model.
        key: The secret from which each image's seed is derived.
        frames: Images at the model's input size.
        unscored: A list to which frames are added if the model gives NaN or infinity for them.
    """
    for batch in batched(frames, model.inference_batch_size, strict=False):
        images = [pixels for frame in batch for pixels in frame.readings]
        seeds = [keyed_digest(key, image) for image in images]
        if any(image.is_floating_point() for image in images):
            images = [to_unit_range(image) for image in images]
        pixels = torch.stack(images)
        arrays = detector.measure(model, pixels, seeds)
        if np.ndim(arrays.get("predictions", 0)) != 2 or any(
            len(one) != len(images) for one in arrays.values()
        ):
            raise ToposentryError(
                f"{type(detector).__name__}.measure must give arrays with one row per image, and among them "
                "`predictions`, with one column per model pass"
            )
        counts = np.array([len(frame.readings) for frame in batch])
        finite = [np.isfinite(values).reshape(len(images), -1).all(1) for values in arrays.values()]
        starts = counts.cumsum() - counts
        is_scored = np.logical_and.reduceat(np.all(finite, axis=0), starts)
        for frame in compress(batch, ~is_scored):
            unscored.append(Unreadable(frame.path, "the model gave NaN or infinity for it"))
        if is_scored.any():
            rows, counts = np.repeat(is_scored, counts), counts[is_scored]
            pairs = zip(starts[is_scored], counts, strict=True)
            digests = [joined_digest(seeds[start : start + count]) for start, count in pairs]
            scored = list(compress(batch, is_scored))
            yield Measured(
                scored, digests, counts.cumsum() - counts, sketch(pixels)[rows], take(arrays, rows)
            )


def worst_readings(scores: Floats, starts: Integers, margins: Sequence[float]) -> tuple[Floats, Integers]:
    """Each image's two highest scores and their rows, from the (2, rows) `scores` of its readings.

    A harmless image looks a little odd on its side or on a black ground, so every reading but the usual one
    first has the `margins` taken off.
    """
    lowered = scores - np.array(margins)[:, None]
    lowered[:, starts] = scores[:, starts]
    images = np.searchsorted(starts, np.arange(scores.shape[1]), side="right")
    rows = np.array([np.lexsort((-kind, images))[starts] for kind in lowered])
    return np.take_along_axis(lowered, rows, axis=1), rows


def joined_digest(digests: Sequence[bytes]) -> bytes:
    """Identifies an image by all its readings, since two files may share their usual one alone."""
    return digests[0] if len(digests) == 1 else hashlib.sha256(b"".join(digests)).digest()


def keyed_digest(key: bytes, pixels: Tensor) -> bytes:
    return hmac.digest(key, content_digest(pixels), "sha256")


def content_digest(pixels: Tensor) -> bytes:
    """Identifies an image by what the model sees of it, whatever its name or file format."""
    return hashlib.sha256(pixels.permute(1, 2, 0).contiguous().numpy().data).digest()
