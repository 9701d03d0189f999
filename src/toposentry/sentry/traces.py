"""Reduces an image to its trace: a few hundred bytes from which two near copies can be compared.

The image is cut into 8 x 8 tiles. The pixels of each tile are added up under secret random signs. That is
linear, so the difference of two traces shows how strongly each tile and channel changed, down to one level in
one pixel. The signs and a mask come from the sentry's secret key, and no picture can be rebuilt from the
sums.
"""

import hashlib
import hmac
import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from torch import Tensor

from toposentry.arrays import Array, Floats
from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels

_SIDE = 8
TILES, SUMS_PER_TILE = _SIDE**2, 3


@dataclass(frozen=True)
class Trace:
    """A keyed summary of one image, for finding repeated queries. Only `code` and `sums` are remembered.

    Attributes:
        code: A keyed hash of 64 bits, in which near copies differ in few bits.
        sums: The (3, tiles) signed sums as int16, which wraps around. A colour image has one row per channel,
            under the same signs. A grey image has three rows under different signs.
        scale: The standard deviation of a sum under noise of one level.
        textures: Each tile's mean squared difference between neighbouring pixels.
        tint: How the sums of one channel would change if that channel were made brighter by some factor. It
            is None for a grey image.
        brightening: How the sums would change if every pixel were made one level brighter.
    """

    code: int
    sums: Array
    scale: float
    textures: Floats
    tint: Floats | None
    brightening: Floats


def trace_of(key: bytes, pixels: Tensor) -> Trace:
    """Return the trace of a (C, H, W) image. One whose three channels are equal counts as grey."""
    stored = to_levels(pixels).cpu().numpy()
    levels = (stored[:1] if (stored == stored[:1]).all() else stored).astype(np.float32)
    channels, height, width = levels.shape
    signs, mask, planes = _secrets(key, levels.shape)
    rows, columns = (np.arange(side) * _SIDE // side == np.arange(_SIDE)[:, None] for side in (height, width))

    def by_tile(values: Floats) -> Floats:
        sums: Floats = rows @ values @ columns.T
        return sums.reshape(*values.shape[:-2], TILES)

    grey, counts = levels.mean(axis=0), np.outer(rows.sum(axis=1), columns.sum(axis=1)).ravel().clip(min=1)
    steps = np.diff(grey, axis=0, prepend=grey[:1]) ** 2 + np.diff(grey, axis=1, prepend=grey[:, :1]) ** 2
    thumbnail = by_tile(grey) / counts
    code = int.from_bytes(np.packbits(planes @ (thumbnail - thumbnail.mean()) > 0).tobytes())
    sums, scale = by_tile(levels * signs), math.sqrt(height * width / TILES)
    tint = sums.mean(axis=0) if channels > 1 else None
    return Trace(
        code,
        sums.astype(np.int64).astype(np.int16) + mask,
        scale,
        by_tile(steps) / counts,
        tint,
        by_tile(signs),
    )


def sender_code(key: bytes, sender: str | int | None) -> int:
    """Return a keyed hash of 64 bits that stands for a `sender`, or 0 without one."""
    if sender is None:
        return 0
    if not isinstance(sender, str | int | np.integer):
        raise ToposentryError(
            f"the sender is a {type(sender).__name__}; give a text, such as an account's ID"
        )
    return int.from_bytes(hmac.digest(key, b"sender " + ascii(str(sender)).encode(), "sha256")[:8]) | 1


@lru_cache(maxsize=4)
def _secrets(key: bytes, shape: tuple[int, ...]) -> tuple[Floats, Array, Floats]:
    """Return the pixels' signs, the mask that is added to the sums, and the hash's (64, tiles) planes."""

    def drawn(purpose: bytes, size: int) -> bytes:
        return hashlib.shake_256(hmac.digest(key, b"trace " + purpose, "sha256")).digest(size)

    def signs(purpose: bytes, *sides: int) -> Floats:
        bits = np.frombuffer(drawn(purpose, math.prod(sides)), np.uint8).reshape(sides) & 1
        return bits.astype(np.float32) * 2 - 1

    mask = np.frombuffer(drawn(b"mask", 2 * SUMS_PER_TILE * TILES), "<i2").reshape(SUMS_PER_TILE, TILES)
    return signs(b"pixels", SUMS_PER_TILE // shape[0], *shape[1:]), mask, signs(b"planes", 64, TILES)
