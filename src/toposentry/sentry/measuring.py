"""From a stream of images to a detector's measurements."""

import hashlib
import hmac
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, take
from toposentry.detectors import Detector
from toposentry.images import Frame, ImageStream
from toposentry.images.convert import to_unit_range
from toposentry.models import Model
from toposentry.progress import progress_bar
from toposentry.results import Unreadable


@dataclass(frozen=True)
class Measured:
    """A few frames at the model's size, the keyed digests of their pixels, and their measurements."""

    frames: list[Frame]
    digests: list[bytes]
    arrays: Arrays


def measure(
    model: Model, detector: Detector, key: bytes, stream: ImageStream, *, title: str, progress: bool
) -> Iterator[Measured]:
    """Measure the stream batch by batch. An image that the model cannot score joins `stream.unreadable`."""
    size = model.scan_size
    remaining = stream.frames(model.preprocess.resize, ahead=2 * size)
    with progress_bar(title, stream.total, shown=progress) as show:
        while frames := list(islice(remaining, size)):
            images = [frame.pixels for frame in frames]
            digests = [keyed_digest(key, image) for image in images]
            if any(image.is_floating_point() for image in images):
                images = [to_unit_range(image) for image in images]
            arrays = detector.measure(model, torch.stack(images), digests)
            finite = np.all(
                [np.isfinite(values).reshape(len(frames), -1).all(1) for values in arrays.values()], 0
            )
            for row in np.flatnonzero(~finite):
                stream.unreadable.append(
                    Unreadable(frames[row].path, "the model gave NaN or infinity for it")
                )
            if len(rows := np.flatnonzero(finite)):
                yield Measured(
                    [frames[row] for row in rows], [digests[row] for row in rows], take(arrays, rows)
                )
            show(stream.done)
        show(stream.done)


def one_frame_a_file(paths: Sequence[str], digests: Sequence[bytes]) -> list[int]:
    """The row that stands for each file, whose frames are near copies and so no independent evidence.

    It is the one with the smallest keyed digest, which an attacker cannot pick.
    """
    chosen: dict[str, int] = {}
    for row, path in enumerate(paths):
        if digests[row] <= digests[chosen.get(path, row)]:
            chosen[path] = row
    return list(chosen.values())


def keyed_digest(key: bytes, pixels: Tensor) -> bytes:
    return hmac.digest(key, content_digest(pixels), "sha256")


def content_digest(pixels: Tensor) -> bytes:
    """Identifies an image by what the model sees of it, whatever its name or file format."""
    return hashlib.sha256(pixels.permute(1, 2, 0).contiguous().numpy().data).digest()
