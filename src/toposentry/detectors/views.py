"""Makes views of an image: harmless variations of it, such as a crop or a JPEG copy.

A model's answer on a clean image usually survives such a change, whereas an adversarial perturbation often
does not. The random parts of a view come from a seed that an attacker cannot know.
"""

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
    """A harmless variation of an image, which a detector compares with the image itself.

    The steps run in this order: zoom, mirror, median filter, bit depth, JPEG. By default each does nothing.

    Args:
        zoom: The range from which a zoom factor is sampled at random, within 0.25 to 4. A factor above 1
            crops the image, and one below 1 shrinks it onto a black background. The position is random too.
        mirror: Whether to flip the image left to right.
        median: The side of a median filter: 1, 3 or 5.
        bits: How many bits of each value to keep, from 1 to 8.
        jpeg_quality: The quality of a JPEG compression, from 1 to 100, or None for no compression.
        corner: A shrunk image stays within this fraction of each side, measured from the top left. A vision
            transformer can then skip the black patches beyond.

    Example:
        >>> pixels = torch.tensor([[[10, 100, 200]]], dtype=torch.uint8)
        >>> View(mirror=True, bits=1)(pixels, b"seed").tolist()
        [[[255, 0, 0]]]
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
        """Make this view of one image.

        Args:
            pixels: A uint8 image of shape (C, H, W).
            seed: The seed that decides the zoom factor and the position.

        Returns:
            A uint8 image of the same shape.
        """
        pixels = self.zoom_and_mirror(pixels, seed)
        if self.median > 1:
            pixels = from_pil(to_pil(pixels).filter(ImageFilter.MedianFilter(self.median)))
        if self.bits < 8:
            # Rounding to the nearest level would enlarge some perturbations of a black background.
            pixels = ((pixels >> (8 - self.bits)) * (255 / (2**self.bits - 1))).round().to(torch.uint8)
        return recompress(pixels, self.jpeg_quality) if self.jpeg_quality else pixels

    def zoom_and_mirror(self, pixels: Tensor, seed: bytes) -> Tensor:
        """Apply only the geometric steps, which are differentiable.

        Args:
            pixels: An image of shape (C, H, W), as uint8 or as floats.
            seed: The seed that decides the zoom factor and the position.

        Returns:
            An image of the same shape and dtype.
        """
        # The random numbers come from a hash, because a library's generator may change between releases.
        digest = hashlib.sha256(seed + struct.pack("<2d", *self.zoom)).digest()
        amount, down, across = (word / 2**32 for word in struct.unpack("<3I", digest[:12]))
        factor = self.zoom[0] + amount * (self.zoom[1] - self.zoom[0])
        pixels = _zoom(pixels, factor, down, across, self.corner)
        return pixels.flip(-1) if self.mirror else pixels


def check_views(views: object) -> tuple[View, ...]:
    """Validate a list of `View` objects, or of dicts of their fields, and return it as a tuple of views."""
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
    """Return whether an input of this (height, width) is small, which means at most 64 pixels a side."""
    return max(size) <= _SMALL_SIDE


def draw_views(views: Sequence[View], pixels: Tensor, seeds: Sequence[bytes]) -> Tensor:
    """Return the views of N images, with shape (N * views, C, H, W). Each image's views are consecutive.

    If `pixels` requires a gradient, the gradient flows through the zoom and the mirroring, and the other
    steps count as the identity (a straight-through estimator).

    A view gives the same pixels wherever it stands in `views`, so that detectors can share the model's output
    for it. A view that is listed twice is made with a different seed each time.
    """
    levels = to_levels(pixels.detach()).cpu()
    jobs = [
        (view, row, seed + bytes([views[:number].count(view)]))
        for row, seed in enumerate(seeds)
        for number, view in enumerate(views)
    ]
    with torch.inference_mode(False):
        drawn = levels.new_empty(len(jobs), *levels.shape[1:])

    def draw(indices: range) -> None:
        for index in indices:
            view, row, seed = jobs[index]
            drawn[index] = view(levels[row], seed)

    map_in_threads(draw, len(jobs))
    if not pixels.requires_grad:
        return drawn
    moved = torch.stack([view.zoom_and_mirror(pixels[row], seed) for view, row, seed in jobs])
    return to_unit_range(drawn.to(pixels.device)) + (moved - moved.detach())


def view_features(model: Model, views: Sequence[View], pixels: Tensor, seeds: Sequence[bytes]) -> Features:
    """Make each view of N images, run the model on the views, and return their logits and embeddings.

    The result has N * views rows, and each image's views are consecutive. The model runs through
    `Model.embed_views`, which can be faster than a normal call: it gives no hidden features, and may round to
    int8 or skip the black patches of a shrunk image.
    """
    drawn = draw_views(views, pixels, seeds)
    corners = torch.tensor([view.corner for view in views] * len(pixels), dtype=torch.float64)
    parts = [model.embed_views(drawn[corners == corner], corner) for corner in corners.unique().tolist()]
    order = corners.argsort(stable=True).argsort()
    logits = torch.cat([part.logits for part in parts])
    embedding = torch.cat([part.embedding for part in parts])
    return Features(logits[order], embedding[order], embedding[:, :0])


def with_views(own: Tensor, views: Tensor) -> Tensor:
    """Join the (N, ...) features of images and the (N * views, ...) features of their views.

    The result has the shape (N, 1 + views, ...), with each image's own features first.
    """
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
    """Return a uint8 (C, H, W) image after it has been encoded as JPEG and decoded again."""
    return from_pil(Image.open(io.BytesIO(encode(pixels, "JPEG", quality=quality)), formats=["JPEG"]))


def _zoom(pixels: Tensor, factor: float, down: float, across: float, corner: float) -> Tensor:
    """Crop or shrink an image. `down` and `across`, each from 0 to 1, give the position of the window."""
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
