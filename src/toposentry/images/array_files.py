"""Reading images from `.npy` and `.npz` files."""

import io
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from zipfile import ZipFile, ZipInfo

import numpy as np
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError, first_line
from toposentry.images.decode import DecodedImage, copy_image
from toposentry.images.encoded import File
from toposentry.images.files import is_image
from toposentry.images.records import are_labels
from toposentry.images.tensors import as_batch
from toposentry.results import Unreadable

MAX_ROWS = 10_000_000
MAX_NPZ_BYTES = 4 << 30
_MORE_DATA = "more data follows its first array; save each array in a file of its own"


@dataclass(frozen=True)
class ImageArray:
    """A batch of images of shape (N, C, H, W), with their class indices and class names if known."""

    images: Array | Tensor
    labels: Sequence[int | None]
    classes: list[str] | None = None


def is_array_file(path: PurePath, content: bytes | None = None) -> bool:
    """Return whether `path` is named as a NumPy file, and is neither an image nor a macOS `._` file.

    `content` is the file's content, if the file is not on disk.
    """
    if path.suffix.lower() not in (".npy", ".npz") or path.name.startswith("._"):
        return False
    if content is not None:
        return not is_image(content)
    return not (os.path.isfile(path) and is_image(Path(path)))  # noqa: PTH113


def read_array_file(file: File) -> ImageArray:
    """Read the images in a NumPy file.

    An `.npy` file on disk is memory-mapped. An `.npz` file must have the key `images`, and may have `labels`
    and `classes`.
    """
    if isinstance(file, Path) and not file.is_file():
        raise ToposentryError("it is not a regular file, or is a broken link")
    try:
        if isinstance(file, Path):
            content = np.load(file, mmap_mode="r", allow_pickle=False)
            has_more = (
                isinstance(content, np.memmap) and file.stat().st_size > content.offset + content.nbytes
            )
        else:
            content = np.load(opened := io.BytesIO(file), allow_pickle=False)
            has_more = opened.tell() < len(file)
        if isinstance(content, np.ndarray):
            if has_more:
                raise ToposentryError(_MORE_DATA)
            images = _checked_images(content)
            return ImageArray(images, [None] * len(images))
        with content:
            return _read_npz(content.zip)
    except ToposentryError:
        raise
    except Exception as error:  # NumPy and zipfile raise many types on damaged files.
        # NumPy's message about a supposed pickle urges an unsafe load, so it is not quoted.
        detail = "it holds something else" if "pickle" in str(error) else first_line(error)
        raise ToposentryError(f"not a readable numeric array ({detail}); save it again with NumPy") from error


def array_rows(
    batch: ImageArray, rows: range, name: str, numbers: Iterator[int], *, in_folder: bool
) -> Iterator[DecodedImage | Unreadable]:
    """Yield a copy of each of the given `rows` of `batch`, named `name[number]`.

    A bad row raises an error, unless the array was found `in_folder`.
    """
    for row in rows:
        path, index = f"{name}[{next(numbers)}]", batch.labels[row]
        class_name = (
            batch.classes[index]
            if batch.classes and index is not None and 0 <= index < len(batch.classes)
            else None
        )
        try:
            yield copy_image(path, batch.images[row], index, class_name)
        except ToposentryError as error:
            # A stray file in a folder must not keep the others from being scanned.
            if not in_folder:
                raise ToposentryError(f"{path}: {error}") from error
            yield Unreadable(path, str(error))


def _checked_images(array: Array) -> Array | Tensor:
    """Return a view of `array` with the shape (N, C, H, W), or raise an error if it is no batch of images."""
    if array.ndim < 3:
        raise ToposentryError(f"shape {array.shape} is not that of images; save N x H x W x C")
    if len(array) == 0:
        raise ToposentryError("it holds no images")
    if len(images := as_batch(array)) > MAX_ROWS:
        raise ToposentryError(f"{len(images):,} images is over the limit of {MAX_ROWS:,} a file; split it")
    return images


def _read_npz(archive: ZipFile) -> ImageArray:
    members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    if "images" not in (keys := list(members)):
        raise ToposentryError(f"it has no key 'images', only {keys}; use np.savez(path, images=...)")
    if len(members) < len(archive.infolist()):
        raise ToposentryError("it holds one key twice; save it again with NumPy")
    if sum(member.file_size for member in members.values()) > MAX_NPZ_BYTES:
        raise ToposentryError(f"it unpacks to over {MAX_NPZ_BYTES >> 30} GiB; save the images as .npy")
    images = _checked_images(_read_member(archive, members["images"]))
    others = {key: _read_metadata(archive, members[key], key, len(images)) for key in keys if key != "images"}
    labels, classes = _flat_if_kind(others.get("labels"), "iu"), _flat_if_kind(others.get("classes"), "U")
    if labels is None or labels.size != len(images):
        return ImageArray(images, [None] * len(images))
    if classes is None or labels.min() < 0 or labels.max() >= classes.size:
        return ImageArray(images, labels.tolist())
    return ImageArray(images, labels.tolist(), classes.tolist())


def _read_member(archive: ZipFile, member: ZipInfo) -> Array:
    """Read one array of an `.npz` file, and refuse any data that follows it."""
    with archive.open(member) as file:
        values: Array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):
            raise ToposentryError(_MORE_DATA)
    return values


def _read_metadata(archive: ZipFile, member: ZipInfo, key: str, count: int) -> Array | None:
    """Read an array that is stored beside the `count` images, and refuse it if it may be more images.

    Images under any other key than `images` would otherwise go unscanned.
    """
    try:
        values = _read_member(archive, member)
    except ToposentryError:
        raise
    except ValueError as error:
        # True classes and class names are only used to print an accuracy, so pickled ones are ignored.
        if key in ("labels", "classes") and "pickle" in str(error):
            return None
    else:
        is_text = values.dtype.kind == "U" or (values.dtype.kind == "S" and values.itemsize < 64)
        if is_text or (values.dtype.kind in "biuf" and are_labels(values, count)):
            return values
    raise ToposentryError(
        f"its key '{key}' may hold more images; save every image under the key 'images', and leave it out"
    )


def _flat_if_kind(values: Array | None, kinds: str) -> Array | None:
    """Return `values` flattened if their `dtype.kind` is one of `kinds`, and None otherwise."""
    return values.ravel() if values is not None and values.dtype.kind in kinds else None
