"""One ordered stream of frames from any mix of sources, decoded ahead on threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from toposentry.arrays import Array
from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.images import array_files
from toposentry.images.array_files import Batch
from toposentry.images.decode import decode_file, decode_image
from toposentry.images.folders import walk
from toposentry.images.frames import Frame
from toposentry.images.tensors import as_batch, to_pixels
from toposentry.results import Unreadable

Images = PathLike | Image.Image | Array | Tensor | Dataset[Any] | Iterable[Any]
_THREADS = min(8, os.cpu_count() or 1)
_Entry = Path | Frame | Unreadable


class ImageStream:
    """The frames of `images` in input order, to be read once. Memory does not grow with their number.

    A file that cannot be read goes to `unreadable`, and one that is plainly no image to `skipped`. A bad
    array or tensor raises, since the mistake is then in the caller's code. `total` is the number of files and
    array rows, where that is known beforehand.
    """

    def __init__(self, images: Images) -> None:
        self.unreadable: list[Unreadable] = []
        self.skipped: list[str] = []
        self.done = 0
        self._sources = list(_survey(images))
        sizes = [_size(source) for source in self._sources]
        self.total = None if None in sizes else sum(size or 0 for size in sizes)
        if self.total == 0:
            raise ToposentryError("no images were given; give files, folders or arrays that hold some")

    def frames(self, prepare: Callable[[Tensor], Tensor], *, ahead: int = 32) -> Iterator[Frame]:
        """Yield the frames, their pixels put through `prepare` on the decoding threads."""
        pending: deque[Future[list[Frame] | Path | Unreadable]] = deque()
        with ThreadPoolExecutor(_THREADS) as pool:
            try:
                for entry in _entries(self._sources, count()):
                    pending.append(pool.submit(_load, entry, prepare))
                    if len(pending) > ahead:
                        yield from self._collect(pending.popleft().result())
                while pending:
                    yield from self._collect(pending.popleft().result())
            finally:
                pool.shutdown(cancel_futures=True)
        if self.done == len(self.skipped):
            among = f" among {self.done} other file(s)" if self.done else ""
            raise ToposentryError(f"found no images{among}; give files, folders or arrays that hold some")

    def _collect(self, loaded: list[Frame] | Path | Unreadable) -> list[Frame]:
        self.done += 1
        if isinstance(loaded, list):
            return loaded
        if isinstance(loaded, Path):
            self.skipped.append(str(loaded))
        else:
            self.unreadable.append(loaded)
        return []


class _ArrayFile:
    """An array file, checked now and opened again when its turn comes, so that only one is held at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.size = len(array_files.read_array_file(path).images)


def _survey(images: Any, labels: Any = None) -> Iterator[Any]:
    """Flatten lists and folders into sources. Iterators are left unread."""
    if isinstance(images, str | os.PathLike):
        yield from _survey_path(images)
    elif isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        yield from _survey(images.tolist())
    elif isinstance(images, np.ndarray | Tensor):
        batch = as_batch(images)
        yield Batch(batch, _class_indices(labels, len(batch)))
    elif isinstance(images, Image.Image):
        yield images, _class_indices(labels, 1)
    elif isinstance(images, list | tuple) and len(images) == 2 and _is_label(images[1]):
        yield from _survey(*images)
    elif isinstance(images, list | tuple):
        for item in images:
            yield from _survey(item)
    elif isinstance(images, Iterable | Dataset) and not isinstance(images, bytes | bytearray | Mapping):
        yield images
    else:
        raise ToposentryError(
            f"cannot read images from {type(images).__name__}; "
            "give paths, PIL images, arrays, tensors, or a DataLoader of images or (images, labels)"
        )


def _survey_path(given: PathLike) -> Iterator[Path | _ArrayFile | Unreadable]:
    root = Path(given).expanduser()
    if not os.fspath(given) or not os.path.lexists(root):
        raise ToposentryError(f"'{given}' does not exist; check the path")
    found = list(walk(root)) if root.is_dir() else [root]
    if not found:
        raise ToposentryError(f"the folder {given} is empty; give one that holds images")
    for path in found:
        if isinstance(path, Unreadable) or path.suffix.lower() not in array_files.SUFFIXES:
            yield path
            continue
        try:
            yield _ArrayFile(path)
        except ToposentryError as error:
            if path == root:
                raise ToposentryError(f"{path}: {error}") from error
            yield Unreadable(str(path), str(error))


def _is_label(item: Any) -> bool:
    if isinstance(item, np.ndarray) and item.dtype.kind in "OU":
        return False
    return isinstance(item, int | np.integer) or (isinstance(item, np.ndarray | Tensor) and item.ndim <= 1)


def _class_indices(labels: Any, size: int) -> list[int] | None:
    values = np.ravel(labels.tolist() if isinstance(labels, Tensor) else labels)
    return values.tolist() if values.dtype.kind in "iu" and len(values) == size else None


def _size(source: Any) -> int | None:
    if isinstance(source, Batch):
        return len(source.images)
    if isinstance(source, _ArrayFile):
        return source.size
    return 1 if isinstance(source, Path | Unreadable | tuple) else None


def _entries(sources: Iterable[Any], numbers: Iterator[int]) -> Iterator[_Entry]:
    """One entry a file or image. Images in memory are copied here, as the caller may reuse their buffers."""
    for source in sources:
        if isinstance(source, Path | Unreadable):
            yield source
        elif isinstance(source, _ArrayFile):
            yield from _rows(array_files.read_array_file(source.path), str(source.path), count())
        elif isinstance(source, Batch):
            yield from _rows(source, "images", numbers)
        elif isinstance(source, tuple):
            yield _from_pil(source[0], source[1], f"images[{next(numbers)}]")
        else:
            for item in source:
                # What follows the images in a loader's batch (labels, names, boxes) is not more images.
                is_record = isinstance(source, DataLoader | Dataset) and isinstance(item, list | tuple)
                parts = item[:2] if is_record and len(item) > 1 and _is_metadata(item[1]) else [item]
                yield from _entries(_survey(*parts), numbers)


def _is_metadata(item: Any) -> bool:
    return _is_label(item) or isinstance(item, tuple | Mapping)


def _rows(batch: Batch, name: str, numbers: Iterator[int]) -> Iterator[Frame]:
    for row in range(len(batch.images)):
        path = f"{name}[{next(numbers)}]"
        try:
            pixels = to_pixels(batch.images[row])
        except ToposentryError as error:
            raise ToposentryError(f"{path}: {error}") from error
        index = batch.labels[row] if batch.labels else None
        class_name = batch.classes[index] if batch.classes and index is not None else None
        yield Frame(path, pixels, class_index=index, class_name=class_name)


def _from_pil(image: Image.Image, labels: list[int] | None, name: str) -> Frame | Unreadable:
    try:
        return Frame(name, decode_image(image), class_index=labels[0] if labels else None)
    except Exception as error:  # PIL images are lazy, so a damaged file first fails here.
        return Unreadable(name, first_line(error))


def _load(entry: _Entry, prepare: Callable[[Tensor], Tensor]) -> list[Frame] | Path | Unreadable:
    """The entry's frames, or its path if it is skipped."""
    if isinstance(entry, Unreadable):
        return entry
    if isinstance(entry, Frame):
        return [replace(entry, pixels=prepare(entry.pixels))]
    try:
        frames = [
            Frame(str(entry), prepare(pixels), frame, class_name=entry.parent.name)
            for frame, pixels in enumerate(decode_file(entry))
        ]
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        return Unreadable(str(entry), first_line(error))
    return frames or entry
