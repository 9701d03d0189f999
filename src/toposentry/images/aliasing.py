"""Finds a second picture that appears only when a large image is shrunk without antialiasing.

Such a resize, which is the default in OpenCV and in PyTorch's `interpolate`, reads only a few source pixels
for each output pixel. A rescaling attack (Xiao et al., 2019) paints another picture on exactly those pixels.

Each such resize is compared with a smooth one. In an ordinary image, the sampled pixels are typical of their
neighbours, so the two differ by no more than the pixels vary, even where fine stripes give a moiré pattern.
The pixels of a hidden picture are outliers, and make a larger difference.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from PIL import Image

from toposentry.arrays import Floats

NAME = "resized without antialiasing"
# An image needs this many times the pixels of its resized copy. With fewer, a second picture is plain to see.
_MIN_AREA_RATIO = 2.5
# Differences are averaged over cells of this side, and the cells are judged in regions of at most the second
# number of cells a side.
_CELL, _REGION = 4, 8
# In some region, the cells' differences must have this root mean square in levels. Their mean square must
# also be the second number of times the variance of the source pixels around each sampled one.
_MIN_LEVELS, _MIN_VARIANCE_RATIO = 20.0, 1.25
# This breaks a tie between two source pixels as the libraries do.
_NUDGE = 1e-6


class Geometry(NamedTuple):
    """The height and width that an image is scaled to, and the top and left of the crop that follows."""

    rows: int
    columns: int
    top: int
    left: int


class _Kernel(NamedTuple):
    """A way to resize. If it is not centred, the corners of the first source and output pixels coincide."""

    name: str
    resample: Image.Resampling
    is_centred: bool


# These are compared for every large image. A bicubic attack shows in the bilinear resize too.
_CHEAP_KERNELS = (
    _Kernel("nearest", Image.Resampling.NEAREST, False),
    _Kernel("nearest-exact", Image.Resampling.NEAREST, True),
    _Kernel("bilinear", Image.Resampling.BILINEAR, True),
)
_OTHER_KERNELS = (
    _Kernel("bicubic", Image.Resampling.BICUBIC, True),
    _Kernel("legacy bilinear", Image.Resampling.BILINEAR, False),
)


def hidden_pictures(
    image: Image.Image, geometries: Sequence[Geometry], size: tuple[int, int]
) -> Iterator[tuple[str, Image.Image]]:
    """Yield the name and result of each resize without antialiasing that shows another picture.

    Args:
        image: An image in mode L or RGB.
        geometries: The ways in which a service might scale and crop it.
        size: The height and width of the crop.
    """
    geometries = [one for one in geometries if is_large(image.height, image.width, one)]
    if not geometries:
        return
    smooth = _Smooth(image, geometries)
    for geometry in geometries:
        cells = smooth.cells(geometry, size)
        for kernels in (_CHEAP_KERNELS, _OTHER_KERNELS):
            resized = ((kernel, _sampled(image, geometry, size, kernel)) for kernel in kernels)
            found = [
                (f"{NAME} to {geometry.columns} x {geometry.rows}, {kernel.name}", sampled)
                for kernel, sampled in resized
                # The first test is cheap, and settles nearly every ordinary image.
                if _by_region(_difference(_cells(sampled), cells)).max() >= _MIN_LEVELS**2 / 2
                and smooth.differs_from(sampled, geometry, kernel)
            ]
            yield from found
            if not found:
                break


def is_large(height: int, width: int, geometry: Geometry) -> bool:
    """Return whether an image of this size could hide a picture from view under `geometry`."""
    return height * width >= _MIN_AREA_RATIO * geometry.rows * geometry.columns


class _Smooth:
    """The image averaged over blocks of whole pixels, so that it has little detail for a resize to miss."""

    def __init__(self, image: Image.Image, geometries: Sequence[Geometry]) -> None:
        columns, rows = max(one.columns for one in geometries), max(one.rows for one in geometries)
        self._block = max(1, round(image.width / columns)), max(1, round(image.height / rows))
        self._original, self._image, self._source = image, image.reduce(self._block), image.size

    def differs_from(self, sampled: Image.Image, geometry: Geometry, kernel: _Kernel) -> bool:
        """Return whether `sampled`, which is the crop that `kernel` gave, shows another picture anywhere."""
        bilinear, size = kernel._replace(resample=Image.Resampling.BILINEAR), (sampled.height, sampled.width)
        means, variances = (
            _sampled(one, geometry, size, bilinear, self._source, self._block)
            for one in (self._image, self._variances)
        )
        squares = _by_region(_averaged(_difference(sampled, means), _CELL))
        usual = _by_region(np.sqrt(_averaged(np.asarray(variances)[:, :, None], _CELL)))
        return bool((squares >= np.maximum(_MIN_LEVELS**2, _MIN_VARIANCE_RATIO * usual)).any())

    @cached_property
    def _variances(self) -> Image.Image:
        """The variance of each block's pixels, as a mean over the channels."""

        def moment(band: Image.Image, power: int) -> Floats:
            return np.asarray(Image.fromarray(np.asarray(band, np.float32) ** power).reduce(self._block))

        variances = [moment(band, 2) - moment(band, 1) ** 2 for band in self._original.split()]
        return Image.fromarray(np.mean(variances, axis=0).clip(min=0))

    def cells(self, geometry: Geometry, size: tuple[int, int]) -> Image.Image:
        """Return the crop's mean over each whole cell."""
        rows, columns = (side // _CELL for side in size)
        across = self._source[0] / self._block[0] / geometry.columns
        down = self._source[1] / self._block[1] / geometry.rows
        right, bottom = geometry.left + columns * _CELL, geometry.top + rows * _CELL
        box = geometry.left * across, geometry.top * down, right * across - _NUDGE, bottom * down - _NUDGE
        return self._image.resize((columns, rows), Image.Resampling.BOX, box)


def _sampled(
    image: Image.Image,
    geometry: Geometry,
    size: tuple[int, int],
    kernel: _Kernel,
    source: tuple[int, int] | None = None,
    block: tuple[int, int] = (1, 1),
) -> Image.Image:
    """Return the crop that `kernel` gives. Pillow's affine transform samples without antialiasing.

    `image` may be an image of the (width, height) `source` after averaging over blocks of the size `block`.
    """
    lines, starts = [], (geometry.left, geometry.top)
    for side, scaled, start, shrink in zip(source or image.size, geometry[1::-1], starts, block, strict=True):
        step = side / scaled
        # The nearest pixel is found by rounding down, whereas a blend is taken around the pixels' centres.
        corner = -step / 2 if kernel.resample == Image.Resampling.NEAREST else (1 - step) / 2
        offset = start * step + (0 if kernel.is_centred else corner) + _NUDGE
        lines.append((step / shrink, offset / shrink))
    (across, left), (down, top) = lines
    return image.transform(
        size[::-1], Image.Transform.AFFINE, (across, 0, left, 0, down, top), kernel.resample
    )


def _cells(image: Image.Image) -> Image.Image:
    return image.reduce(_CELL, (0, 0, image.width // _CELL * _CELL, image.height // _CELL * _CELL))


def _difference(first: Image.Image, second: Image.Image) -> Floats:
    return np.atleast_3d(np.asarray(first, np.float32) - np.asarray(second, np.float32))


def _by_region(cells: Floats) -> Floats:
    """Return the mean square of (rows, columns, C) `cells` in each region."""
    squares: Floats = _averaged(np.square(cells), min(_REGION, max(1, min(cells.shape[:2]) // 2))).mean(
        axis=2
    )
    return squares


def _averaged(values: Floats, side: int) -> Floats:
    """Return the means of (H, W, C) `values` over squares of `side`, leaving out any incomplete ones."""
    rows, columns = (length // side for length in values.shape[:2])
    strips = values[: rows * side, : columns * side].reshape(rows, side, -1).mean(axis=1)
    means: Floats = strips.reshape(rows, columns, side, -1).mean(axis=2)
    return means
