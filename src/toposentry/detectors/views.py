"""Harmless views of an image, drawn from a seed that an attacker cannot know."""

import hashlib
import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from PIL import Image, ImageFilter
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.images.convert import encode, from_pil, rescale, to_levels, to_pil, to_unit_range

_SMALL_SIDE = 64
_MOST_VIEWS = 32


@dataclass(frozen=True)
class View:
    """Zoom by a factor drawn from the range `zoom`, at a random place, and then the other steps in order.

    A factor above 1 crops the image, and one below 1 shrinks it onto black. `median` is the side of a median
    filter, and `bits` the depth that is kept of each value.
    """

    zoom: tuple[float, float] = (1.0, 1.0)
    mirror: bool = False
    median: int = 1
    bits: int = 8
    jpeg_quality: int | None = None

    def __post_init__(self) -> None:
        if not 0.25 <= self.zoom[0] <= self.zoom[1] <= 4 or not 1 <= (self.jpeg_quality or 1) <= 100:
            raise ToposentryError("a view's zoom runs from 0.25 to 4, and its JPEG quality from 1 to 100")
        if self.median not in (1, 3, 5) or not 1 <= self.bits <= 8:
            raise ToposentryError("a view's median filter has the side 1, 3 or 5, and it keeps 1 to 8 bits")

    def __call__(self, pixels: Tensor, seed: bytes) -> Tensor:
        """The view of one uint8 (C, H, W) image."""
        pixels = self.moved(pixels, seed)
        if self.median > 1:
            pixels = from_pil(to_pil(pixels).filter(ImageFilter.MedianFilter(self.median)))
        if self.bits < 8:
            # Rounding to the nearest level would enlarge some perturbations of a black background.
            pixels = ((pixels >> (8 - self.bits)) * (255 / (2**self.bits - 1))).round().to(torch.uint8)
        return recompress(pixels, self.jpeg_quality) if self.jpeg_quality else pixels

    def moved(self, pixels: Tensor, seed: bytes) -> Tensor:
        """The zoom and the mirroring alone, which also take floats and then pass a gradient."""
        # A hash rather than a library's generator, whose streams may change between releases.
        digest = hashlib.sha256(seed + struct.pack("<2d", *self.zoom)).digest()
        amount, down, across = (word / 2**32 for word in struct.unpack("<3I", digest[:12]))
        pixels = _zoom(pixels, self.zoom[0] + amount * (self.zoom[1] - self.zoom[0]), down, across)
        return pixels.flip(-1) if self.mirror else pixels


def check_views(views: object) -> tuple[View, ...]:
    """From `View`s, or from dicts of their fields."""
    try:
        found = TypeAdapter(tuple[View, ...]).validate_python(views)
    except ValidationError as error:
        raise ToposentryError(
            f"cannot use these views ({error.errors()[0]['msg']}); give a list of View"
        ) from None
    if not 1 <= len(found) <= _MOST_VIEWS:
        raise ToposentryError(f"got {len(found)} views; give from 1 to {_MOST_VIEWS}")
    return found


def is_small(size: Sequence[int]) -> bool:
    return max(size) <= _SMALL_SIDE


def with_views(views: Sequence[View], pixels: Tensor, seeds: Sequence[bytes]) -> Tensor:
    """(N * passes, C, H, W) in [0, 1]: each image, then its views. Gradients pass straight through filters.

    A view is drawn alike in any list, so that detectors can share its pass. Its repeats differ.
    """
    passes = []
    for image, seed in zip(pixels, seeds, strict=True):
        levels = to_levels(image.detach()).cpu()
        passes.append(to_unit_range(image))
        for number, view in enumerate(views):
            own_seed = seed + bytes([views[:number].count(view)])
            drawn = to_unit_range(view(levels, own_seed)).to(image.device)
            if image.requires_grad:
                moved = view.moved(image, own_seed)
                drawn = drawn + (moved - moved.detach())
            passes.append(drawn)
    return torch.stack(passes)


CROP, PAD, JPEG = View(zoom=(1.11, 1.25), mirror=True), View(zoom=(0.75, 0.85)), View(jpeg_quality=40)


def recompress(pixels: Tensor, quality: int) -> Tensor:
    """A uint8 (C, H, W) image after a trip through JPEG."""
    return from_pil(Image.open(io.BytesIO(encode(pixels, "JPEG", quality=quality)), formats=["JPEG"]))


def _zoom(pixels: Tensor, factor: float, down: float, across: float) -> Tensor:
    if factor == 1:
        return pixels
    height, width = pixels.shape[1:]
    rows, columns = (round(side * min(factor, 1 / factor)) for side in (height, width))
    top, left = int(down * (height - rows + 1)), int(across * (width - columns + 1))
    window = slice(None), slice(top, top + rows), slice(left, left + columns)
    if factor > 1:
        return rescale(pixels[window], height, width)
    canvas = torch.zeros_like(pixels)
    canvas[window] = rescale(pixels, rows, columns)
    return canvas
