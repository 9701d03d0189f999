"""Any mix of paths, images, arrays and loaders, flattened into one entry a file or image."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.images.array_files import ImageArray, is_array_file, read_array_file
from toposentry.images.contents import POSTSCRIPT
from toposentry.images.decode import DecodedImage, hold
from toposentry.images.folders import walk
from toposentry.images.records import is_labelled, records, require_clear_count
from toposentry.images.tensors import as_batch
from toposentry.results import Unreadable

_ARRAY = np.ndarray | Tensor


@dataclass(frozen=True)
class SingleImage:
    """One image file or PIL image."""

    image: Path | Image.Image
    class_index: int | None = None


@dataclass(frozen=True)
class _ArrayFile:
    """Checked now and opened again when its turn comes, so that only one is held at a time."""

    path: Path
    rows: range
    in_folder: bool


ImageSource = SingleImage | ImageArray | _ArrayFile | Unreadable | Iterable[Any]
Entry = SingleImage | DecodedImage | Unreadable


def survey(images: Any, labels: Any = None) -> Iterator[ImageSource]:
    """Flatten lists and folders into sources. Iterators and loaders are left unread."""
    if isinstance(images, str | os.PathLike):
        yield from _survey_path(images, _class_indices(labels, 1)[0])
    elif isinstance(images, Image.Image):
        yield SingleImage(images, _class_indices(labels, 1)[0])
    elif isinstance(images, np.ndarray) and images.dtype.kind in "OU":
        yield from survey(images.tolist(), labels)
    elif isinstance(images, _ARRAY):
        batch = as_batch(images)
        yield ImageArray(batch, _class_indices(labels, len(batch)))
    elif isinstance(images, list | tuple) and is_labelled(images):
        require_clear_count(*images[:2])
        yield from survey(*images[:2])
    elif isinstance(images, list | tuple):
        for item, label in zip(images, _class_indices(labels, len(images)), strict=True):
            yield from survey(item, label)
    elif isinstance(images, Dataset | DataLoader):
        yield (source for record in records(images) for source in survey(*record))
    elif isinstance(images, Iterable) and not isinstance(images, bytes | bytearray | Mapping):
        yield (source for item in images for source in survey(item))
    else:
        raise ToposentryError(
            f"cannot read images from {type(images).__name__}; "
            "give paths, PIL images, arrays, tensors, or a DataLoader of images or (images, labels)"
        )


def size_of(source: ImageSource) -> int | None:
    if isinstance(source, ImageArray):
        return len(source.images)
    if isinstance(source, _ArrayFile):
        return len(source.rows)
    return 1 if isinstance(source, SingleImage | Unreadable) else None


def in_groups(sources: Iterable[ImageSource], size: int) -> Iterator[list[ImageSource]]:
    """Files, as lists of `size` entries each. Large array files are cut."""
    group, room = list[ImageSource](), size
    for source in sources:
        if not isinstance(source, _ArrayFile | Unreadable) and not isinstance(
            getattr(source, "image", None), Path
        ):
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
    """Files are left to be decoded. Images in memory are copied now, as the caller may reuse buffers."""
    for source in sources:
        if isinstance(source, SingleImage) and isinstance(source.image, Image.Image):
            name = f"images[{next(numbers)}]"
            try:
                if source.image.format == "EPS" and getattr(source.image, "tile", None):
                    raise ToposentryError(POSTSCRIPT)
                yield hold(name, source.image, source.class_index)
            except Exception as error:  # PIL images are lazy, so a damaged file first fails here.
                yield Unreadable(name, first_line(error))
        elif isinstance(source, SingleImage | Unreadable):
            yield source
        elif isinstance(source, _ArrayFile):
            yield from _file_rows(source)
        elif isinstance(source, ImageArray):
            yield from _rows(source, range(len(source.images)), "images", numbers, in_folder=False)
        else:
            yield from entries(source, numbers)


def _survey_path(given: PathLike, class_index: int | None) -> Iterator[ImageSource]:
    root = Path(given).expanduser()
    if not os.fspath(given) or not os.path.lexists(root):
        raise ToposentryError(f"'{given}' does not exist; check the path")
    found = list(walk(root)) if root.is_dir() else [root]
    if not found:
        raise ToposentryError(f"the folder {given} is empty; give one that holds images")
    for path in found:
        source = (
            path if isinstance(path, Unreadable) else survey_file(path, class_index, in_folder=path != root)
        )
        if path == root and isinstance(source, Unreadable):
            raise ToposentryError(f"{path}: {source.reason}")
        yield source


def survey_file(path: Path, class_index: int | None = None, *, in_folder: bool = True) -> ImageSource:
    if not is_array_file(path):
        return SingleImage(path, class_index)
    try:
        return _ArrayFile(path, range(len(read_array_file(path).images)), in_folder)
    except ToposentryError as error:
        return Unreadable(str(path), str(error))


def _class_indices(labels: Any, size: int) -> list[int | None]:
    """Labels serve only to print an accuracy, so any but one whole number an image are passed over."""
    values = labels.ravel().tolist() if isinstance(labels, _ARRAY) else labels
    values = values if isinstance(values, list | tuple) else [values]
    if len(values) == size and all(isinstance(value, int | np.integer) for value in values):
        return list(map(int, values))
    return [None] * size


def _file_rows(file: _ArrayFile) -> Iterator[DecodedImage | Unreadable]:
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
    for row in rows:
        path, index = f"{name}[{next(numbers)}]", batch.labels[row]
        class_name = batch.classes[index] if batch.classes and index is not None else None
        try:
            yield hold(path, batch.images[row], index, class_name)
        except ToposentryError as error:
            # A stray file in a folder must not keep the others from being scanned.
            if not in_folder:
                raise ToposentryError(f"{path}: {error}") from error
            yield Unreadable(path, str(error))
