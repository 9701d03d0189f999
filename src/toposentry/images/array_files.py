"""Reading images from `.npy` and `.npz` files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError, first_line
from toposentry.images.files import open_image
from toposentry.images.records import are_labels
from toposentry.images.tensors import as_batch

MAX_ROWS = 10_000_000
MAX_NPZ_BYTES = 4 << 30
_MORE_DATA = "more data follows its first array; save each array in a file of its own"


@dataclass(frozen=True)
class ImageArray:
    """A batch of images of shape (N, C, H, W), with their class indices and class names if known."""

    images: Array | Tensor
    labels: Sequence[int | None]
    classes: list[str] | None = None


def is_array_file(path: Path) -> bool:
    """Return whether `path` is named as a NumPy file, and is neither an image nor a macOS `._` file."""
    if path.suffix.lower() not in (".npy", ".npz") or path.name.startswith("._"):
        return False
    try:
        if path.is_file():
            open_image(path).close()
            return False
    except Exception:  # The file is no image. If it is no array either, `read_array_file` says why.
        pass
    return True


def read_array_file(path: Path) -> ImageArray:
    """Read the images in a NumPy file.

    An `.npy` file is memory-mapped. An `.npz` file must have the key `images`, and may have `labels` and
    `classes`.
    """
    if not path.is_file():
        raise ToposentryError("it is not a regular file, or is a broken link")
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.memmap):
            if path.stat().st_size > content.offset + content.nbytes:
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
