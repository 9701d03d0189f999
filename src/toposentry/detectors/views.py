"""Harmless views of an image, drawn from a seed that an attacker cannot know."""

import hashlib
import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.images.convert import encode, from_pil, rescale


@dataclass(frozen=True)
class View:
    """Zoom by a factor drawn from the range `zoom`, at a random place; then mirror; then recompress.

    A factor above 1 crops the image, and one below 1 shrinks it onto black.
    """

    zoom: tuple[float, float] = (1.0, 1.0)
    mirror: bool = False
    jpeg_quality: int | None = None

    def __post_init__(self) -> None:
        if not 0.25 <= self.zoom[0] <= self.zoom[1] <= 4 or not 1 <= (self.jpeg_quality or 1) <= 100:
            raise ToposentryError("a view's zoom runs from 0.25 to 4, and its JPEG quality from 1 to 100")

    def __call__(self, pixels: Tensor, seed: bytes) -> Tensor:
        """The view of one uint8 (C, H, W) image."""
        # A hash rather than a library's generator, whose streams may change between releases.
        amount, down, across = (
            word / 2**32 for word in struct.unpack("<3I", hashlib.sha256(seed).digest()[:12])
        )
        pixels = _zoom(pixels, self.zoom[0] + amount * (self.zoom[1] - self.zoom[0]), down, across)
        pixels = pixels.flip(-1) if self.mirror else pixels
        return recompress(pixels, self.jpeg_quality) if self.jpeg_quality else pixels


def draw_views(views: Sequence[View], pixels: Tensor, seed: bytes) -> list[Tensor]:
    return [view(pixels, seed + bytes([number])) for number, view in enumerate(views)]


def recompress(pixels: Tensor, quality: int) -> Tensor:
    """A uint8 (C, H, W) image after a trip through JPEG."""
    return from_pil(Image.open(io.BytesIO(encode(pixels, "JPEG", quality=quality)), formats=["JPEG"]))


def _zoom(pixels: Tensor, factor: float, down: float, across: float) -> Tensor:
    height, width = pixels.shape[1:]
    rows, columns = (round(side * min(factor, 1 / factor)) for side in (height, width))
    top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
    window = slice(None), slice(top, top + rows), slice(left, left + columns)
    if factor > 1:
        return rescale(pixels[window], height, width)
    canvas = torch.zeros_like(pixels)
    canvas[window] = rescale(pixels, rows, columns)
    return canvas
