"""Convolutions in 8-bit integers, for inputs that are not negative, such as those after a ReLU.

Each image and each output channel has its own scale, so an image gets the same result in any batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled
from toposentry.compute.private_torch import int8_conv2d, pack_int8_kernel
from toposentry.models.backends.fast_cpu.elementwise import largest_size

# A window is a convolution's stride, padding and dilation, each for the two axes.
Window = tuple[Sequence[int], Sequence[int], Sequence[int]]
# AVX2 adds each two neighbouring products in 16 bits. With codes up to this one, that cannot overflow.
_MAX_CODE = 127
_FLOAT, _INT = np.float32, np.int32


class Int8Kernel(NamedTuple):
    """A convolution's quantised weight, packed for oneDNN, with a scale for each output channel."""

    packed: Tensor
    scales: Tensor
    window: Window

    @classmethod
    def of(cls, weight: Tensor, window: Window) -> Int8Kernel:
        """Quantise a `weight` of shape (outputs, inputs, height, width)."""
        scales = weight.abs().amax(dim=(1, 2, 3)).clamp(min=1e-30) / _MAX_CODE
        codes = _balanced_rounding(weight / scales.view(-1, 1, 1, 1)).clamp(-_MAX_CODE, _MAX_CODE)
        return cls(pack_int8_kernel(codes.to(torch.int8), scales, window), scales, window)


def _balanced_rounding(weight: Tensor) -> Tensor:
    """Round so that each kernel keeps its sum, or each output channel does if the kernels are 1 x 1.

    Neighbouring inputs are alike and none is negative, so rounding errors would otherwise add up (Guo et al.,
    2022, SQuant).
    """
    groups = weight.flatten(2 if weight.shape[2:] != (1, 1) else 1)
    remainders = groups - groups.floor()
    ranks = remainders.argsort(dim=-1, descending=True, stable=True).argsort(dim=-1)
    return (
        (groups.floor() + (ranks < remainders.sum(dim=-1, keepdim=True).round()))
        .reshape(weight.shape)
        .contiguous()
    )


def convolve(maps: Tensor, kernel: Int8Kernel, bias: Tensor | None) -> Tensor:
    """Convolve float32 (N, C, H, W) `maps` that are not negative. The result has their memory format."""
    values = maps.detach().permute(0, 2, 3, 1).contiguous()
    codes, scales = torch.empty_like(values, dtype=torch.uint8), maps.new_empty(len(maps), 1, 1, 1)
    _encode(values.flatten(1).numpy(), codes.flatten(1).numpy(), scales.flatten().numpy())
    sums = int8_conv2d(codes.permute(0, 3, 1, 2), *kernel)
    outputs = torch.mul(sums, scales, out=sums.new_empty(sums.shape) if maps.is_contiguous() else sums)
    return outputs if bias is None else outputs.add_(bias.detach().view(-1, 1, 1))


@compiled(error_model="numpy")
def _encode(images: Floats, codes: Integers, scales: Floats) -> None:
    for number in range(len(images)):
        values, own_codes = images[number], codes[number]
        gain = _FLOAT(_MAX_CODE) / largest_size(values)
        for index in range(len(values)):
            own_codes[index] = _INT(np.rint(values[index] * gain))
        scales[number] = _FLOAT(1) / gain
