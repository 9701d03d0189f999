"""Linear layers in 8-bit integers, which a CPU multiplies about twice as fast as its fastest floats.

Each token and each row of weights has its own scale, so an image gets the same result in any batch. A few
channels of a transformer are far larger than the rest, and would use up the whole int8 range. Inputs and
weights are therefore first rotated by the same Hadamard matrix, which spreads out those channels and leaves
the product unchanged.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled
from toposentry.compute.private_torch import int8_linear, pack_int8_weight
from toposentry.models.backends.fast_cpu.elementwise import FAST_MATH, gated, largest_size, to_bfloat16

# This is the order of the Hadamard matrix. A vector's length must be a multiple of it.
HADAMARD_ORDER = 16
# A processor multiplies unsigned bytes by signed ones, so this code stands for zero in the inputs.
_ZERO = 128
_FLOAT, _INT = np.float32, np.int32


class Int8Rows(NamedTuple):
    """A quantised matrix. Its rotated row i is approximately `(codes[i] - 128) * scales[i]`."""

    codes: Integers
    scales: Floats

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> Int8Rows:
        """Return an uninitialised matrix of the given `shape`."""
        return cls(np.empty(shape, np.uint8), np.empty(shape[0], _FLOAT))


class Int8Weight(NamedTuple):
    """A linear layer's rotated and quantised weight, packed for oneDNN, with a scale for each output."""

    packed: Tensor
    scales: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> Int8Weight:
        """Quantise a `weight` of shape (outputs, inputs)."""
        rows = weight.detach().contiguous().numpy()
        codes, scales = torch.empty(rows.shape, dtype=torch.int8, device="cpu"), np.empty(len(rows), _FLOAT)
        _encode_weight(rows, codes.numpy(), scales)
        return cls(pack_int8_weight(codes), torch.from_numpy(scales / HADAMARD_ORDER))


class Product(NamedTuple):
    """A linear layer's output. Element (i, j) stands for `sums[i, j] * row_scales[i] + biases[j]`."""

    sums: Floats
    row_scales: Floats
    biases: Floats


def encode(values: Tensor, norm: nn.LayerNorm | None = None) -> Int8Rows:
    """Rotate and quantise each vector along the last axis, after applying `norm` if it is given.

    The vectors' length must be a multiple of `HADAMARD_ORDER`.
    """
    rows = values.detach().float().contiguous().flatten(0, -2).numpy()
    quantised = Int8Rows.empty(rows.shape)
    if norm is None:
        _encode(rows, quantised)
    else:
        _encode_normed(rows, norm.weight.detach().numpy(), norm.bias.detach().numpy(), norm.eps, quantised)
    return quantised


def multiply(
    inputs: Int8Rows, weight: Int8Weight, bias: Tensor | None, gains: Tensor | None = None
) -> Product:
    """Return `(inputs @ weight.T + bias) * gains`, with the rows' scales and the bias still to be applied."""
    scales, biases = weight.scales, torch.zeros_like(weight.scales) if bias is None else bias.detach()
    if gains is not None:
        scales, biases = scales * gains.detach(), biases * gains.detach()
    sums = int8_linear(torch.from_numpy(inputs.codes), _ZERO, weight.packed, scales)
    return Product(sums.numpy(), inputs.scales, biases.numpy())


def decode(product: Product) -> Tensor:
    """Return `product` as float32 of shape (rows, outputs). The result overwrites its sums."""
    _decode(product)
    return torch.from_numpy(product.sums)


def decode_heads(product: Product, images: int, heads: int) -> Tensor:
    """Return `product` as bfloat16 queries, keys and values, of shape (3, images, heads, tokens, size)."""
    rows, columns = product.sums.shape
    bits = np.empty((3, images, heads, rows // images, columns // (3 * heads)), np.int16)
    _decode_heads(product, bits)
    return torch.from_numpy(bits).view(torch.bfloat16)


def add_to(values: Tensor, product: Product) -> None:
    """Add `product` in place to `values`, which must be contiguous float32."""
    _add(values.view(product.sums.shape).numpy(), product)


def activate(product: Product, slope: float, curve: float) -> Int8Rows:
    """Apply `x * sigmoid(slope * x + curve * x**3)` to `product`, and quantise the result.

    That formula approximates GELU. It is applied row by row, so the whole float32 matrix is never written to
    memory.
    """
    quantised = Int8Rows.empty(product.sums.shape)
    _activate(product, _FLOAT(slope), _FLOAT(curve), quantised)
    return quantised


@compiled(inline="always")
def _hadamard4(source: Floats, target: Floats) -> None:
    """Apply a Hadamard matrix of order four to the four quarters of `source`, and write to `target`."""
    size = len(source) // 4
    a, b, c, d = source[:size], source[size:], source[2 * size :], source[3 * size :]
    e, f, g, h = target[:size], target[size:], target[2 * size :], target[3 * size :]
    for index in range(size):
        plus, minus = (a[index] + b[index], c[index] + d[index]), (a[index] - b[index], c[index] - d[index])
        e[index], f[index] = plus[0] + plus[1], minus[0] + minus[1]
        g[index], h[index] = plus[0] - plus[1], minus[0] - minus[1]


@compiled(inline="always")
def _rotate(values: Floats, scratch: Floats) -> Floats:
    """Return the rotated row. `scratch` has two rows of working memory, and `values` may be the second."""
    rotated: Floats = scratch[1]
    width, half_rotated = len(values), scratch[0]
    _hadamard4(values, half_rotated)
    for start in range(0, width, width // 4):
        _hadamard4(half_rotated[start : start + width // 4], rotated[start:])
    return rotated


@compiled(error_model="numpy")
def _encode_row(values: Floats, scratch: Floats, codes: Integers) -> np.float32:
    """Rotate and quantise one row into `codes`, and return its scale."""
    rotated = _rotate(values, scratch)
    gain = _FLOAT(127) / largest_size(rotated)
    for index in range(len(rotated)):
        codes[index] = _INT(np.rint(rotated[index] * gain)) + _ZERO
    return _FLOAT(1) / gain


@compiled(error_model="numpy")
def _encode_weight(rows: Floats, codes: Integers, scales: Floats) -> None:
    """Rotate and quantise each row, so that no two neighbouring codes add up to more than 128.

    AVX2 adds each two neighbouring products in 16 bits, and this keeps that sum from overflowing.
    """
    scratch, pairs = np.empty((2, rows.shape[1]), _FLOAT), np.empty(rows.shape[1] // 2, _FLOAT)
    for row in range(len(rows)):
        rotated, own_codes = _rotate(rows[row], scratch), codes[row]
        for index in range(len(pairs)):
            pairs[index] = rotated[2 * index] + rotated[2 * index + 1]
        gain = _FLOAT(127) / max(largest_size(rotated), largest_size(pairs))
        for index in range(len(rotated)):
            own_codes[index] = _INT(np.rint(rotated[index] * gain))
        scales[row] = _FLOAT(1) / gain


@compiled()
def _encode(rows: Floats, quantised: Int8Rows) -> None:
    scratch = np.empty((2, rows.shape[1]), _FLOAT)
    for row in range(len(rows)):
        quantised.scales[row] = _encode_row(rows[row], scratch, quantised.codes[row])


@compiled(fastmath=FAST_MATH, error_model="numpy")
def _encode_normed(rows: Floats, weights: Floats, biases: Floats, eps: float, quantised: Int8Rows) -> None:
    """Apply layer normalisation to each row, and then rotate and quantise it."""
    width, scratch = rows.shape[1], np.empty((2, rows.shape[1]), _FLOAT)
    for row in range(len(rows)):
        values, normed, mean, squares = rows[row], scratch[1], _FLOAT(0), _FLOAT(0)
        for index in range(width):
            mean += values[index]
        mean /= _FLOAT(width)
        for index in range(width):
            squares += (values[index] - mean) * (values[index] - mean)
        gain = _FLOAT(1 / np.sqrt(squares / width + eps))
        for index in range(width):
            normed[index] = (values[index] - mean) * gain * weights[index] + biases[index]
        quantised.scales[row] = _encode_row(normed, scratch, quantised.codes[row])


@compiled(inline="always")
def _output(product: Product, row: int, column: int) -> np.float32:
    """Return one element of `product` as a float32."""
    return _FLOAT(product.sums[row, column] * product.row_scales[row] + product.biases[column])


@compiled()
def _decode(product: Product) -> None:
    for row in range(len(product.sums)):
        for column in range(len(product.biases)):
            product.sums[row, column] = _output(product, row, column)


@compiled()
def _decode_heads(product: Product, bits: Integers) -> None:
    _, _, heads, tokens, size = bits.shape
    line = np.empty(len(product.biases), np.int16)
    for row in range(len(product.sums)):
        for column in range(len(line)):
            line[column] = to_bfloat16(_output(product, row, column))
        for part in range(3 * heads):
            source = line[part * size :]
            target = bits[part // heads, row // tokens, part % heads, row % tokens]
            for index in range(size):
                target[index] = source[index]


@compiled()
def _add(rows: Floats, product: Product) -> None:
    for row in range(len(rows)):
        for column in range(len(product.biases)):
            rows[row, column] += _output(product, row, column)


@compiled(fastmath=FAST_MATH, error_model="numpy")
def _activate(product: Product, slope: np.float32, curve: np.float32, quantised: Int8Rows) -> None:
    scratch = np.empty((2, len(product.biases)), _FLOAT)
    for row in range(len(product.sums)):
        activated = scratch[1]
        for column in range(len(activated)):
            activated[column] = gated(_output(product, row, column), slope, curve)
        quantised.scales[row] = _encode_row(activated, scratch, quantised.codes[row])
