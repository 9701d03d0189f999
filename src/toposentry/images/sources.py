"""Flattening any mix of paths, bytes, images, arrays, records and loaders.

A source is a file, an image in memory, a batch or an unread iterator. An entry is one image file or one image
from a batch, ready for a decoding thread.
"""

import inspect
import io
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image
from torch.utils.data import DataLoader, Dataset

from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.images.array_files import ImageArray, array_rows, is_array_file, read_array_file
from toposentry.images.containers import ContainerFile, find_container, is_container, read_given
from toposentry.images.contents import POSTSCRIPT
from toposentry.images.decode import DecodedImage, copy_image
from toposentry.images.dicts import Cell, Record, hugging_face_records
from toposentry.images.encoded import Bytes, EncodedImage, FileInMemory, is_file_object
from toposentry.images.fields import Label, as_label
from toposentry.images.folders import walk
from toposentry.images.records import is_labelled, records, require_clear_count
from toposentry.images.tensors import ArrayOrTensor, as_batch
from toposentry.results import Unreadable


@dataclass(frozen=True)
class SingleImage:
    """One image file, on disk or in memory, or one Pillow image, with its true class if that is known."""

    image: Path | Image.Image | EncodedImage | Cell
    class_index: int | None = None
    class_name: str | None = None


@dataclass(frozen=True)
class _BinaryFile:
    """An open file or stream that has not been read yet. It holds one image, or is a container."""

    file: IO[bytes]
    class_index: int | None


@dataclass(frozen=True)
class _ArrayFile:
    """A range of rows in a NumPy file.

    The file has been checked and closed. It is opened again when it is read, so that only one such file is in
    memory at a time.
    """

    path: Path
    rows: range
    in_folder: bool


Entry = SingleImage | FileInMemory | DecodedImage | Unreadable
ImageSource = Entry | ImageArray | _ArrayFile | ContainerFile | _BinaryFile | Iterable[Any]


def find_sources(images: Any, labels: Any = None, names: Sequence[str] = ()) -> Iterator[ImageSource]:
    """Yield the sources in `images`, flattening lists and folders. Iterators and loaders are left unread.

    `labels` are the images' true classes, and `names` the names of the classes that they count.
    """
    if isinstance(images, str | os.PathLike):
        yield from _sources_at(images, _labels(labels, 1, names)[0])
    elif isinstance(images, Image.Image | EncodedImage | Cell):
        yield SingleImage(images, *_labels(labels, 1, names)[0])
    elif isinstance(images, Bytes) and not is_container(content := bytes(images)):
        yield SingleImage(Cell(content), *_labels(labels, 1, names)[0])
    elif isinstance(images, Bytes):
        yield _BinaryFile(io.BytesIO(content), None)
    elif is_file_object(images):
        yield _BinaryFile(_checked_file(images), _labels(labels, 1, names)[0][0])
    elif isinstance(images, FileInMemory | DecodedImage):
        yield images
    elif isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        yield from find_sources(images.tolist(), labels, names)
    elif isinstance(images, ArrayOrTensor):
        batch = as_batch(images)
        yield ImageArray(batch, [index for index, _ in _labels(labels, len(batch), names)], list(names))
    elif isinstance(images, list | tuple) and is_labelled(images):
        require_clear_count(*images[:2])
        yield from find_sources(*images[:2])
    elif isinstance(images, list | tuple):
        for item, (index, name) in zip(images, _labels(labels, len(images), names), strict=True):
            yield from find_sources(item, name if index is None else index, names)
    elif (rows := hugging_face_records(images)) is not None:
        yield (source for row in rows for source in find_sources(row))
    elif isinstance(images, Record | Mapping):
        record = images if isinstance(images, Record) else Record(images)
        labels = labels if record.label is None else record.label
        for field in record.images():
            yield from find_sources(field, labels, record.class_names)
    elif isinstance(images, Dataset | DataLoader):
        yield (source for record in records(images) for source in find_sources(*record))
    elif isinstance(images, Iterable):
        yield (source for item in images for source in find_sources(item))
    else:
        raise ToposentryError(
            f"cannot read images from {type(images).__name__}; give paths, bytes, binary files, PIL images, "
            "arrays, tensors, or a Dataset or DataLoader of these"
        )


def count_entries(source: ImageSource) -> int | None:
    """Return the number of entries in `source`, or None if only reading it would tell."""
    if isinstance(source, ImageArray):
        return len(source.images)
    if isinstance(source, _ArrayFile):
        return len(source.rows)
    if isinstance(source, ContainerFile):
        return source.size
    return 1 if isinstance(source, Entry) else None


def in_groups(sources: Iterable[ImageSource], size: int, pieces: int) -> Iterator[list[ImageSource]]:
    """Split file sources into lists of `size` entries. An array file may be divided between lists.

    A container is cut into at most `pieces` pieces of at least `size` parts, and each is a list by itself.
    """
    group, room = list[ImageSource](), size
    for source in sources:
        if isinstance(source, ContainerFile):
            yield from [group] if group else []
            yield from ([piece] for piece in _cut(source, size, pieces))
            group, room = [], size
            continue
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


def _cut(container: ContainerFile, size: int, pieces: int) -> list[ImageSource]:
    if pieces == 1 or (count := container.size or container.count_parts()) <= size:
        return [container]
    step = max(size, -(-count // pieces))
    return [
        ContainerFile(container.path, range(count)[start : start + step]) for start in range(0, count, step)
    ]


def entries(sources: Iterable[ImageSource], numbers: Iterator[int]) -> Iterator[Entry]:
    """Yield the entries of `sources`. Images in memory are named by the next of the `numbers`.

    Files are left to be decoded later. Images in memory are copied now, because the caller may reuse buffers.
    """
    for source in sources:
        if isinstance(source, SingleImage):
            yield _single_entry(source, numbers)
        elif isinstance(source, FileInMemory | DecodedImage | Unreadable):
            yield source
        elif isinstance(source, ContainerFile):
            yield from (entry for _, entry in source.read())
        elif isinstance(source, _BinaryFile):
            yield from read_given(f"images[{next(numbers)}]", source.file, source.class_index)
        elif isinstance(source, _ArrayFile):
            yield from _file_rows(source)
        elif isinstance(source, ImageArray):
            yield from array_rows(source, range(len(source.images)), "images", numbers, in_folder=False)
        else:
            yield from entries(source, numbers)


def _single_entry(source: SingleImage, numbers: Iterator[int]) -> Entry:
    image, label = source.image, (source.class_index, source.class_name)
    if isinstance(image, Path):
        return source
    if isinstance(image, EncodedImage):
        return FileInMemory(image.name, image.content, *label)
    name = f"images[{next(numbers)}]"
    if isinstance(image, Cell):
        found = image.content
        return FileInMemory(name, found, *label) if isinstance(found, bytes) else Unreadable(name, found)
    try:
        if image.format == "EPS" and getattr(image, "tile", None):
            raise ToposentryError(POSTSCRIPT)
        return copy_image(name, image, *label)
    except Exception as error:  # PIL images are lazy, so a damaged file first fails here.
        return Unreadable(name, first_line(error))


def _checked_file(file: Any) -> Any:
    """Return an open file, or raise an error if it cannot give bytes."""
    if inspect.iscoroutinefunction(file.read):
        raise ToposentryError("the file is asynchronous; give its bytes, from `await file.read()`")
    if getattr(file, "closed", False):
        raise ToposentryError("the file is closed; keep it open until it has been scanned, or give its bytes")
    if isinstance(getattr(file, "encoding", None), str):
        raise ToposentryError('the file is open in text mode; open it with "rb"')
    if isinstance(file, io.TextIOBase):
        raise ToposentryError("the file holds text; give a binary one, such as io.BytesIO")
    if isinstance(file, io.IOBase) and not file.readable():
        raise ToposentryError('the file is not open for reading; open it with "rb" or "w+b"')
    return file


def _sources_at(given: PathLike, label: Label) -> Iterator[ImageSource]:
    """Yield a source for the given file, or for each file under the given folder."""
    root = Path(given).expanduser()
    if not os.fspath(given) or not os.path.lexists(root):
        raise ToposentryError(f"'{given}' does not exist; check the path")
    found = list(walk(root)) if root.is_dir() else [root]
    if not found:
        raise ToposentryError(f"the folder {given} is empty; give one that holds images")
    for path in found:
        in_folder = path != root
        source = path if isinstance(path, Unreadable) else survey_file(path, label, in_folder=in_folder)
        if not in_folder and isinstance(source, Unreadable):
            raise ToposentryError(f"{path}: {source.reason}")
        yield source


def survey_file(path: Path, label: Label = (None, None), *, in_folder: bool = True) -> ImageSource:
    """Return the source for one file. A bad row of an array file raises an error unless `in_folder`."""
    if not is_array_file(path):
        return find_container(path) or SingleImage(path, *label)
    try:
        return _ArrayFile(path, range(len(read_array_file(path).images)), in_folder)
    except ToposentryError as error:
        return Unreadable(str(path), str(error))


def _labels(labels: Any, size: int, names: Sequence[str]) -> list[Label]:
    """Return the class of each of `size` images, which is unknown unless `labels` has one value per image."""
    values = labels.ravel().tolist() if isinstance(labels, ArrayOrTensor) else labels
    values = values if isinstance(values, list | tuple) else [values]
    return [as_label(value, names) for value in values] if len(values) == size else [(None, None)] * size


def _file_rows(file: _ArrayFile) -> Iterator[DecodedImage | Unreadable]:
    """Open an array file again, and yield the entries for its range of rows."""
    try:
        if len((batch := read_array_file(file.path)).images) < file.rows.stop:
            raise ToposentryError("it changed during the scan")
    except ToposentryError as error:
        yield Unreadable(str(file.path), str(error))
    else:
        yield from array_rows(batch, file.rows, str(file.path), iter(file.rows), in_folder=file.in_folder)
