"""`.npy` and `.npz` files of images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError, first_line
from toposentry.images.files import open_image
from toposentry.images.tensors import as_batch

MAX_ROWS = 10_000_000
MAX_NPZ_BYTES = 4 << 30


@dataclass(frozen=True)
class Batch:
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


def read_array_file(path: Path) -> Batch:
    """An `.npy` file is mapped, not loaded. An `.npz` holds `images`, and may hold `labels` and `classes`."""
    if not path.is_file():
        raise ToposentryError("it is not a regular file, or is a broken link")
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(content, np.ndarray):
            images = _images(content)
            return Batch(images, [None] * len(images))
        with content:
            return _unpack(content)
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


def _unpack(archive: np.lib.npyio.NpzFile) -> Batch:
    if "images" not in archive:
        raise ToposentryError(f"it has no key 'images', only {archive.files}; use np.savez(path, images=...)")
    assert archive.zip is not None
    if sum(member.file_size for member in archive.zip.infolist()) > MAX_NPZ_BYTES:
        raise ToposentryError(f"it unpacks to over {MAX_NPZ_BYTES >> 30} GiB; save the images as .npy")
    images = _images(archive["images"])
    labels, classes = _optional(archive, "labels", "iu"), _optional(archive, "classes", "U")
    if labels is None or labels.size != len(images):
        return Batch(images, [None] * len(images))
    named = classes is not None and ((labels >= 0) & (labels < classes.size)).all()
    return Batch(images, labels.tolist(), classes.tolist() if classes is not None and named else None)


def _optional(archive: np.lib.npyio.NpzFile, key: str, kinds: str) -> Array | None:
    """Labels serve only to print an accuracy, so any in another form are passed over."""
    try:
        values = archive[key]
    except KeyError, ValueError:
        return None
    return values.ravel() if values.dtype.kind in kinds else None
