"""A linear layer in 8-bit integers, which a processor multiplies twice as fast as bfloat16.

Each token and each row of weights has its own scale, so an image gets the same result in any batch. A few
channels of a transformer are far larger than the rest, and would take all the levels. Both sides are
therefore first turned by one Hadamard matrix, which spreads those channels and leaves the product as it is.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled
from toposentry.compute.hardware import has_native_bfloat16
from toposentry.compute.private_torch import int8_matmul
from toposentry.models.backends.fast_cpu.elementwise import MATH, gated, narrow

SLICES = 16
_FLOAT, _WHOLE = np.float32, np.int32


class Int8Rows(NamedTuple):
    """Rows of int8 `codes`, each times its entry in `scales`."""

    codes: Integers
    scales: Floats

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Int8Rows:
        return cls(np.empty(shape, np.int8), np.empty(shape[0], _FLOAT))


class Int32Product(NamedTuple):
    """A layer's outputs as the int32 product left them: `whole` times both scales, plus `shifts`."""

    whole: Integers
    row_scales: Floats
    column_scales: Floats
    shifts: Floats


def encode(values: Tensor, norm: nn.LayerNorm | None = None) -> Int8Rows:
    """Each vector along the last axis, whose length is a multiple of `SLICES`, after the `norm`."""
    rows = values.detach().float().contiguous().flatten(0, -2).numpy()
    coded = Int8Rows.empty(rows.shape)
    if norm is None:
        _encode(rows, coded)
    else:
        _encode_normed(rows, norm.weight.detach().numpy(), norm.bias.detach().numpy(), norm.eps, coded)
    return coded


def multiply(inputs: Int8Rows, weight: Int8Rows, bias: Tensor | None) -> Int32Product:
    left, right = torch.from_numpy(inputs.codes), torch.from_numpy(weight.codes).T
    # Without the instructions torch takes a plain loop. Floats give the same sums far sooner.
    is_native = has_native_bfloat16(left.device)
    whole = int8_matmul(left, right) if is_native else (left.float() @ right.float()).int()
    shifts = np.zeros_like(weight.scales) if bias is None else bias.detach().numpy()
    return Int32Product(whole.numpy(), inputs.scales / SLICES, weight.scales, shifts)


def decode(sums: Int32Product) -> Tensor:
    """float32 (rows, outputs), in the memory of `sums`."""
    _decode(sums)
    return torch.from_numpy(sums.whole).view(torch.float32)


def decode_heads(sums: Int32Product, images: int, heads: int) -> Tensor:
    """Queries, keys and values, as bfloat16 (3, images, heads, tokens, values)."""
    rows, columns = sums.whole.shape
    bits = np.empty((3, images, heads, rows // images, columns // (3 * heads)), np.int16)
    _decode_heads(sums, bits)
    return torch.from_numpy(bits).view(torch.bfloat16)


def add_to(values: Tensor, sums: Int32Product) -> None:
    """In place, to contiguous float32 `values`."""
    _add(values.view(sums.whole.shape).numpy(), sums)


def activate(sums: Int32Product, slope: float, curve: float) -> Int8Rows:
    """x * sigmoid(slope x + curve x^3), which GELU is close to, without writing the wide floats out."""
    coded = Int8Rows.empty(sums.whole.shape)
    _activate(sums, _FLOAT(slope), _FLOAT(curve), coded)
    return coded


@compiled(inline="always")
def _mix(source: Floats, target: Floats) -> None:
    """A Hadamard matrix of order four, applied to the quarters of `source`."""
    size = len(source) // 4
    a, b, c, d = source[:size], source[size:], source[2 * size :], source[3 * size :]
    e, f, g, h = target[:size], target[size:], target[2 * size :], target[3 * size :]
    for place in range(size):
        sums, gaps = (a[place] + b[place], c[place] + d[place]), (a[place] - b[place], c[place] - d[place])
        e[place], f[place] = sums[0] + sums[1], gaps[0] + gaps[1]
        g[place], h[place] = sums[0] - sums[1], gaps[0] - gaps[1]


@compiled(error_model="numpy")
def _encode_row(values: Floats, scratch: Floats, codes: Integers) -> np.float32:
    """Gives the scale. `values` may be the second of the two rows of `scratch`."""
    width, half_turned, turned = len(values), scratch[0], scratch[1]
    _mix(values, half_turned)
    for start in range(0, width, width // 4):
        _mix(half_turned[start : start + width // 4], turned[start:])
    # Floats without their sign are ordered as their bits are, which vectorises and keeps a NaN.
    largest = _WHOLE(1 << 27)
    for place in range(width):
        largest = max(largest, _WHOLE(_FLOAT(turned[place]).view(_WHOLE) & 0x7FFFFFFF))
    gain = _FLOAT(127) / _WHOLE(largest).view(_FLOAT)
    for place in range(width):
        codes[place] = _WHOLE(np.rint(turned[place] * gain))
    return _FLOAT(1) / gain


@compiled()
def _encode(rows: Floats, coded: Int8Rows) -> None:
    scratch = np.empty((2, rows.shape[1]), _FLOAT)
    for row in range(len(rows)):
        coded.scales[row] = _encode_row(rows[row], scratch, coded.codes[row])


@compiled(fastmath=MATH, error_model="numpy")
def _encode_normed(rows: Floats, gains: Floats, shifts: Floats, floor: float, coded: Int8Rows) -> None:
    width, scratch = rows.shape[1], np.empty((2, rows.shape[1]), _FLOAT)
    for row in range(len(rows)):
        values, normed, mean, squares = rows[row], scratch[1], _FLOAT(0), _FLOAT(0)
        for place in range(width):
            mean += values[place]
        mean /= _FLOAT(width)
        for place in range(width):
            squares += (values[place] - mean) * (values[place] - mean)
        gain = _FLOAT(1 / np.sqrt(squares / width + floor))
        for place in range(width):
            normed[place] = (values[place] - mean) * gain * gains[place] + shifts[place]
        coded.scales[row] = _encode_row(normed, scratch, coded.codes[row])


@compiled(inline="always")
def _output(sums: Int32Product, row: int, column: int) -> np.float32:
    return _FLOAT(
        _FLOAT(sums.whole[row, column]) * sums.row_scales[row] * sums.column_scales[column]
        + sums.shifts[column]
    )


@compiled()
def _decode(sums: Int32Product) -> None:
    for row in range(len(sums.whole)):
        for column in range(len(sums.shifts)):
            sums.whole[row, column] = _output(sums, row, column).view(_WHOLE)


@compiled()
def _decode_heads(sums: Int32Product, bits: Integers) -> None:
    _, _, heads, tokens, size = bits.shape
    line = np.empty(len(sums.shifts), np.int16)
    for row in range(len(sums.whole)):
        for column in range(len(line)):
            line[column] = narrow(_output(sums, row, column))
        for part in range(3 * heads):
            source, target = (
                line[part * size :],
                bits[part // heads, row // tokens, part % heads, row % tokens],
            )
            for place in range(size):
                target[place] = source[place]


@compiled()
def _add(rows: Floats, sums: Int32Product) -> None:
    for row in range(len(rows)):
        for column in range(len(sums.shifts)):
            rows[row, column] += _output(sums, row, column)


@compiled(fastmath=MATH, error_model="numpy")
def _activate(sums: Int32Product, slope: np.float32, curve: np.float32, coded: Int8Rows) -> None:
    scratch = np.empty((2, len(sums.shifts)), _FLOAT)
    for row in range(len(sums.whole)):
        active = scratch[1]
        for column in range(len(active)):
            active[column] = gated(_output(sums, row, column), slope, curve)
        coded.scales[row] = _encode_row(active, scratch, coded.codes[row])
