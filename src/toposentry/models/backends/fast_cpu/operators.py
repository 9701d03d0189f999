"""Faster matrix products for a transformer on a processor, swapped in while its own code runs."""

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
from toposentry.models.backends.fast_cpu.elementwise import can_overwrite, softmax_
from toposentry.models.backends.fast_cpu.int8 import (
    SLICES,
    Int8Rows,
    Int32Product,
    activate,
    add_to,
    decode,
    decode_heads,
    encode,
    multiply,
)

Arithmetic = Precision | Literal["int8"]
_CPU = torch.device("cpu")
# Above this, the scores no longer stay in cache, and torch's own blocked attention is faster.
_MAX_TOKENS = 128
_USUAL_ROWS = 800


class Weight:
    """A weight in the forms that oneDNN multiplies fastest. Autocast would make them anew in every pass."""

    def __init__(self, values: Tensor) -> None:
        self.values, self.version = values.detach(), change_count(values)

    @cached_property
    def int8(self) -> Int8Rows:
        return encode(self.values)

    @cached_property
    def _forward(self) -> Tensor:
        return _packed(self.values.flatten(1))

    @cached_property
    def _backward(self) -> Tensor:
        return _packed(self.values.flatten(1).T)

    def times(self, inputs: Tensor, bias: Tensor | None, *, transposed: bool = False) -> Tensor:
        """In the dtype of `inputs`."""
        if inputs.dtype == torch.float32:
            weight = self.values.flatten(1).T if transposed else self.values.flatten(1)
        else:
            weight = self._backward if transposed else self._forward
        bias = None if bias is None else bias.to(inputs.dtype).to(weight.dtype)
        return inner_products(inputs.to(weight.dtype), weight, bias).to(inputs.dtype)


Weights = dict[tuple[object, ...], Weight]


def _packed(weight: Tensor) -> Tensor:
    rounded = weight.to(torch.bfloat16, memory_format=torch.contiguous_format)
    # Sums are float32 either way, so rounded values in float32 give a bfloat16 product without emulating it.
    return pack_weight(rounded if has_native_bfloat16(_CPU) else rounded.float(), _USUAL_ROWS)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return weight.times(inputs, bias)

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return context.weight.times(upstream, None, transposed=True), None, None


@dataclass(frozen=True)
class Block:
    """A block that normalises before its attention and its MLP.

    `layers` are the weights and biases into and out of each. `activation` holds `activate`'s two numbers.
    """

    norms: tuple[nn.LayerNorm, nn.LayerNorm]
    layers: tuple[tuple[Tensor, Tensor], ...]
    heads: int
    activation: tuple[float, float]


@wrap_torch_function(lambda tokens, block: (tokens,))
def fused_block(tokens: Tensor, block: Block) -> Tensor | None:
    """The block's output if a pass in int8 takes it over, and otherwise None."""
    return None


class FastOperators(TorchFunctionMode):
    """Takes over linear layers, patch embeddings and short attention. `weights` is kept between passes."""

    def __init__(self, weights: Weights, arithmetic: Arithmetic) -> None:
        super().__init__()
        self._weights, self._arithmetic = weights, arithmetic
        self._dtype = torch.float32 if arithmetic == "float32" else torch.bfloat16
        self._own: dict[object, Callable[..., Tensor | None]] = {
            linear: self._linear,
            conv2d: self._patches,
            scaled_dot_product_attention: self._attention,
            fused_block: self._block,
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = self._own[func](*args, **kwargs) if func in self._own else None
        return func(*args, **kwargs) if result is None else result

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        if (known := self._known(weight, bias)) is None:
            return None
        if self._arithmetic == "int8" and input.shape[-1] % SLICES == 0:
            return decode(multiply(encode(input), known.int8, bias)).view(*input.shape[:-1], -1)
        return self._product(input, known, bias)

    def _patches(
        self, images: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any, **named: Any
    ) -> Tensor | None:
        """A convolution whose windows tile the image is a linear layer on its patches.

        It is never int8, whose rounding of the pixels moves CLIP's embedding as far as a view does.
        """
        height, width = weight.shape[2:]
        tilings = [((height, width), padding, (1, 1), 1) for padding in ((0, 0), "valid")]
        is_tiled = not (
            named or options not in tilings or images.shape[2] % height or images.shape[3] % width
        )
        if not is_tiled or (known := self._known(weight, bias)) is None:
            return None
        patches = images.to(self._dtype).unflatten(3, (-1, width)).unflatten(2, (-1, height))
        return self._product(patches.permute(0, 2, 4, 1, 3, 5).flatten(3), known, bias).permute(0, 3, 1, 2)

    def _block(self, tokens: Tensor, block: Block) -> Tensor | None:
        """Between two products, each token is read and written once."""
        if self._arithmetic != "int8" or any(weight.shape[1] % SLICES for weight, _ in block.layers):
            return None
        weights = [known.int8 for layer in block.layers if (known := self._known(*layer))]
        if len(weights) < len(block.layers):
            return None

        def layer(number: int, inputs: Int8Rows) -> Int32Product:
            return multiply(inputs, weights[number], block.layers[number][1])

        tokens = tokens.clone(memory_format=torch.contiguous_format)
        mixed = self._attention(
            *decode_heads(layer(0, encode(tokens, block.norms[0])), len(tokens), block.heads)
        )
        assert mixed is not None
        add_to(tokens, layer(1, encode(mixed.transpose(1, 2).flatten(2))))
        add_to(tokens, layer(3, activate(layer(2, encode(tokens, block.norms[1])), *block.activation)))
        return tokens

    def _known(self, weight: Tensor, bias: Tensor | None) -> Weight | None:
        """None for a weight that is computed in each pass, as a pruned one is, or that wants a gradient."""
        is_trained = torch.is_grad_enabled() and (
            weight.requires_grad or (bias is not None and bias.requires_grad)
        )
        if not isinstance(view_base(weight), nn.Parameter) or is_trained or weight.dtype != torch.float32:
            return None
        place = weight.data_ptr(), weight.shape, weight.stride()
        if (known := self._weights.get(place)) is None or known.version != change_count(weight):
            known = self._weights[place] = Weight(weight)
        return known

    def _product(self, inputs: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
        outputs: Tensor = _Product.apply(inputs.to(self._dtype), weight, bias)
        return outputs.float() if self._arithmetic == "int8" else outputs

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *others: Any,
        scale: float | None = None,
        **named: Any,
    ) -> Tensor | None:
        is_plain = not any(isinstance(option, Tensor) or option for option in (*others, *named.values()))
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
        # In the layout that the heads are joined in next, which then copies nothing.
        return mixed.transpose(1, -2).to(query.dtype, memory_format=torch.contiguous_format).transpose(1, -2)
