"""From a stream of images to a detector's measurements."""

import hashlib
import hmac
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, take
from toposentry.detectors import Detector
from toposentry.images import Frame, ImageStream
from toposentry.images.convert import to_unit_range
from toposentry.models import Model
from toposentry.progress import progress_bar
from toposentry.results import Unreadable
from toposentry.sentry.copies import sketch


@dataclass(frozen=True)
class Measured:
    """A few frames at the model's size, their keyed digests and sketches, and their measurements."""

    frames: list[Frame]
    digests: list[bytes]
    sketches: Floats
    arrays: Arrays


def measure(
    model: Model, detector: Detector, key: bytes, stream: ImageStream, *, title: str, progress: bool
) -> Iterator[Measured]:
    """Measure the stream batch by batch. An image that the model cannot score joins `stream.unreadable`."""
    size = model.scan_size
    remaining = stream.resized_frames(model.preprocess, ahead=2 * size)
    with progress_bar(title, stream.total, shown=progress) as show:
        while frames := list(islice(remaining, size)):
            images = [frame.pixels for frame in frames]
            digests = [keyed_digest(key, image) for image in images]
            if any(image.is_floating_point() for image in images):
                images = [to_unit_range(image) for image in images]
            pixels = torch.stack(images)
            arrays = detector.measure(model, pixels, digests)
            finite = np.all(
                [np.isfinite(values).reshape(len(frames), -1).all(1) for values in arrays.values()], 0
            )
            for row in np.flatnonzero(~finite):
                stream.unreadable.append(
                    Unreadable(frames[row].path, "the model gave NaN or infinity for it")
                )
            if len(rows := np.flatnonzero(finite)):
                yield Measured(
                    [frames[row] for row in rows],
                    [digests[row] for row in rows],
                    sketch(pixels)[rows],
                    take(arrays, rows),
                )
            show(stream.done)
        show(stream.done)


def keyed_digest(key: bytes, pixels: Tensor) -> bytes:
    return hmac.digest(key, content_digest(pixels), "sha256")


def content_digest(pixels: Tensor) -> bytes:
    """Identifies an image by what the model sees of it, whatever its name or file format."""
    return hashlib.sha256(pixels.permute(1, 2, 0).contiguous().numpy().data).digest()
