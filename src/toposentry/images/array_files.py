"""`.npy` and `.npz` files of images."""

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
    """N x C x H x W images, with their class indices and the names of the classes where known."""

    images: Array | Tensor
    labels: Sequence[int | None]
    classes: list[str] | None = None


def is_array_file(path: Path) -> bool:
    """By its name, unless it holds a picture or is a file manager's record of an array."""
    if path.suffix.lower() not in (".npy", ".npz") or path.name.startswith("._"):
        return False
    try:
        if path.is_file():
            open_image(path).close()
            return False
    except Exception:  # Reading it as an array then says what is wrong.
        pass
    return True


def read_array_file(path: Path) -> ImageArray:
    """An `.npy` file is mapped, not loaded. An `.npz` holds `images`, and may hold `labels` and `classes`."""
    if not path.is_file():
        raise ToposentryError("it is not a regular file, or is a broken link")
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.memmap):
            if path.stat().st_size > content.offset + content.nbytes:
                raise ToposentryError(_MORE_DATA)
            images = _images(content)
            return ImageArray(images, [None] * len(images))
        with content:
            return _unpack(content.zip)
    except ToposentryError:
        raise
    except Exception as error:  # NumPy and zipfile raise many types on damaged files.
        # NumPy's advice on files it takes for pickles is to load them unsafely.
        detail = "it holds something else" if "pickle" in str(error) else first_line(error)
        raise ToposentryError(f"not a readable numeric array ({detail}); save it again with NumPy") from error


def _images(array: Array) -> Array | Tensor:
    if array.ndim < 3:
        raise ToposentryError(f"shape {array.shape} is not that of images; save N x H x W x C")
    if len(array) == 0:
        raise ToposentryError("it holds no images")
    if len(images := as_batch(array)) > MAX_ROWS:
        raise ToposentryError(f"{len(images):,} images is over the limit of {MAX_ROWS:,} a file; split it")
    return images


def _unpack(archive: ZipFile) -> ImageArray:
    members = [(member.filename.removesuffix(".npy"), member) for member in archive.infolist()]
    if "images" not in (keys := [key for key, _ in members]):
        raise ToposentryError(f"it has no key 'images', only {keys}; use np.savez(path, images=...)")
    if len(set(keys)) < len(keys):
        raise ToposentryError("it holds one key twice; save it again with NumPy")
    if sum(member.file_size for _, member in members) > MAX_NPZ_BYTES:
        raise ToposentryError(f"it unpacks to over {MAX_NPZ_BYTES >> 30} GiB; save the images as .npy")
    images = _images(_member(archive, dict(members)["images"]))
    notes = {key: _note(archive, member, key, len(images)) for key, member in members if key != "images"}
    labels, classes = _of_kind(notes.get("labels"), "iu"), _of_kind(notes.get("classes"), "U")
    if labels is None or labels.size != len(images):
        return ImageArray(images, [None] * len(images))
    named = classes is not None and ((labels >= 0) & (labels < classes.size)).all()
    return ImageArray(images, labels.tolist(), classes.tolist() if classes is not None and named else None)


def _member(archive: ZipFile, member: ZipInfo) -> Array:
    with archive.open(member) as file:
        values: Array = np.lib.format.read_array(file, allow_pickle=False)
        if file.read(1):
            raise ToposentryError(_MORE_DATA)
    return values


def _note(archive: ZipFile, member: ZipInfo, key: str, count: int) -> Array | None:
    """An array beside the images, which must not hold more of them."""
    try:
        values = _member(archive, member)
    except ToposentryError:
        raise
    except ValueError as error:
        # Labels serve only to print an accuracy, so pickled ones are passed over.
        if key in ("labels", "classes") and "pickle" in str(error):
            return None
    else:
        is_text = values.dtype.kind == "U" or (values.dtype.kind == "S" and values.itemsize < 64)
        if is_text or (values.dtype.kind in "biuf" and are_labels(values, count)):
            return values
    raise ToposentryError(
        f"its key '{key}' may hold more images; save every image under the key 'images', and leave it out"
    )


def _of_kind(values: Array | None, kinds: str) -> Array | None:
    return values.ravel() if values is not None and values.dtype.kind in kinds else None
