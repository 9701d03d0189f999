"""From files and from images in memory to pictures, which still hold all that readings can differ in."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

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

    `orientation` is the EXIF tag, and `is_upright` says that Pillow has already applied it, as it does to a
    TIFF. `deep_values` holds the (H, W) or (H, W, 3) values of an image with more than 8 bits. `came_as` says
    in what form the pixels of an array were given.
    """

    image: Image.Image | Tensor
    orientation: int = 1
    is_upright: bool = False
    deep_values: Array | None = None
    came_as: Literal["floats", "tensor", "array"] = "array"


@dataclass(frozen=True)
class DecodedImage:
    """A private copy of an image in memory, since the caller may reuse its buffer."""

    path: str
    picture: Picture
    class_index: int | None
    class_name: str | None


def hold(
    path: str, image: Image.Image | Array | Tensor, class_index: int | None, class_name: str | None = None
) -> DecodedImage:
    """Copy a Pillow image's current frame, or a C x H x W array."""
    if isinstance(image, Image.Image):
        picture = _decode(image, copy=True)
    else:
        is_tensor = isinstance(image, Tensor)
        is_float = image.is_floating_point() if isinstance(image, Tensor) else image.dtype.kind == "f"
        picture = Picture(
            to_pixels(image), came_as="floats" if is_float else "tensor" if is_tensor else "array"
        )
    return DecodedImage(path, picture, class_index, class_name)


def decode_file(path: Path) -> Iterator[Picture]:
    """Each frame of a file, which is valid until the next is asked for."""
    for image in open_frames(path):
        is_deep = any(_DEEP_COLOUR.search(str(tile.args)) for tile in getattr(image, "tile", ()))
        picture = _decode(image, copy=False)
        # Values of 12 bits or fewer lie mostly in the low bytes.
        if is_deep and (high := np.asarray(image)[:, :, :3]).max() < 16:
            values = high.astype(np.uint16) << 8 | _low_bytes(path, image.tell())
            picture = replace(picture, deep_values=values)
        yield picture


def _decode(image: Image.Image, *, copy: bool) -> Picture:
    check_size(image.height, image.width)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.load()
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) != orientation
    values = np.array(image) if image.mode.startswith("I") else None
    if values is not None and (values.min() < 0 or values.max() > 0xFFFF):
        raise ToposentryError("its values do not fit 16 bits; save it with 8 or 16 bits a channel")
    return Picture(image.copy() if copy else image, orientation, is_upright, values)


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
        tiles = [tile._replace(args=swapped(tile.args)) for tile in image.tile]  # type: ignore[attr-defined]
        image.tile = tiles  # type: ignore[attr-defined]
        return np.asarray(image)[:, :, :3]
