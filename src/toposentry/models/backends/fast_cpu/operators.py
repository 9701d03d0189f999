"""Faster CPU operators, which replace PyTorch's while the network's own code runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, wrap_torch_function

from toposentry.compute.hardware import has_native_bfloat16
from toposentry.compute.private_torch import change_count, view_base
from toposentry.models.backends.fast_cpu import int8
from toposentry.models.backends.fast_cpu.elementwise import can_overwrite, softmax_
from toposentry.models.backends.fast_cpu.int8_convolution import Window
from toposentry.models.backends.fast_cpu.weights import (
    Arithmetic,
    CachedWeight,
    Int8Convolution,
    Linear,
    WeightCache,
)

_CPU = torch.device("cpu")
# With more tokens, the attention scores no longer fit the cache, and PyTorch's own attention is faster.
_MAX_TOKENS = 128
# A convolution with fewer input channels gains too little from int8, or reads the pixels themselves.
_MIN_INT8_CHANNELS = 32
# These are the `slope` and `curve` with which `int8.activate` approximates GELU.
GELU = 1.5957691, 0.0713548


@dataclass(frozen=True)
class Block:
    """The parts of a transformer block that normalises before its attention and before its MLP.

    Attributes:
        norms: The normalisations before the attention and before the MLP.
        layers: The weight and bias of four linear layers: the attention's input and output projections, and
            the MLP's first and second layers.
        heads: The number of attention heads.
        activation: The `slope` and `curve` with which `int8.activate` gives the MLP's activation function.
        gains: What the outputs of the attention and of the MLP are multiplied by (LayerScale), if anything.
    """

    norms: tuple[nn.LayerNorm, nn.LayerNorm]
    layers: tuple[tuple[Tensor, Tensor], ...]
    heads: int
    activation: tuple[float, float]
    gains: tuple[Tensor | None, Tensor | None] = (None, None)


@wrap_torch_function(lambda tokens, block: (tokens,))
def fused_block(tokens: Tensor, block: Block) -> Tensor | None:
    """Return the block's output if `FastOperators` is running in int8 without gradients, and None otherwise.

    This body is only the fallback. `FastOperators` intercepts the call, as it does PyTorch's own functions.
    """
    return None


class FastOperators(TorchFunctionMode):
    """A context manager in which linear layers, convolutions and attention run as faster versions.

    Each replacement returns None for a call that it cannot handle, and PyTorch's own function then runs.
    `weights` is a cache that the caller keeps between passes.
    """

    def __init__(self, weights: WeightCache, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._weights, self._arithmetic = weights, arithmetic
        self._dtype = torch.float32 if arithmetic == "float32" else torch.bfloat16
        self._replacements: dict[object, Callable[..., Tensor | None]] = {
            linear: self._linear,
            conv2d: self._convolution,
            scaled_dot_product_attention: self._attention,
            fused_block: self._block,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_replaced = not torch.compiler.is_compiling() and func in self._replacements
        result = self._replacements[func](*args, **kwargs) if is_replaced else None
        return func(*args, **kwargs) if result is None else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if (
            input.ndim < 2
            or weight.ndim != 2
            or not self._can_take(input)
            or not (cached := self._cached(weight, bias))
        ):
            return None
        if self._arithmetic == "int8" and input.shape[-1] % int8.HADAMARD_ORDER == 0:
            outputs: Tensor = Linear.apply(input, cached, bias, True)
            return outputs
        return self._product(input, cached, bias)

    def _convolution(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        is_plain = groups == 1 and input.ndim == 4 and padding != "same" and self._can_take(input)
        if not is_plain or not (cached := self._cached(weight, bias)):
            return None
        window: Window = _pair(stride), _pair(0 if padding == "valid" else padding), _pair(dilation)
        if self._arithmetic == "int8" and input.shape[1] >= _MIN_INT8_CHANNELS:
            # Only an image without negative values runs in int8. A NaN fails this comparison too.
            if not (is_possible := input.detach().amin(dim=(1, 2, 3), keepdim=True) >= 0).any():
                return None
            rounded: Tensor = Int8Convolution.apply(input, cached, bias, window)
            return (
                rounded
                if is_possible.all()
                else rounded.where(is_possible, conv2d(input, weight, bias, *window))
            )
        is_tiled = window == (weight.shape[2:], (0, 0), (1, 1))
        return self._patch_embedding(input, cached, bias) if is_tiled else None

    def _patch_embedding(self, images: Tensor, cached: CachedWeight, bias: Tensor | None) -> Tensor | None:
        """Run a convolution whose windows tile the image as a linear layer on the patches.

        This never uses int8, because quantising the pixels moves CLIP's embedding as far as the detector's
        own mild transformations do, and would hide their effect.
        """
        height, width = cached.values.shape[2:]
        if images.shape[2] % height or images.shape[3] % width:
            return None
        patches = images.to(self._dtype).unflatten(3, (-1, width)).unflatten(2, (-1, height))
        return self._product(patches.permute(0, 2, 4, 1, 3, 5).flatten(3), cached, bias).permute(0, 3, 1, 2)

    def _block(self, tokens: Tensor, block: Block) -> Tensor | None:
        """Run a whole block in int8, reading and writing each token only once between two products."""
        if self._arithmetic != "int8" or tokens.requires_grad:
            return None
        layers = (layer for layer in block.layers if layer[0].shape[1] % int8.HADAMARD_ORDER == 0)
        weights = [cached.quantised for layer in layers if (cached := self._cached(*layer))]
        if len(weights) < len(block.layers):
            return None

        def layer(number: int, inputs: int8.Int8Rows, gains: Tensor | None = None) -> int8.Product:
            return int8.multiply(inputs, weights[number], block.layers[number][1], gains)

        tokens = tokens.clone(memory_format=torch.contiguous_format)
        heads = int8.decode_heads(layer(0, int8.encode(tokens, block.norms[0])), len(tokens), block.heads)
        mixed = self._attention(*heads)
        assert mixed is not None
        int8.add_to(tokens, layer(1, int8.encode(mixed.transpose(1, 2).flatten(2)), block.gains[0]))
        hidden = int8.activate(layer(2, int8.encode(tokens, block.norms[1])), *block.activation)
        int8.add_to(tokens, layer(3, hidden, block.gains[1]))
        return tokens

    def _can_take(self, inputs: Tensor) -> bool:
        """Return whether a layer's `inputs` are usable. In int8, a module's own autocast rules them out."""
        is_float32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
        return inputs.numel() > 0 and (is_float32 or self._arithmetic != "int8")

    def _cached(self, weight: Tensor, bias: Tensor | None) -> CachedWeight | None:
        """Return the cached form of `weight`, which is rebuilt if the weight has changed.

        Return None if the weight or bias needs a gradient, or if the weight is not a float32 parameter. A
        pruned weight is not a parameter, because it is computed in each pass.
        """
        requires_grad = weight.requires_grad or (bias is not None and bias.requires_grad)
        is_trained = requires_grad and torch.is_grad_enabled()
        if not isinstance(view_base(weight), nn.Parameter) or is_trained or weight.dtype != torch.float32:
            return None
        if bias is not None and bias.shape != weight.shape[:1]:
            return None
        key = weight.data_ptr(), weight.shape, weight.stride()
        if (cached := self._weights.get(key)) is None or cached.version != change_count(weight):
            cached = self._weights[key] = CachedWeight(weight)
        return cached

    def _product(self, inputs: Tensor, weight: CachedWeight, bias: Tensor | None) -> Tensor:
        outputs: Tensor = Linear.apply(inputs.to(self._dtype), weight, bias, False)
        return outputs.float() if self._arithmetic == "int8" else outputs

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kw: Any) -> Tensor | None:
        """Compute attention in bfloat16, unless the pass is float32 or the call has a mask or dropout."""
        scale = kw.pop("scale", None)
        is_plain = not any(isinstance(option, Tensor) or option for option in (*args, *kw.values()))
        if not is_plain or self._dtype == torch.float32:
            return None
        dtype = self._dtype if has_native_bfloat16(_CPU) else torch.float32
        queries, keys, values = (
            part.to(dtype, memory_format=torch.contiguous_format) for part in (query, key, value)
        )
        with torch.autocast("cpu", enabled=False):
            if key.shape[-2] > _MAX_TOKENS:
                return scaled_dot_product_attention(queries, keys, values, scale=scale).to(query.dtype)
            scores, scale = queries @ keys.mT, scale or query.shape[-1] ** -0.5
            if can_overwrite(scores):
                mixed = softmax_(scores, scale) @ values
            else:
                mixed = scores.float().mul_(scale).softmax(dim=-1).to(dtype) @ values
        # The caller joins the heads next. In this memory layout, that needs no copy.
        return mixed.transpose(1, -2).to(query.dtype, memory_format=torch.contiguous_format).transpose(1, -2)


def _pair(option: Any) -> tuple[int, ...]:
    """Return a convolution's option with one number for each of the two axes."""
    return tuple(np.broadcast_to(option, 2).tolist())
