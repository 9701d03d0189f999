"""Decoding files and copying images in memory, without yet applying orientation, alpha or bit depth."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Literal

import numpy as np
from PIL import ExifTags, Image
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError
from toposentry.images.encoded import File
from toposentry.images.files import open_frames, open_image
from toposentry.images.frames import check_size
from toposentry.images.tensors import is_float, to_pixels

# These are Pillow's raw modes for 16-bit colour. Pillow keeps only the high byte of each such value.
_RAW_MODE_16_BIT = re.compile(r"(RGB[AXa]?;16)([BLN])")


@dataclass(frozen=True)
class Picture:
    """A decoded image with its orientation, alpha and bit depth, which image libraries treat differently.

    Attributes:
        image: A loaded Pillow image in its own mode, or the checked (C, H, W) pixels of an array or tensor.
        orientation: The EXIF orientation tag.
        is_upright: Whether Pillow has already applied the orientation, as it does for a TIFF.
        is_advisory: Whether the orientation should not be applied. A HEIF decoder turns the image by the
            container's own setting, of which the EXIF tag is meant to be only a copy.
        deep_values: The full values of an image with more than 8 bits per channel, of shape (H, W) or (H, W,
            3).
        came_as: How the caller gave pixels in memory: as floats, as a uint8 tensor or as a uint8 array.
    """

    image: Image.Image | Tensor
    orientation: int = 1
    is_upright: bool = False
    is_advisory: bool = False
    deep_values: Array | None = None
    came_as: Literal["floats", "tensor", "array"] = "array"

    @property
    def storage(self) -> str:
        """How the file stores colour, if that changes a photograph: "palette", "deep grey", or else ""."""
        # Pillow turns a GIF's later frames into RGB.
        if isinstance(self.image, Image.Image) and (
            self.image.mode in ("P", "PA") or self.image.format == "GIF"
        ):
            return "palette"
        return "deep grey" if self.deep_values is not None and self.deep_values.ndim == 2 else ""


@dataclass(frozen=True)
class DecodedImage:
    """An image that was given in memory, with its name and class.

    The picture is a copy, because the caller may reuse its buffer.
    """

    path: str
    picture: Picture
    class_index: int | None
    class_name: str | None

    @property
    def nbytes(self) -> int:
        """About how much memory the pixels take."""
        image = self.picture.image
        return image.nbytes if isinstance(image, Tensor) else 4 * image.width * image.height


def copy_image(
    path: str, image: Image.Image | Array | Tensor, class_index: int | None, class_name: str | None = None
) -> DecodedImage:
    """Copy a Pillow image's current frame, or an array or tensor of shape (C, H, W)."""
    if isinstance(image, Image.Image):
        picture = _decode(image, copy=True)
    else:
        form: Literal["tensor", "array"] = "tensor" if isinstance(image, Tensor) else "array"
        picture = Picture(to_pixels(image), came_as="floats" if is_float(image) else form)
    return DecodedImage(path, picture, class_index, class_name)


def decode_file(file: File, path: PurePath | None) -> Iterator[Picture]:
    """Yield the frames that `open_frames` finds. A picture is valid only until the next one is requested."""
    for image in open_frames(file, path):
        is_16_bit = any(_RAW_MODE_16_BIT.search(str(tile.args)) for tile in getattr(image, "tile", ()))
        picture = _decode(image, copy=False)
        # Values of 12 bits or fewer lie mostly in the low bytes, so those must be decoded as well.
        if is_16_bit and (high := np.asarray(image)[:, :, :3]).max() < 16:
            values = high.astype(np.uint16) << 8 | _low_bytes(file, image.tell())
            picture = replace(picture, deep_values=values)
        yield picture


def _decode(image: Image.Image, *, copy: bool) -> Picture:
    """Check the size of the image's current frame, and load it."""
    check_size(image.height, image.width)
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    image.load()
    check_size(image.height, image.width)  # A HEIF file may decode to another size than it declares.
    is_upright = image.getexif().get(ExifTags.Base.Orientation, 1) != orientation
    values = np.array(image) if image.mode.startswith("I") else None
    if values is not None and (values.min() < 0 or values.max() > 0xFFFF):
        raise ToposentryError("its values do not fit 16 bits; save it with 8 or 16 bits a channel")
    # pi-heif resets the tag, and keeps its value under this key.
    advisory = image.info.get("original_orientation")
    return Picture(
        image.copy() if copy else image, advisory or orientation, is_upright, bool(advisory), values
    )


def _low_bytes(file: File, frame: int) -> Array:
    """Return the low bytes of a 16-bit colour frame, by having Pillow decode it in the wrong byte order."""

    def swapped(value: object) -> object:
        if isinstance(value, tuple):
            return tuple(map(swapped, value))
        if not (isinstance(value, str) and (match := _RAW_MODE_16_BIT.fullmatch(value))):
            return value
        is_little = match[2] == "L" or (match[2] == "N" and sys.byteorder == "little")
        return match[1] + ("B" if is_little else "L")

    with open_image(file) as image:
        image.seek(frame)
        tiles = [tile._replace(args=swapped(tile.args)) for tile in image.tile]  # type: ignore[attr-defined]
        image.tile = tiles  # type: ignore[attr-defined]
        return np.asarray(image)[:, :, :3]
