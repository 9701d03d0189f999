"""From a stream of images to a detector's measurements."""

import hashlib
import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, islice

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, Integers, take
from toposentry.detectors import Detector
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


def measure(
    model: Model, detector: Detector, key: bytes, stream: ImageStream, *, title: str, progress: bool
) -> Iterator[Measured]:
    """Measure the stream batch by batch. An image that the model cannot score joins `stream.unreadable`."""
    size = model.scan_size
    remaining = stream.resized_frames(model.preprocess, ahead=2 * size)
    with progress_bar(title, stream.total, shown=progress) as show:
        while frames := list(islice(remaining, size)):
            images = [pixels for frame in frames for pixels in frame.readings]
            seeds = [keyed_digest(key, image) for image in images]
            if any(image.is_floating_point() for image in images):
                images = [to_unit_range(image) for image in images]
            pixels = torch.stack(images)
            arrays = detector.measure(model, pixels, seeds)
            counts = np.array([len(frame.readings) for frame in frames])
            finite = [np.isfinite(values).reshape(len(images), -1).all(1) for values in arrays.values()]
            starts = counts.cumsum() - counts
            is_scored = np.logical_and.reduceat(np.all(finite, axis=0), starts)
            stream.unreadable += [
                Unreadable(frame.path, "the model gave NaN or infinity for it")
                for frame in compress(frames, ~is_scored)
            ]
            if is_scored.any():
                rows, counts = np.repeat(is_scored, counts), counts[is_scored]
                pairs = zip(starts[is_scored], counts, strict=True)
                yield Measured(
                    list(compress(frames, is_scored)),
                    [joined_digest(seeds[start : start + count]) for start, count in pairs],
                    counts.cumsum() - counts,
                    sketch(pixels)[rows],
                    take(arrays, rows),
                )
            show(stream.done)
        show(stream.done)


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
