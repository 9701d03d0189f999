"""In-place softmax and QuickGELU for bfloat16. Each makes one pass over memory, where PyTorch makes several.

NumPy has no bfloat16, so the compiled loops handle each value as the int16 with the same bits.
"""

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled

_FLOAT, _INT = np.float32, np.int32
_VECTOR_WIDTH = 64
# These flags let Numba reorder sums. They leave out `nnan`, so that a NaN in the input stays a NaN.
FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}


def can_overwrite(values: Tensor) -> bool:
    """Return whether `softmax_` and `gate_` may work in place on `values`."""
    is_cpu_bfloat16 = values.is_cpu and values.dtype == torch.bfloat16
    return is_cpu_bfloat16 and values.is_contiguous() and not values.requires_grad


def softmax_(scores: Tensor, scale: float) -> Tensor:
    """Replace `scores` with the softmax of `scale * scores` along the last axis, and return them."""
    _softmax(scores.view(torch.int16).flatten(0, -3).numpy(), _FLOAT(scale))
    return scores


def gate_(values: Tensor, slope: float) -> Tensor:
    """Replace each value x with `x * sigmoid(slope * x)`, and return `values`."""
    _gate(values.view(torch.int16).view(-1).numpy(), _FLOAT(slope))
    return values


@compiled(inline="always")
def exp(value: np.float32) -> np.float32:
    """Return the exponential to within 0.02%. NumPy's own would keep the calling loop from vectorising."""
    power = min(max(value * _FLOAT(1.442695), _FLOAT(-100)), _FLOAT(100))
    exponent = np.floor(power)
    rest = power - exponent
    fraction = _FLOAT(1) + rest * (_FLOAT(0.695976) + rest * (_FLOAT(0.22494) + rest * _FLOAT(0.079084)))
    return _FLOAT(fraction * _INT((_INT(exponent) + 127) << 23).view(_FLOAT))


@compiled(inline="always")
def gated(value: np.float32, slope: np.float32, curve: np.float32) -> np.float32:
    """Return `x * sigmoid(slope * x + curve * x**3)` for x = `value`."""
    return _FLOAT(value / (_FLOAT(1) + exp(-value * (slope + curve * value * value))))


@compiled(inline="always")
def largest_size(values: Floats) -> np.float32:
    """Return the largest absolute value, or a tiny one if all are zero, so that it can be divided by."""
    # Absolute values are compared by their bits as integers, which vectorises and keeps a NaN.
    largest = _INT(1 << 27)
    for index in range(len(values)):
        largest = max(largest, _INT(_FLOAT(values[index]).view(_INT) & 0x7FFFFFFF))
    return _FLOAT(_INT(largest).view(_FLOAT))


@compiled(inline="always")
def _from_bfloat16(bits: np.int16) -> np.float32:
    """Return the float32 value of the bfloat16 with these `bits`."""
    return _FLOAT(_INT(_INT(bits) << 16).view(_FLOAT))


@compiled(inline="always")
def to_bfloat16(value: np.float32) -> np.int16:
    """Return the bits of the bfloat16 that is nearest to `value`."""
    bits = _FLOAT(value).view(_INT)
    return np.int16(_INT(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@compiled(fastmath=FAST_MATH, error_model="numpy")
def _gate(bits: Integers, slope: np.float32) -> None:
    for index in range(len(bits)):
        bits[index] = to_bfloat16(gated(_from_bfloat16(bits[index]), slope, _FLOAT(0)))


@compiled(fastmath=FAST_MATH, error_model="numpy")
def _softmax(matrices: Integers, scale: np.float32) -> None:
    """Apply softmax to each row of each matrix, in place.

    Rows are too short to vectorise well. Only their maxima and sums are computed row by row, and the other
    steps run over the whole matrix.
    """
    _, rows, width = matrices.shape
    values, broadcast = np.empty(rows * width, _FLOAT), np.empty(rows * width + _VECTOR_WIDTH, _FLOAT)
    for number in range(len(matrices)):
        bits = matrices[number].reshape(-1)
        for row in range(rows):
            # If a negative float's other bits are flipped, floats compare as their int16 bits do.
            line, top = bits[row * width :], np.int16(-0x8000)
            for index in range(width):
                top = max(top, np.int16(line[index] ^ (line[index] >> 15 & 0x7FFF)))
            _fill(broadcast[row * width :], _from_bfloat16(np.int16(top ^ (top >> 15 & 0x7FFF))), width)
        for index in range(len(bits)):
            shifted = (_from_bfloat16(bits[index]) - broadcast[index]) * scale
            # `exp` clamps its argument, so adding zero times that argument is what keeps a NaN.
            values[index] = exp(shifted) + _FLOAT(0) * shifted
        for row in range(rows):
            weights, total = values[row * width :], _FLOAT(0)
            for index in range(width):
                total += weights[index]
            _fill(broadcast[row * width :], _FLOAT(1) / total, width)
        for index in range(len(bits)):
            bits[index] = to_bfloat16(values[index] * broadcast[index])


@compiled(inline="always")
def _fill(target: Floats, value: np.float32, count: int) -> None:
    """Set the first `count` elements to `value`, rounding `count` up to whole vectors.

    The caller fills rows in order, so the next row overwrites the excess.
    """
    for index in range((count + _VECTOR_WIDTH - 1) // _VECTOR_WIDTH * _VECTOR_WIDTH):
        target[index] = value
