"""Harmless views of an image, drawn from a seed that an attacker cannot know."""

import hashlib
import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from PIL import Image, ImageFilter
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from toposentry.compute.threads import map_in_threads
from toposentry.errors import ToposentryError
from toposentry.images.convert import encode, from_pil, rescale, to_levels, to_pil, to_unit_range
from toposentry.models import Features, Model

_SMALL_SIDE = 64
_MAX_VIEWS = 32


@dataclass(frozen=True)
class View:
    """Zoom by a factor drawn from the range `zoom`, at a random place, and then the other steps in order.

    A factor above 1 crops the image, and one below 1 shrinks it onto black. `median` is the side of a median
    filter, and `bits` the depth that is kept of each value. A shrunk image stays within the top left `corner`
    share of each side, so that a transformer can skip the black patches beyond.
    """

    zoom: tuple[float, float] = (1.0, 1.0)
    mirror: bool = False
    median: int = 1
    bits: int = 8
    jpeg_quality: int | None = None
    corner: float = 1.0

    def __post_init__(self) -> None:
        if not 0.25 <= self.zoom[0] <= self.zoom[1] <= 4 or not 1 <= (self.jpeg_quality or 1) <= 100:
            raise ToposentryError("a view's zoom runs from 0.25 to 4, and its JPEG quality from 1 to 100")
        if self.median not in (1, 3, 5) or not 1 <= self.bits <= 8:
            raise ToposentryError("a view's median filter has the side 1, 3 or 5, and it keeps 1 to 8 bits")
        if self.corner != 1 and (self.mirror or not self.zoom[1] <= self.corner < 1):
            raise ToposentryError("a view's corner runs from its largest zoom to 1, and cannot be mirrored")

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
        factor = self.zoom[0] + amount * (self.zoom[1] - self.zoom[0])
        pixels = _zoom(pixels, factor, down, across, self.corner)
        return pixels.flip(-1) if self.mirror else pixels


def check_views(views: object) -> tuple[View, ...]:
    """From `View`s, or from dicts of their fields."""
    try:
        found = TypeAdapter(tuple[View, ...]).validate_python(views)
    except ValidationError as error:
        raise ToposentryError(
            f"cannot use these views ({error.errors()[0]['msg']}); give a list of View"
        ) from None
    if not 1 <= len(found) <= _MAX_VIEWS:
        raise ToposentryError(f"got {len(found)} views; give from 1 to {_MAX_VIEWS}")
    return found


def is_small(size: Sequence[int]) -> bool:
    return max(size) <= _SMALL_SIDE


def draw_views(views: Sequence[View], pixels: Tensor, seeds: Sequence[bytes]) -> Tensor:
    """(N * views, C, H, W): each image's views in turn. Gradients pass straight through filters.

    A view is drawn alike in any list, so that detectors can share its pass. Its repeats differ.
    """
    levels = to_levels(pixels.detach()).cpu()
    jobs = [
        (view, row, seed + bytes([views[:number].count(view)]))
        for row, seed in enumerate(seeds)
        for number, view in enumerate(views)
    ]
    with torch.inference_mode(False):
        drawn = levels.new_empty(len(jobs), *levels.shape[1:])

    def draw(places: range) -> None:
        for place in places:
            view, row, seed = jobs[place]
            drawn[place] = view(levels[row], seed)

    map_in_threads(draw, len(jobs))
    if not pixels.requires_grad:
        return drawn
    moved = torch.stack([view.moved(pixels[row], seed) for view, row, seed in jobs])
    return to_unit_range(drawn.to(pixels.device)) + (moved - moved.detach())


def view_features(model: Model, views: Sequence[View], pixels: Tensor, seeds: Sequence[bytes]) -> Features:
    """The features of `draw_views`, in the model's cheaper pass."""
    drawn = draw_views(views, pixels, seeds)
    corners = torch.tensor([view.corner for view in views] * len(pixels), dtype=torch.float64)
    parts = [model.embed_views(drawn[corners == corner], corner) for corner in corners.unique().tolist()]
    order = corners.argsort(stable=True).argsort()
    logits, embedding = (
        torch.cat([getattr(part, name) for part in parts]) for name in ("logits", "embedding")
    )
    return Features(logits[order], embedding[order], embedding[:, :0])


def with_views(own: Tensor, views: Tensor) -> Tensor:
    """(N, passes, ...): each image's own features, and then its views'."""
    return torch.cat([own[:, None], views.unflatten(0, (len(own), -1))], dim=1).cpu()


CROP, PAD, JPEG = View(zoom=(1.11, 1.25), mirror=True), View(zoom=(0.75, 0.85)), View(jpeg_quality=40)
CORNER_PAD = replace(PAD, corner=6 / 7)


def default_views(model: Model) -> tuple[View, ...]:
    """Return the views that the default detector tries on `model`. Small inputs get four more."""
    for_small_images = View(bits=1), View(bits=2), View(bits=4), View(median=3)
    pad = CORNER_PAD if model.backend.skips_patches else PAD
    return CROP, pad, JPEG, *for_small_images * is_small(model.preprocess.size)


def view_distances(embeddings: Tensor) -> Tensor:
    """Return the (N, views) distances from each image to its views, given (N, passes, d) `embeddings`."""
    distances: Tensor = torch.linalg.vector_norm(embeddings[:, 1:] - embeddings[:, :1], dim=2)
    return distances


def recompress(pixels: Tensor, quality: int) -> Tensor:
    """A uint8 (C, H, W) image after a trip through JPEG."""
    return from_pil(Image.open(io.BytesIO(encode(pixels, "JPEG", quality=quality)), formats=["JPEG"]))


def _zoom(pixels: Tensor, factor: float, down: float, across: float, corner: float) -> Tensor:
    if factor == 1:
        return pixels
    height, width = pixels.shape[1:]
    rows, columns = (round(side * min(factor, 1 / factor)) for side in (height, width))
    top = int(down * (round(corner * height) - rows + 1))
    left = int(across * (round(corner * width) - columns + 1))
    window = slice(None), slice(top, top + rows), slice(left, left + columns)
    if factor > 1:
        return rescale(pixels[window], height, width)
    canvas = torch.zeros_like(pixels)
    canvas[window] = rescale(pixels, rows, columns)
    return canvas
