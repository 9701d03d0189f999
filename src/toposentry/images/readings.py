"""Listing the readings of an image. A reading is the pixels that one common pipeline would give a model.

Libraries disagree on whether to apply the EXIF orientation, what to do with alpha, whether to resize before
they convert to RGB, how to bring 16 bits down to 8, and whether to antialias. An image can be adversarial in
one reading and harmless in the others.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from toposentry.arrays import Array, Floats
from toposentry.errors import ToposentryError
from toposentry.images.aliasing import Geometry, hidden_pictures, is_large
from toposentry.images.convert import to_levels, to_pil, to_unit_range
from toposentry.images.decode import Picture
from toposentry.images.tensors import to_pixels

# For each EXIF orientation, this is the transpose that makes the image upright.
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Each transpose multiplies a point's distances across and down from the image's centre by this matrix.
_TURNS = {
    None: [[1, 0], [0, 1]],
    Image.Transpose.FLIP_LEFT_RIGHT: [[-1, 0], [0, 1]],
    Image.Transpose.ROTATE_180: [[-1, 0], [0, -1]],
    Image.Transpose.FLIP_TOP_BOTTOM: [[1, 0], [0, -1]],
    Image.Transpose.TRANSPOSE: [[0, 1], [1, 0]],
    Image.Transpose.ROTATE_270: [[0, -1], [1, 0]],
    Image.Transpose.TRANSVERSE: [[0, -1], [-1, 0]],
    Image.Transpose.ROTATE_90: [[0, 1], [-1, 0]],
}
_BACKGROUNDS = {"on white": 255, "on black": 0}
_RESIZED_FIRST = "resized before conversion"
# An image is blank if this share of its uint8 values lies within this distance of their channel's median.
_BLANK_SHARE, _BLANK_LEVELS = 0.995, 3
# Two resizes of one picture have 8 x 8 thumbnails that differ by less than this on average, from 0 to 1.
_MAX_COARSE_DIFFERENCE = 0.03
# Each reading costs all of a detector's passes, so a file with more hidden pictures than this is refused.
_MAX_HIDDEN = 12


class Resizer(Protocol):
    """The part of a model's preprocessing that readings need. `Preprocess` implements it."""

    @property
    def size(self) -> tuple[int, int]:
        """The height and width of the model's input."""

    def geometries(self, height: int, width: int) -> list[Geometry]:
        """Return the ways in which a service might scale and crop an image of this size."""

    def window(self, height: int, width: int) -> tuple[float, float, float, float]:
        """Return the left, top, width and height of the part of an image that the model sees."""

    def resize(self, pixels: Tensor) -> Tensor:
        """Resize and crop `pixels` to the model's input size."""

    def conform(self, pixels: Tensor) -> Tensor:
        """Resize and crop `pixels`, unless they already have the model's input size."""

    def shrink(self, image: Image.Image) -> Image.Image:
        """Resize and crop a Pillow image, and keep its mode."""


def usual_reading(picture: Picture) -> Tensor:
    """Return the picture's most common reading, at its own size.

    That reading is upright and ignores alpha. Values of more than 8 bits are scaled by the bit depth that
    they use.
    """
    if isinstance(picture.image, Tensor):
        return picture.image[:3]
    _, image = next(_conversions(picture.image, picture.deep_values))
    return _pixels(_transposed(image, _orientations(picture)[""]))


def distinct_readings(picture: Picture, resizer: Resizer) -> list[tuple[str, Tensor]]:
    """Return the name and pixels of each reading that differs at the model's input size.

    The usual reading comes first. A blank reading, which has only one colour, is left out. If all readings
    are blank, only the usual one is returned. Any pictures that a resize without antialiasing uncovers come
    last.
    """
    distinct = _without_repeats(_readings(picture, resizer))
    if len(distinct) > 1:
        distinct = [(name, pixels) for name, pixels in distinct if not is_blank(pixels)] or distinct[:1]
    hidden = _without_repeats(_hidden_readings(picture, resizer))
    if len(hidden) > _MAX_HIDDEN:
        raise ToposentryError(
            f"it shows over {_MAX_HIDDEN} other pictures when it is resized without antialiasing; treat it "
            "as attacked"
        )
    return distinct + hidden


def _without_repeats(readings: Iterable[tuple[str, Tensor]]) -> list[tuple[str, Tensor]]:
    distinct = list[tuple[str, Tensor]]()
    for name, pixels in readings:
        if not any(torch.equal(pixels, other) for _, other in distinct):
            distinct.append((name, pixels))
    return distinct


def detailed_readings(
    picture: Picture, readings: Sequence[tuple[str, Tensor]], resizer: Resizer
) -> list[Tensor]:
    """Return each of the named `readings` again, at the higher resolution of `resizer`.

    The list is empty if the picture has the size of the readings, and so has no more detail to give.
    """
    image = picture.image
    size = image.shape[1:] if isinstance(image, Tensor) else (image.height, image.width)
    if size == readings[0][1].shape[1:]:
        return []
    # As an array, it is cropped as the readings were, even if it happens to have the size of the result.
    detailed = dict(_readings(replace(picture, came_as="array"), resizer))
    # A palette image is resized by taking the nearest pixel, so another size could show another picture.
    return [
        pixels if name.startswith(_RESIZED_FIRST) else detailed.get(name, pixels) for name, pixels in readings
    ]


def placement_of(picture: Picture, name: str, resizer: Resizer) -> Floats:
    """Return the `Frame.placements` entry of the reading `name`."""
    image, steps, orientations = picture.image, name.split(", "), _orientations(picture)
    if isinstance(image, Tensor):
        is_cropped = "not cropped" not in steps if picture.came_as == "array" else "cropped" in steps
        size, is_whole = np.array(image.shape[:0:-1]), image.shape[1:] == resizer.size and not is_cropped
        turn = usual_turn = np.eye(2, dtype=int)
    else:
        own = next((step for step in steps if step in orientations), "")
        turn, usual_turn = (np.array(_TURNS[orientations[step]]) for step in (own, ""))
        size, is_whole = np.array(image.size), False
    width, height = (abs(turn) @ size).tolist()
    left, top, across, down = (0, 0, width, height) if is_whole else resizer.window(height, width)
    from_centre = np.array([[across, 0, left - width / 2], [0, down, top - height / 2]])
    placement: Floats = usual_turn @ turn.T @ from_centre + np.outer(abs(usual_turn) @ size / 2, [0, 0, 1])
    return placement


def hides_a_picture(readings: Mapping[str, Tensor]) -> bool:
    """Return whether a palette image shows another picture when it is resized before it is converted.

    That resize takes the nearest pixel, so a second picture can be hidden on the pixels that it picks.
    """
    if _RESIZED_FIRST not in readings or "" not in readings:
        # The usual reading, whose name is empty, is missing if it was blank.
        return _RESIZED_FIRST in readings
    difference = to_unit_range(readings[_RESIZED_FIRST]) - to_unit_range(readings[""])
    return float(adaptive_avg_pool2d(difference, 8).abs().mean()) > _MAX_COARSE_DIFFERENCE


def is_blank(pixels: Tensor) -> bool:
    """Return whether a (C, H, W) image has only one colour, apart from faint noise and a few specks."""
    levels = to_levels(pixels).flatten(1).short()
    is_near = (levels - levels.median(dim=1, keepdim=True).values).abs() <= _BLANK_LEVELS
    return bool(is_near.float().mean() >= _BLANK_SHARE)


def _readings(picture: Picture, resizer: Resizer) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and pixels of every reading at the model's input size, including duplicates."""
    if isinstance(picture.image, Tensor):
        yield from _array_readings(picture.image, picture.came_as, resizer)
        return
    for name, turned in _full_size_readings(picture):
        # Pillow does not clamp floats that overshoot as they are resized.
        small = resizer.resize(_pixels(turned)) if turned.mode == "F" else _pixels(resizer.shrink(turned))
        yield name, resizer.conform(small)


def _full_size_readings(picture: Picture) -> Iterator[tuple[str, Image.Image]]:
    """Yield the name and result of each conversion of a Pillow image, in each of its orientations."""
    assert isinstance(picture.image, Image.Image)
    for conversion, image in _conversions(picture.image, picture.deep_values):
        for orientation, method in _orientations(picture).items():
            yield ", ".join(filter(None, (conversion, orientation))), _transposed(image, method)


def _hidden_readings(picture: Picture, resizer: Resizer) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and pixels of each picture that only a resize without antialiasing shows."""
    image = picture.image
    height, width = image.shape[1:] if isinstance(image, Tensor) else (image.height, image.width)
    if not is_large(height, width, Geometry(*resizer.size, 0, 0)):
        return
    if isinstance(image, Tensor) or image.mode == "F":
        image = to_pil(to_levels(image if isinstance(image, Tensor) else _pixels(image)))
    for name, turned in _full_size_readings(replace(picture, image=image)):
        if not name.startswith(_RESIZED_FIRST):
            geometries = resizer.geometries(turned.height, turned.width)
            for resize, hidden in hidden_pictures(turned, geometries, resizer.size):
                yield ", ".join(filter(None, (name, resize))), resizer.conform(_pixels(hidden))


def _orientations(picture: Picture) -> dict[str, Image.Transpose | None]:
    """Return, by name, the transposes that give the picture with and without its EXIF orientation."""
    if (method := _TRANSPOSES.get(picture.orientation)) is None:
        return {"": None}
    if picture.is_advisory:
        return {"": None, "EXIF orientation applied": method}
    # Each transpose is its own inverse, except the two quarter turns, which undo each other.
    inverse = _TRANSPOSES[{6: 8, 8: 6}.get(picture.orientation, picture.orientation)]
    upright, stored = (None, inverse) if picture.is_upright else (method, None)
    return {"": upright, "EXIF orientation ignored": stored}


def _conversions(image: Image.Image, deep_values: Array | None) -> Iterator[tuple[str, Image.Image]]:
    """Yield the name and result of each way to convert `image` to grey or RGB, before resizing.

    If the image has another mode, the last result is the image itself, to be converted after resizing.
    """
    if deep_values is not None:
        for name, levels in _bit_depths(deep_values):
            yield name, Image.fromarray(levels.astype(np.uint8))
    yield "clipped to 8 bits" if image.mode.startswith("I") else "", _converted(image)
    if image.has_transparency_data:
        rgba = image.convert("RGBA")
        for name, level in _BACKGROUNDS.items():
            background = Image.new("RGBA", image.size, (level, level, level, 255))
            yield name, Image.alpha_composite(background, rgba).convert("RGB")
    if image.mode not in ("L", "RGB", "F"):
        yield _RESIZED_FIRST, image


def _bit_depths(values: Array) -> Iterator[tuple[str, Array]]:
    """Yield the name and result of each way to scale `values` down to 8 bits.

    Cameras and scanners store 8, 10 or 12 bits in a 16-bit file, and the file does not say how many.
    """
    low, high = int(values.min()), int(values.max())
    bits = next(bits for bits in (8, 10, 12, 16) if high < 2**bits)
    yield f"{bits}-bit range", values >> (bits - 8)
    yield "16-bit range", values >> 8
    yield "stretched to its own range", ((values - low) * np.float32(255 / max(1, high - low))).round()


def _array_readings(pixels: Tensor, came_as: str, resizer: Resizer) -> Iterator[tuple[str, Tensor]]:
    """Yield the name and pixels of every reading of an array or tensor.

    Floats that have the model's input size are taken as the model's exact input. uint8 pixels of that size
    may also be a picture that is yet to be cropped, so they are read both ways.
    """
    conversions = {"": pixels[:3]}
    if len(pixels) == 4:
        colours, alpha = to_unit_range(pixels).split(3)
        for name, level in _BACKGROUNDS.items():
            blended = colours * alpha + level / 255 * (1 - alpha)
            conversions[name] = blended if pixels.is_floating_point() else to_levels(blended)
    steps = [("cropped", resizer.resize), ("not cropped", resizer.conform)]
    for conversion, image in conversions.items():
        first, second = steps if came_as == "array" else steps[::-1]
        yield conversion, (prepared := first[1](image))
        if came_as != "floats" and image.shape[1:] == prepared.shape[1:]:
            yield ", ".join(filter(None, (conversion, second[0]))), second[1](image)
    if len(pixels) == 4:
        yield _RESIZED_FIRST, resizer.conform(_pixels(resizer.shrink(to_pil(to_levels(pixels)))))


def _transposed(image: Image.Image, method: Image.Transpose | None) -> Image.Image:
    return image if method is None else image.transpose(method)


def _converted(image: Image.Image) -> Image.Image:
    """Convert `image` as Pillow's `convert("RGB")` does, but keep grey images grey and floats as floats."""
    if image.mode in ("L", "RGB", "F"):
        return image
    is_grey = image.mode in ("1", "LA") or image.mode.startswith("I")
    # Pillow warns when a palette with transparency goes straight to RGB.
    return (image.convert("RGBA") if image.mode == "P" else image).convert("L" if is_grey else "RGB")


def _pixels(image: Image.Image) -> Tensor:
    """Return a Pillow image of any mode as checked pixels of shape (C, H, W)."""
    return to_pixels(np.atleast_3d(np.asarray(_converted(image))).transpose(2, 0, 1))
