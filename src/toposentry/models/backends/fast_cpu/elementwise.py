"""Softmax and GELU on bfloat16 in one sweep each, in place, where torch takes three or four."""

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled

_FLOAT, _WHOLE = np.float32, np.int32
_VECTOR = 64
# Sums may be reordered, but a NaN must come out as one.
MATH = {"reassoc", "contract", "arcp", "nsz"}


def can_overwrite(values: Tensor) -> bool:
    return (
        values.is_cpu
        and values.dtype == torch.bfloat16
        and values.is_contiguous()
        and not values.requires_grad
    )


def softmax_(scores: Tensor, scale: float) -> Tensor:
    """Of `scale` times the scores, along the last axis."""
    _softmax(scores.view(torch.int16).flatten(0, -3).numpy(), _FLOAT(scale))
    return scores


def gate_(values: Tensor, slope: float) -> Tensor:
    """x * sigmoid(slope x)."""
    _gate(values.view(torch.int16).view(-1).numpy(), _FLOAT(slope))
    return values


@compiled(inline="always")
def exp(value: np.float32) -> np.float32:
    """Within 0.02%. The library's own would keep the loop from vectorising."""
    power = min(max(value * _FLOAT(1.442695), _FLOAT(-100)), _FLOAT(100))
    whole = np.floor(power)
    rest = power - whole
    fraction = _FLOAT(1) + rest * (_FLOAT(0.695976) + rest * (_FLOAT(0.22494) + rest * _FLOAT(0.079084)))
    return _FLOAT(fraction * _WHOLE((_WHOLE(whole) + 127) << 23).view(_FLOAT))


@compiled(inline="always")
def gated(value: np.float32, slope: np.float32, curve: np.float32) -> np.float32:
    return _FLOAT(value / (_FLOAT(1) + exp(-value * (slope + curve * value * value))))


@compiled(inline="always")
def _widen(bits: np.int16) -> np.float32:
    return _FLOAT(_WHOLE(_WHOLE(bits) << 16).view(_FLOAT))


@compiled(inline="always")
def narrow(value: np.float32) -> np.int16:
    """The bits of the nearest bfloat16."""
    bits = _FLOAT(value).view(_WHOLE)
    return np.int16(_WHOLE(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


@compiled(fastmath=MATH, error_model="numpy")
def _gate(bits: Integers, slope: np.float32) -> None:
    for place in range(len(bits)):
        bits[place] = narrow(gated(_widen(bits[place]), slope, _FLOAT(0)))


@compiled(fastmath=MATH, error_model="numpy")
def _softmax(matrices: Integers, scale: np.float32) -> None:
    """Rows are too short to vectorise well, so only their maxima and sums are taken one by one."""
    _, rows, width = matrices.shape
    values, spread = np.empty(rows * width, _FLOAT), np.empty(rows * width + _VECTOR, _FLOAT)
    for number in range(len(matrices)):
        bits = matrices[number].reshape(-1)
        for row in range(rows):
            # Flipping a negative float's other bits orders it as an integer.
            line, top = bits[row * width :], np.int16(-0x8000)
            for place in range(width):
                top = max(top, np.int16(line[place] ^ (line[place] >> 15 & 0x7FFF)))
            _fill(spread[row * width :], _widen(np.int16(top ^ (top >> 15 & 0x7FFF))), width)
        for place in range(len(bits)):
            gap = (_widen(bits[place]) - spread[place]) * scale
            values[place] = exp(gap) + _FLOAT(0) * gap
        for row in range(rows):
            weights, total = values[row * width :], _FLOAT(0)
            for place in range(width):
                total += weights[place]
            _fill(spread[row * width :], _FLOAT(1) / total, width)
        for place in range(len(bits)):
            bits[place] = narrow(values[place] * spread[place])


@compiled(inline="always")
def _fill(target: Floats, value: np.float32, count: int) -> None:
    """At least `count` places, in whole vectors. The next row overwrites the excess."""
    for place in range((count + _VECTOR - 1) // _VECTOR * _VECTOR):
        target[place] = value
