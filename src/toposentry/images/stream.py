"""One ordered stream of frames from any mix of sources, decoded ahead on threads.

A frame is one image, or one frame of an animated or multi-page file. Image libraries can decode the same
frame to different pixels, and each such result is called a reading.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from pathlib import Path, PurePath
from typing import IO, Any, Self

from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from toposentry.arrays import Array, Floats
from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.images.decode import DecodedImage, Picture, decode_file
from toposentry.images.encoded import Bytes, EncodedImage, FileInMemory, held_bytes
from toposentry.images.frames import Frame
from toposentry.images.readings import (
    Resizer,
    detailed_readings,
    distinct_readings,
    hides_a_picture,
    placement_of,
    usual_reading,
)
from toposentry.images.sources import Entry, ImageSource, count_entries, entries, find_sources
from toposentry.results import Skipped, Unreadable

Images = (
    PathLike | Bytes | IO[bytes] | EncodedImage | Image.Image | Array | Tensor | Dataset[Any] | Iterable[Any]
)
# These are a picture's readings by name, their `Frame.details` and their `Frame.placements`.
_Readings = tuple[list[tuple[str, Tensor]], list[Tensor], list[Floats]]
_Read = Callable[[Picture], _Readings]
_THREADS = min(8, os.cpu_count() or 1)
_MAX_BYTES_AHEAD = 256 << 20


class ImageStream:
    """A stream reads images once, in input order. Its memory use does not grow with their number.

    A file that cannot be read is recorded and passed over. A bad array or tensor raises an error, because the
    mistake is then in the caller's code.

    Args:
        images: Paths of images, folders, archives or Parquet tables; bytes, binary files or `EncodedImage`s;
            Pillow images, arrays or tensors; dicts that hold these; a Dataset or DataLoader; or any iterable
            of these.

    Attributes:
        unreadable: The files that could not be read so far, each with the reason.
        skipped: The paths of the files so far that clearly hold no image.
        done: The number of files, archive members and rows that have been read so far.
        total: The number of those in all, or None if it is not known in advance.
        sources: The input, flattened into files, batches and iterators.

    Example:
        >>> stream = ImageStream([Image.new("RGB", (8, 6)), Image.new("L", (4, 4))])
        >>> [tuple(frame.pixels.shape) for frame in stream.frames(lambda pixels: pixels)]
        [(3, 6, 8), (1, 4, 4)]
    """

    def __init__(self, images: Images) -> None:
        self._start(list(find_sources(images)), is_whole=True)
        if self.total == 0:
            raise ToposentryError("no images were given; give files, folders or arrays that hold some")

    def _start(self, sources: list[ImageSource], *, is_whole: bool) -> None:
        self.unreadable: list[Unreadable] = []
        self.skipped: list[str] = []
        self.done = 0
        self.sources, self._is_whole = sources, is_whole
        sizes = [count_entries(source) for source in sources]
        self.total = None if None in sizes else sum(size or 0 for size in sizes)

    @classmethod
    def part(cls, sources: list[ImageSource]) -> Self:
        """Return a stream over one part of a larger job. It is no error if the part holds no image.

        Args:
            sources: The part's sources, such as a slice of another stream's `sources`.
        """
        stream = cls.__new__(cls)
        stream._start(sources, is_whole=False)
        return stream

    def frames(self, prepare: Callable[[Tensor], Tensor], *, ahead: int = 32) -> Iterator[Frame]:
        """Return an iterator over the frames, each decoded only in the usual way: upright, without alpha.

        Args:
            prepare: A function that is applied to each frame's (C, H, W) pixels, on a decoding thread.
            ahead: The number of files or array rows to decode in advance.
        """
        return self._read(lambda picture: ([("", prepare(usual_reading(picture)))], [], []), ahead)

    def resized_frames(
        self, resizer: Resizer, detail: Resizer | None = None, *, ahead: int = 32
    ) -> Iterator[Frame]:
        """Return an iterator over the frames at a model's input size, each with all its readings.

        A reading is the pixels that one common way of decoding gives, such as ignoring the EXIF orientation.

        Args:
            resizer: The model's preprocessing.
            detail: The preprocessing for `Frame.details`, if they are wanted.
            ahead: The number of files or array rows to decode in advance.
        """

        def read(picture: Picture) -> _Readings:
            readings = distinct_readings(picture, resizer)
            details = [] if detail is None else detailed_readings(picture, readings, detail)
            return readings, details, [placement_of(picture, name, resizer) for name, _ in readings]

        return self._read(read, ahead)

    def _read(self, read: _Read, ahead: int) -> Iterator[Frame]:
        """Yield the frames in order, while threads decode up to `ahead` later entries."""
        pending, sizes = deque[Future[list[Frame] | Unreadable]](), deque[int]()
        with ThreadPoolExecutor(_THREADS) as pool:
            try:
                for entry in entries(self.sources, count()):
                    pending.append(pool.submit(_load, entry, read))
                    sizes.append(held_bytes(entry))
                    while len(pending) > ahead or sum(sizes) > _MAX_BYTES_AHEAD:
                        sizes.popleft()
                        yield from self._collect(pending.popleft().result())
                while pending:
                    yield from self._collect(pending.popleft().result())
            finally:
                pool.shutdown(cancel_futures=True)
        if self._is_whole:
            self.require_images()

    def require_images(self) -> None:
        """Raise an error if the stream was empty, or if all its files were skipped."""
        if self.done == len(self.skipped):
            among = f" among {self.done} other file(s)" if self.done else ""
            raise ToposentryError(f"found no images{among}; give files, folders or arrays that hold some")

    def _collect(self, loaded: list[Frame] | Unreadable) -> list[Frame]:
        """Count one finished entry, record it if it was skipped or unreadable, and return its frames."""
        self.done += 1
        if isinstance(loaded, list):
            return loaded
        if isinstance(loaded, Skipped):
            self.skipped.append(loaded.path)
        else:
            self.unreadable.append(loaded)
        return []


def _load(entry: Entry, read: _Read) -> list[Frame] | Unreadable:
    """Decode one entry, and return its frames, or why it is skipped or unreadable."""
    if isinstance(entry, Unreadable):
        return entry
    if isinstance(entry, DecodedImage):
        name, pictures, class_name = entry.path, iter([entry.picture]), entry.class_name
    elif isinstance(entry, FileInMemory):
        path = PurePath(entry.name) if entry.may_skip else None
        name, pictures, class_name = entry.name, decode_file(entry.content, path), entry.class_name
    else:
        assert isinstance(entry.image, Path)
        name, pictures, class_name = (
            str(entry.image),
            decode_file(entry.image, entry.image),
            entry.class_name or entry.image.parent.name,
        )
    frames = []
    try:
        for number, picture in enumerate(pictures):
            readings, details, placements = read(picture)
            (_, pixels), *others = readings
            # A file that was built to show two pictures gets no allowance for its format.
            is_crafted = picture.storage == "palette" and hides_a_picture(dict(readings))
            storage = "" if is_crafted else picture.storage
            frames.append(
                Frame(
                    name,
                    pixels,
                    number,
                    entry.class_index,
                    class_name,
                    dict(others),
                    storage,
                    details,
                    placements,
                )
            )
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        return Unreadable(name, first_line(error))
    return frames or Skipped(name, "it is no image")


def as_stream(images: Images | ImageStream) -> ImageStream:
    """Return `images` if it is already a stream, and otherwise a new stream over it."""
    return images if isinstance(images, ImageStream) else ImageStream(images)
