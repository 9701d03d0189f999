"""A layer's weight in the forms that a CPU multiplies fastest, and differentiable products with it."""

from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.grad import conv2d_input

from toposentry.compute.hardware import Precision, has_native_bfloat16
from toposentry.compute.private_torch import change_count, pack_weight
from toposentry.compute.products import inner_products
from toposentry.models.backends.fast_cpu import int8
from toposentry.models.backends.fast_cpu.int8_convolution import Int8Kernel, Window, convolve

Arithmetic = Precision | Literal["int8"]
_TYPICAL_INPUT_ROWS = 800


class CachedWeight:
    """A weight with cached bfloat16 and int8 copies. Autocast would convert it again in every pass."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.version = values.detach(), change_count(values)
        self._kernels: dict[Window, Int8Kernel] = {}

    @cached_property
    def quantised(self) -> int8.Int8Weight:
        """A linear layer's weight in int8."""
        return int8.Int8Weight.of(self.values)

    @cached_property
    def transposed(self) -> CachedWeight:
        """The weight by which a linear layer's backward pass multiplies."""
        return CachedWeight(self.values.flatten(1).T)

    @cached_property
    def _matrix(self) -> Tensor:
        return self.values.flatten(1).contiguous()

    @cached_property
    def _rounded(self) -> Tensor:
        """The weight in bfloat16, in the layout that oneDNN multiplies fastest."""
        rounded = self.values.flatten(1).to(torch.bfloat16, memory_format=torch.contiguous_format)
        # Products are summed in float32 either way. So without native bfloat16, rounded values that are
        # stored as float32 give the same result as emulation, and faster.
        is_native = has_native_bfloat16(rounded.device)
        return pack_weight(rounded if is_native else rounded.float(), _TYPICAL_INPUT_ROWS)

    def kernel(self, window: Window) -> Int8Kernel:
        """Return a convolution's weight in int8."""
        if window not in self._kernels:
            self._kernels[window] = Int8Kernel.of(self.values, window)
        return self._kernels[window]

    def times(self, inputs: Tensor, bias: Tensor | None, in_int8: bool) -> Tensor:
        """Return `inputs @ weight.T + bias`, in int8 if wanted and possible, or else in the inputs' dtype."""
        if in_int8 and inputs.shape[-1] % int8.HADAMARD_ORDER == 0:
            product = int8.multiply(int8.encode(inputs), self.quantised, bias)
            return int8.decode(product).view(*inputs.shape[:-1], -1).detach()
        weight = self._matrix if inputs.dtype == torch.float32 else self._rounded
        bias = None if bias is None else bias.to(inputs.dtype).to(weight.dtype)
        return inner_products(inputs.to(weight.dtype), weight, bias).to(inputs.dtype)


WeightCache = dict[tuple[object, ...], CachedWeight]


class Linear(torch.autograd.Function):
    """A linear layer that uses a cached weight, and passes a gradient to its input only.

    In int8 the gradient ignores the rounding (a straight-through estimator), and is computed in int8 too.
    """

    @staticmethod
    def forward(
        context: Any, inputs: Tensor, weight: CachedWeight, bias: Tensor | None, in_int8: bool
    ) -> Tensor:
        context.weight, context.in_int8 = weight, in_int8
        return weight.times(inputs, bias, in_int8)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        return context.weight.transposed.times(upstream, None, context.in_int8), None, None, None


class Int8Convolution(torch.autograd.Function):
    """A convolution in int8, whose gradient is that of the float32 convolution."""

    @staticmethod
    def forward(
        context: Any, maps: Tensor, weight: CachedWeight, bias: Tensor | None, window: Window
    ) -> Tensor:
        context.saved = maps.shape, weight.values, window
        return convolve(maps, weight.kernel(window), bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None, None]:
        shape, weight, window = context.saved
        return conv2d_input(shape, weight, upstream, *window), None, None, None
