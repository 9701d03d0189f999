"""Faster CPU operators for a transformer, which replace PyTorch's while the network's own code runs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d, linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode, wrap_torch_function

from toposentry.compute.hardware import Precision, has_native_bfloat16
from toposentry.compute.private_torch import change_count, pack_weight, view_base
from toposentry.compute.products import inner_products
from toposentry.models.backends.fast_cpu import int8
from toposentry.models.backends.fast_cpu.elementwise import can_overwrite, softmax_

Arithmetic = Precision | Literal["int8"]
_CPU = torch.device("cpu")
# With more tokens, the attention scores no longer fit the cache, and PyTorch's own attention is faster.
_MAX_TOKENS = 128
_TYPICAL_INPUT_ROWS = 800


class CachedWeight:
    """A weight with cached bfloat16 and int8 copies. Autocast would convert it again in every pass."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.version = values.detach(), change_count(values)

    @cached_property
    def quantised(self) -> int8.Int8Rows:
        """The weight in int8."""
        return int8.encode(self.values)

    @cached_property
    def _packed_forward(self) -> Tensor:
        return _packed(self.values.flatten(1))

    @cached_property
    def _packed_backward(self) -> Tensor:
        return _packed(self.values.flatten(1).T)

    def times(self, inputs: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Tensor:
        """Return `inputs @ weight.T + bias` in the dtype of `inputs`. `transposed` uses `inputs @ weight`."""
        if inputs.dtype == torch.float32:
            weight = self.values.flatten(1).T if transposed else self.values.flatten(1)
        else:
            weight = self._packed_backward if transposed else self._packed_forward
        bias = None if bias is None else bias.to(inputs.dtype).to(weight.dtype)
        return inner_products(inputs.to(weight.dtype), weight, bias).to(inputs.dtype)


WeightCache = dict[tuple[object, ...], CachedWeight]


def _packed(weight: Tensor) -> Tensor:
    """Round `weight` to bfloat16, and return it in the layout that oneDNN multiplies fastest."""
    rounded = weight.to(torch.bfloat16, memory_format=torch.contiguous_format)
    # Products are summed in float32 either way. So without native bfloat16, rounded values that are stored as
    # float32 give the same result as emulation, and faster.
    return pack_weight(rounded if has_native_bfloat16(_CPU) else rounded.float(), _TYPICAL_INPUT_ROWS)


class _Product(torch.autograd.Function):
    """A linear layer that uses a cached weight, and passes a gradient to its input only."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: CachedWeight, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return weight.times(inputs, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.weight.times(upstream, None, transposed=True), None, None


@dataclass(frozen=True)
class Block:
    """The parts of a transformer block that normalises before its attention and before its MLP.

    Attributes:
        norms: The normalisations before the attention and before the MLP.
        layers: The weight and bias of four linear layers: the attention's input and output projections, and
            the MLP's first and second layers.
        heads: The number of attention heads.
        activation: The `slope` and `curve` with which `int8.activate` gives the MLP's activation function.
    """

    norms: tuple[nn.LayerNorm, nn.LayerNorm]
    layers: tuple[tuple[Tensor, Tensor], ...]
    heads: int
    activation: tuple[float, float]


@wrap_torch_function(lambda tokens, block: (tokens,))
def fused_block(tokens: Tensor, block: Block) -> Tensor | None:
    """Return the block's output if `FastOperators` is running in int8, and None otherwise.

    This body is only the fallback. `FastOperators` intercepts the call, as it does PyTorch's own functions.
    """
    return None


class FastOperators(TorchFunctionMode):
    """A context manager in which linear layers, patch embeddings and attention run as faster versions.

    Each replacement returns None for a call that it cannot handle, and PyTorch's own function then runs.
    `weights` is a cache that the caller keeps between passes.
    """

    def __init__(self, weights: WeightCache, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._weights, self._arithmetic = weights, arithmetic
        self._dtype = torch.float32 if arithmetic == "float32" else torch.bfloat16
        self._replacements: dict[object, Callable[..., Tensor | None]] = {
            linear: self._linear,
            conv2d: self._patch_embedding,
            scaled_dot_product_attention: self._attention,
            fused_block: self._block,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self._replacements[func](*args, **kwargs) if func in self._replacements else None
        return func(*args, **kwargs) if result is None else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if (cached := self._cached(weight, bias)) is None:
            return None
        if self._arithmetic == "int8" and input.shape[-1] % int8.HADAMARD_ORDER == 0:
            product = int8.multiply(int8.encode(input), cached.quantised, bias)
            return int8.decode(product).view(*input.shape[:-1], -1)
        return self._product(input, cached, bias)

    def _patch_embedding(
        self, images: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any, **named: Any
    ) -> Tensor | None:
        """Run a convolution whose windows tile the image as a linear layer on the patches.

        This never uses int8, because quantising the pixels moves CLIP's embedding as far as the detector's
        own mild transformations do, and would hide their effect.
        """
        height, width = weight.shape[2:]
        tilings = [((height, width), padding, (1, 1), 1) for padding in ((0, 0), "valid")]
        is_tiled = options in tilings and not (named or images.shape[2] % height or images.shape[3] % width)
        if not is_tiled or (cached := self._cached(weight, bias)) is None:
            return None
        patches = images.to(self._dtype).unflatten(3, (-1, width)).unflatten(2, (-1, height))
        return self._product(patches.permute(0, 2, 4, 1, 3, 5).flatten(3), cached, bias).permute(0, 3, 1, 2)

    def _block(self, tokens: Tensor, block: Block) -> Tensor | None:
        """Run a whole block in int8, reading and writing each token only once between two products."""
        if self._arithmetic != "int8":
            return None
        layers = (layer for layer in block.layers if layer[0].shape[1] % int8.HADAMARD_ORDER == 0)
        weights = [cached.quantised for layer in layers if (cached := self._cached(*layer))]
        if len(weights) < len(block.layers):
            return None

        def layer(number: int, inputs: int8.Int8Rows) -> int8.Int32Product:
            return int8.multiply(inputs, weights[number], block.layers[number][1])

        tokens = tokens.clone(memory_format=torch.contiguous_format)
        heads = int8.decode_heads(layer(0, int8.encode(tokens, block.norms[0])), len(tokens), block.heads)
        mixed = self._attention(*heads)
        assert mixed is not None
        int8.add_to(tokens, layer(1, int8.encode(mixed.transpose(1, 2).flatten(2))))
        hidden = int8.activate(layer(2, int8.encode(tokens, block.norms[1])), *block.activation)
        int8.add_to(tokens, layer(3, hidden))
        return tokens

    def _cached(self, weight: Tensor, bias: Tensor | None) -> CachedWeight | None:
        """Return the cached form of `weight`, which is rebuilt if the weight has changed.

        Return None if the weight or bias needs a gradient, or if the weight is not a float32 parameter. A
        pruned weight is not a parameter, because it is computed in each pass.
        """
        requires_grad = weight.requires_grad or (bias is not None and bias.requires_grad)
        is_trained = requires_grad and torch.is_grad_enabled()
        if not isinstance(view_base(weight), nn.Parameter) or is_trained or weight.dtype != torch.float32:
            return None
        key = weight.data_ptr(), weight.shape, weight.stride()
        if (cached := self._weights.get(key)) is None or cached.version != change_count(weight):
            cached = self._weights[key] = CachedWeight(weight)
        return cached

    def _product(self, inputs: Tensor, weight: CachedWeight, bias: Tensor | None) -> Tensor:
        outputs: Tensor = _Product.apply(inputs.to(self._dtype), weight, bias)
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
