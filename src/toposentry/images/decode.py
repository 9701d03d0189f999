"""From files and from images in memory to pictures, which still hold all that readings can differ in."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError
from toposentry.images.files import open_frames, open_image
from toposentry.images.frames import check_size
from toposentry.images.tensors import to_pixels

# Pillow's names for layouts of 16-bit colour, of which it keeps the high bytes alone.
_DEEP_COLOUR = re.compile(r"(RGB[AXa]?;16)([BLN])")


@dataclass(frozen=True)
class Picture:
    """A loaded Pillow image in its own mode, or the checked (C, H, W) pixels of an array.

    `orientation` is the EXIF tag, not yet applied. `deep_values` holds the (H, W) or (H, W, 3) values of an
    image with more than 8 bits. `is_tensor` says that the pixels came as a tensor or as floats, which is how
    a service hands them to its model.
    """

    image: Image.Image | Tensor
    orientation: int = 1
    deep_values: Array | None = None
    is_tensor: bool = False


@dataclass(frozen=True)
class Held:
    """A private copy of an image in memory, since the caller may reuse its buffer."""

    path: str
    picture: Picture
    class_index: int | None
    class_name: str | None


def hold(
    path: str, image: Image.Image | Array | Tensor, class_index: int | None, class_name: str | None = None
) -> Held:
    """Copy a Pillow image's current frame, or a C x H x W array."""
    if isinstance(image, Image.Image):
        picture = _decode(image, copy=True)
    else:
        picture = Picture(to_pixels(image), is_tensor=isinstance(image, Tensor) or image.dtype.kind == "f")
    return Held(path, picture, class_index, class_name)


def decode_file(path: Path) -> Iterator[Picture]:
    """Each frame of a file, which is valid until the next is asked for."""
    for image in open_frames(path):
        is_deep = any(_DEEP_COLOUR.search(str(tile.args)) for tile in getattr(image, "tile", ()))
        picture = _decode(image, copy=False)
        # Values of 12 bits or fewer lie mostly in the low bytes.
        if is_deep and (high := np.asarray(image)[:, :, :3]).max() < 16:
            values = high.astype(np.uint16) << 8 | _low_bytes(path, image.tell())
            picture = Picture(image, picture.orientation, values)
        yield picture


def _decode(image: Image.Image, *, copy: bool) -> Picture:
    check_size(image.height, image.width)
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    values = np.array(image) if image.mode.startswith("I") else None
    if values is not None and (values.min() < 0 or values.max() > 0xFFFF):
        raise ToposentryError("its values do not fit 16 bits; save it with 8 or 16 bits a channel")
    return Picture(image.copy() if copy else image, orientation, values)


def _low_bytes(path: Path, frame: int) -> Array:
    """Told that the byte order is the opposite one, Pillow keeps the low bytes."""

    def swapped(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(swapped, value))
        if not (isinstance(value, str) and (match := _DEEP_COLOUR.fullmatch(value))):
            return value
        is_little = match[2] == "L" or (match[2] == "N" and sys.byteorder == "little")
        return match[1] + ("B" if is_little else "L")

    with open_image(path) as image:
        image.seek(frame)
        image.tile = [tile._replace(args=swapped(tile.args)) for tile in image.tile]  # type: ignore[attr-defined]
        return np.asarray(image)[:, :, :3]
