"""The readings of a picture: the pixels that each common pipeline would give a model.

Libraries disagree on whether to apply the EXIF orientation, what to do with alpha, whether to resize before
they convert to RGB, and how to bring 16 bits down to 8. An attack can hide in any one reading.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from toposentry.arrays import Array
from toposentry.images.convert import to_levels, to_pil, to_unit_range
from toposentry.images.decode import Picture
from toposentry.images.tensors import to_pixels

# What turns an image upright, for each EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_BACKGROUNDS = {"on white": 255, "on black": 0}
_RESIZED_FIRST = "resized before conversion"
# A blank image has this share of its values within so many levels of their channel's median.
_BLANK_SHARE, _BLANK_LEVELS = 0.995, 3


class Resizer(Protocol):
    """A model's preprocessing, as `Preprocess` describes it."""

    def resize(self, pixels: Tensor) -> Tensor: ...
    def conform(self, pixels: Tensor) -> Tensor: ...
    def shrink(self, image: Image.Image) -> Image.Image: ...


def usual_reading(picture: Picture) -> Tensor:
    """The picture at its own size: upright, without alpha, and with deep values scaled by their range."""
    if isinstance(picture.image, Tensor):
        return picture.image[:3]
    _, image = next(_colourings(picture.image, picture.deep_values))
    return _pixels(_turned(image, _turns(picture)[""]))


def distinct_readings(picture: Picture, resizer: Resizer) -> list[tuple[str, Tensor]]:
    """The names and pixels of the readings that differ at the model's size, with the usual one first.

    Blank readings show a model nothing and are left out, unless the picture has no other.
    """
    distinct = list[tuple[str, Tensor]]()
    for name, pixels in _readings(picture, resizer):
        if not any(torch.equal(pixels, other) for _, other in distinct):
            distinct.append((name, pixels))
    if len(distinct) == 1:
        return distinct
    return [(name, pixels) for name, pixels in distinct if not is_blank(pixels)] or distinct[:1]


def is_blank(pixels: Tensor) -> bool:
    """Whether a (C, H, W) image is of one colour, but for faint noise and a few specks."""
    levels = to_levels(pixels).flatten(1).short()
    is_near = (levels - levels.median(dim=1, keepdim=True).values).abs() <= _BLANK_LEVELS
    return bool(is_near.float().mean() >= _BLANK_SHARE)


def _readings(picture: Picture, resizer: Resizer) -> Iterator[tuple[str, Tensor]]:
    if isinstance(picture.image, Tensor):
        yield from _array_readings(picture.image, picture.came_as, resizer)
        return
    for colouring, image in _colourings(picture.image, picture.deep_values):
        for turning, how in _turns(picture).items():
            turned = _turned(image, how)
            # Pillow does not clamp floats that overshoot as they are resized.
            small = resizer.resize(_pixels(turned)) if image.mode == "F" else _pixels(resizer.shrink(turned))
            yield ", ".join(filter(None, (colouring, turning))), resizer.conform(small)


def _turns(picture: Picture) -> dict[str, Image.Transpose | None]:
    """What makes the picture upright, and what gives it as it is stored."""
    if (turn := _TURNS.get(picture.orientation)) is None:
        return {"": None}
    # Each turn undoes itself, but for the two quarter turns, which undo one another.
    back = _TURNS[{6: 8, 8: 6}.get(picture.orientation, picture.orientation)]
    upright, stored = (None, back) if picture.is_upright else (turn, None)
    return {"": upright, "EXIF orientation ignored": stored}


def _colourings(image: Image.Image, deep_values: Array | None) -> Iterator[tuple[str, Image.Image]]:
    """The ways to 8-bit colour. Each image is still to be resized, and the last to be converted as well."""
    if deep_values is not None:
        for name, levels in _depths(deep_values):
            yield name, Image.fromarray(levels.astype(np.uint8))
    yield "clipped to 8 bits" if image.mode.startswith("I") else "", _converted(image)
    if image.has_transparency_data:
        clear = image.convert("RGBA")
        for name, level in _BACKGROUNDS.items():
            background = Image.new("RGBA", image.size, (level, level, level, 255))
            yield name, Image.alpha_composite(background, clear).convert("RGB")
    if image.mode not in ("L", "RGB", "F"):
        yield _RESIZED_FIRST, image


def _depths(values: Array) -> Iterator[tuple[str, Array]]:
    """Cameras and scanners store 8, 10 or 12 bits in a 16-bit file, which says nothing of that."""
    low, high = int(values.min()), int(values.max())
    bits = next(bits for bits in (8, 10, 12, 16) if high < 2**bits)
    yield f"{bits}-bit range", values >> (bits - 8)
    yield "16-bit range", values >> 8
    yield "stretched to its own range", ((values - low) * np.float32(255 / max(1, high - low))).round()


def _array_readings(pixels: Tensor, came_as: str, resizer: Resizer) -> Iterator[tuple[str, Tensor]]:
    """At the input size, floats are the model's very input. uint8 may also be a picture yet to be cropped."""
    colourings = {"": pixels[:3]}
    if len(pixels) == 4:
        colours, alpha = to_unit_range(pixels).split(3)
        for name, level in _BACKGROUNDS.items():
            blended = colours * alpha + level / 255 * (1 - alpha)
            colourings[name] = blended if pixels.is_floating_point() else to_levels(blended)
    steps = [("cropped", resizer.resize), ("not cropped", resizer.conform)]
    for colouring, image in colourings.items():
        first, second = steps if came_as == "array" else steps[::-1]
        yield colouring, (prepared := first[1](image))
        if came_as != "floats" and image.shape[1:] == prepared.shape[1:]:
            yield ", ".join(filter(None, (colouring, second[0]))), second[1](image)
    if len(pixels) == 4:
        yield _RESIZED_FIRST, resizer.conform(_pixels(resizer.shrink(to_pil(to_levels(pixels)))))


def _turned(image: Image.Image, turn: Image.Transpose | None) -> Image.Image:
    return image if turn is None else image.transpose(turn)


def _converted(image: Image.Image) -> Image.Image:
    """As Pillow's `convert("RGB")`, but grey stays grey, and floats stay floats."""
    if image.mode in ("L", "RGB", "F"):
        return image
    is_grey = image.mode in ("1", "LA") or image.mode.startswith("I")
    # Pillow warns when a palette with transparency goes straight to RGB.
    return (image.convert("RGBA") if image.mode == "P" else image).convert("L" if is_grey else "RGB")


def _pixels(image: Image.Image) -> Tensor:
    return to_pixels(np.atleast_3d(np.asarray(_converted(image))).transpose(2, 0, 1))
