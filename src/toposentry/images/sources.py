"""Flattening any mix of paths, images, arrays and loaders.

A source is a file, a Pillow image, a batch or an unread iterator. An entry is one image file or one image
from a batch, ready for a decoding thread.
"""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.images.array_files import ImageArray, is_array_file, read_array_file
from toposentry.images.contents import POSTSCRIPT
from toposentry.images.decode import DecodedImage, copy_image
from toposentry.images.encoded import Bytes, EncodedImage, FileInMemory, is_file_object
from toposentry.images.folders import walk
from toposentry.images.records import is_labelled, records, require_clear_count
from toposentry.images.tensors import ArrayOrTensor, as_batch
from toposentry.results import Unreadable


@dataclass(frozen=True)
class SingleImage:
    """One image file or Pillow image, with the index of its true class if that is known."""

    image: Path | Image.Image | Bytes | EncodedImage | IO[bytes]
    class_index: int | None = None


@dataclass(frozen=True)
class _ArrayFile:
    """A range of rows in a NumPy file.

    The file has been checked and closed. It is opened again when it is read, so that only one such file is in
    memory at a time.
    """

    path: Path
    rows: range
    in_folder: bool


ImageSource = SingleImage | ImageArray | _ArrayFile | Unreadable | Iterable[Any]
Entry = SingleImage | FileInMemory | DecodedImage | Unreadable


def find_sources(images: Any, labels: Any = None) -> Iterator[ImageSource]:
    """Yield the sources in `images`, flattening lists and folders. Iterators and loaders are left unread."""
    if isinstance(images, str | os.PathLike):
        yield from _sources_at(images, _class_indices(labels, 1)[0])
    elif isinstance(images, io.TextIOBase):
        raise ToposentryError('the file is open in text mode; open it with "rb"')
    elif isinstance(images, Image.Image | Bytes | EncodedImage) or is_file_object(images):
        yield SingleImage(images, _class_indices(labels, 1)[0])
    elif isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        yield from find_sources(images.tolist(), labels)
    elif isinstance(images, ArrayOrTensor):
        batch = as_batch(images)
        yield ImageArray(batch, _class_indices(labels, len(batch)))
    elif isinstance(images, list | tuple) and is_labelled(images):
        require_clear_count(*images[:2])
        yield from find_sources(*images[:2])
    elif isinstance(images, list | tuple):
        for item, label in zip(images, _class_indices(labels, len(images)), strict=True):
            yield from find_sources(item, label)
    elif isinstance(images, Dataset | DataLoader):
        yield (source for record in records(images) for source in find_sources(*record))
    elif isinstance(images, Iterable) and not isinstance(images, Mapping):
        yield (source for item in images for source in find_sources(item))
    else:
        raise ToposentryError(
            f"cannot read images from {type(images).__name__}; "
            "give paths, PIL images, arrays, tensors, or a DataLoader of images or (images, labels)"
        )


def count_entries(source: ImageSource) -> int | None:
    """Return the number of entries in `source`, or None for an iterator."""
    if isinstance(source, ImageArray):
        return len(source.images)
    if isinstance(source, _ArrayFile):
        return len(source.rows)
    return 1 if isinstance(source, SingleImage | Unreadable) else None


def in_groups(sources: Iterable[ImageSource], size: int) -> Iterator[list[ImageSource]]:
    """Split file sources into lists of `size` entries. An array file may be divided between lists."""
    group, room = list[ImageSource](), size
    for source in sources:
        is_image_file = isinstance(source, SingleImage) and isinstance(source.image, Path)
        if not (is_image_file or isinstance(source, _ArrayFile | Unreadable)):
            raise ToposentryError("images in memory cannot be sent to other machines; give files or folders")
        rows = source.rows if isinstance(source, _ArrayFile) else range(1)
        while rows:
            part, rows = rows[:room], rows[room:]
            group.append(replace(source, rows=part) if isinstance(source, _ArrayFile) else source)
            if not (room := room - len(part)):
                yield group
                group, room = [], size
    if group:
        yield group


def entries(sources: Iterable[ImageSource], numbers: Iterator[int]) -> Iterator[Entry]:
    """Yield the entries of `sources`. Images in memory are named by the next of the `numbers`.

    Files are left to be decoded later. Images in memory are copied now, because the caller may reuse buffers.
    """
    for source in sources:
        if isinstance(source, SingleImage) and isinstance(source.image, Image.Image):
            name = f"images[{next(numbers)}]"
            try:
                if source.image.format == "EPS" and getattr(source.image, "tile", None):
                    raise ToposentryError(POSTSCRIPT)
                yield copy_image(name, source.image, source.class_index)
            except Exception as error:  # PIL images are lazy, so a damaged file first fails here.
                yield Unreadable(name, first_line(error))
        elif isinstance(source, SingleImage) and isinstance(source.image, EncodedImage):
            yield FileInMemory(source.image.name, source.image.content, source.class_index)
        elif isinstance(source, SingleImage) and not isinstance(source.image, Path):
            yield FileInMemory(f"images[{next(numbers)}]", _content(source.image), source.class_index)
        elif isinstance(source, SingleImage | Unreadable):
            yield source
        elif isinstance(source, _ArrayFile):
            yield from _file_rows(source)
        elif isinstance(source, ImageArray):
            yield from _rows(source, range(len(source.images)), "images", numbers, in_folder=False)
        else:
            yield from entries(source, numbers)


def _content(given: Any) -> bytes:
    """Return a copy of some bytes, or all that a binary file holds."""
    if isinstance(given, Bytes):
        return bytes(given)
    if getattr(given, "seekable", bool)():
        given.seek(0)
    return bytes(given.read())


def _sources_at(given: PathLike, class_index: int | None) -> Iterator[ImageSource]:
    """Yield a source for the given file, or for each file under the given folder."""
    root = Path(given).expanduser()
    if not os.fspath(given) or not os.path.lexists(root):
        raise ToposentryError(f"'{given}' does not exist; check the path")
    found = list(walk(root)) if root.is_dir() else [root]
    if not found:
        raise ToposentryError(f"the folder {given} is empty; give one that holds images")
    for path in found:
        in_folder = path != root
        source = path if isinstance(path, Unreadable) else survey_file(path, class_index, in_folder=in_folder)
        if not in_folder and isinstance(source, Unreadable):
            raise ToposentryError(f"{path}: {source.reason}")
        yield source


def survey_file(path: Path, class_index: int | None = None, *, in_folder: bool = True) -> ImageSource:
    """Return the source for one file. A bad row of an array file raises an error unless `in_folder`."""
    if not is_array_file(path):
        return SingleImage(path, class_index)
    try:
        return _ArrayFile(path, range(len(read_array_file(path).images)), in_folder)
    except ToposentryError as error:
        return Unreadable(str(path), str(error))


def _class_indices(labels: Any, size: int) -> list[int | None]:
    """Return one class index per image, or None for each unless `labels` has one integer per image.

    Labels are only used to print an accuracy, so those in any other form are ignored.
    """
    values = labels.ravel().tolist() if isinstance(labels, ArrayOrTensor) else labels
    values = values if isinstance(values, list | tuple) else [values]
    if len(values) == size and all(isinstance(value, int | np.integer) for value in values):
        return list(map(int, values))
    return [None] * size


def _file_rows(file: _ArrayFile) -> Iterator[DecodedImage | Unreadable]:
    """Open an array file again, and yield the entries for its range of rows."""
    try:
        if len((batch := read_array_file(file.path)).images) < file.rows.stop:
            raise ToposentryError("it changed during the scan")
    except ToposentryError as error:
        yield Unreadable(str(file.path), str(error))
    else:
        yield from _rows(batch, file.rows, str(file.path), iter(file.rows), file.in_folder)


def _rows(
    batch: ImageArray, rows: range, name: str, numbers: Iterator[int], in_folder: bool
) -> Iterator[DecodedImage | Unreadable]:
    """Yield a copy of each of the given `rows` of `batch`, named `name[number]`."""
    for row in rows:
        path, index = f"{name}[{next(numbers)}]", batch.labels[row]
        class_name = batch.classes[index] if batch.classes and index is not None else None
        try:
            yield copy_image(path, batch.images[row], index, class_name)
        except ToposentryError as error:
            # A stray file in a folder must not keep the others from being scanned.
            if not in_folder:
                raise ToposentryError(f"{path}: {error}") from error
            yield Unreadable(path, str(error))
