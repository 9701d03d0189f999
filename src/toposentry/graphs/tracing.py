"""Tracing the order in which a network runs its Linear and Conv2d layers, and how they are connected.

A unit is one element of one image's input to a layer, or of its output.
"""

from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, linear

from toposentry.graphs.selection import Weighted
from toposentry.models.model import Model

_PROBED_UNITS = 5


@dataclass(frozen=True)
class Traced:
    """What one forward pass recorded about a Linear or Conv2d layer.

    Attributes:
        name: The layer's name in the network.
        input_shape: The shape of its input, without the batch axis.
        output_shape: The shape of its output, without the batch axis.
        reads: The name of the first layer that received the same input tensor, which may be this layer.
        fed_by: The names of the layers whose output unit i becomes this layer's input unit i, for every i. An
            activation function may lie between them.
        fault: Why the layer cannot be written as weighted edges between its units, or None if it can.
    """

    name: str
    input_shape: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()
    reads: str = ""
    fed_by: tuple[str, ...] = ()
    fault: str | None = None


@dataclass
class _Tracer:
    """A forward hook that records each Linear or Conv2d layer as it runs."""

    batch_size: int
    layers: dict[str, Traced] = field(default_factory=dict)
    layer_inputs: dict[str, Tensor] = field(default_factory=dict)
    detached: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, name: str, layer: Weighted, arguments: tuple[Any, ...], output: Any) -> Tensor | None:
        is_repeated = name in self.layers
        if fault := "runs more than once in a pass" if is_repeated else self._fault(layer, arguments, output):
            self.layers[name] = Traced(name, fault=fault)
        else:
            input = self.layer_inputs[name] = arguments[0]
            reads = next(other for other, tensor in self.layer_inputs.items() if tensor is input)
            self.layers[name] = Traced(name, input.shape[1:], output.shape[1:], reads, self._fed_by(input))
        if not isinstance(output, Tensor):
            return None
        # The output is detached, so that a gradient covers only the path from one weighted layer to the next.
        self.detached[name] = output.detach().requires_grad_()
        return self.detached[name].clone()

    @torch.no_grad()
    def _fault(self, layer: Weighted, arguments: tuple[Any, ...], output: Any) -> str | None:
        """Return why the layer's edges cannot be listed, or None if they can."""
        min_ndim = 4 if isinstance(layer, nn.Conv2d) else 2
        if not arguments or arguments[0].ndim < min_ndim or len(arguments[0]) != self.batch_size:
            return "does not receive a tensor with a row an image"
        if isinstance(layer, nn.Conv2d):
            options: tuple[Any, ...] = layer.stride, layer.padding, layer.dilation, layer.groups
            expected = conv2d(arguments[0], layer.weight, layer.bias, *options)
        else:
            expected = linear(arguments[0], layer.weight, layer.bias)
        has_same_shape = isinstance(output, Tensor) and expected.shape == output.shape
        if not (has_same_shape and torch.allclose(expected, output, rtol=1e-2, atol=1e-4, equal_nan=True)):
            return "does more than apply its weights, or pads with other than zeros"
        return None

    def _fed_by(self, input: Tensor) -> tuple[str, ...]:
        """Return the names of the earlier layers whose output becomes `input`, unit for unit.

        A layer qualifies if, for each of a few units i, unit i of `input` depends more on the layer's output
        unit i than on any other.
        """
        detached = {name: one for name, one in self.detached.items() if one.numel() == input.numel()}
        if not detached or not input.requires_grad:
            return ()
        # The largest values are probed, because they have a gradient after any activation function.
        values, outputs = input.flatten(), list(detached.values())
        matches = dict.fromkeys(detached, True)
        for unit in values.detach().topk(min(_PROBED_UNITS, len(values))).indices.tolist():
            found = torch.autograd.grad(values[unit], outputs, retain_graph=True, allow_unused=True)
            for name, gradient in zip(detached, found, strict=True):
                if gradient is None:
                    matches[name] = False
                    continue
                influence = gradient.flatten().abs()
                own, influence[unit] = float(influence[unit]), 0
                matches[name] &= own >= 1.01 * float(influence.max())
        return tuple(name for name in detached if matches[name])


@torch.inference_mode(False)
@torch.enable_grad()
def trace(model: Model) -> dict[str, Traced]:
    """Run the model once, and return every Linear and Conv2d layer by name.

    The layers are in the order in which they ran, and those that never ran come last.
    """
    inputs = model.probe_inputs()
    weighted = {name: layer for name, layer in model.network.named_modules() if isinstance(layer, Weighted)}
    tracer = _Tracer(len(inputs))
    with model.torch_backend.exclusive_eval_mode(), ExitStack() as hooks:
        for name, layer in weighted.items():
            hooks.enter_context(layer.register_forward_hook(partial(tracer, name)))
        model.network(inputs)
    unused = [name for name in weighted if name not in tracer.layers]
    return tracer.layers | {name: Traced(name, fault="is never called in a pass") for name in unused}
