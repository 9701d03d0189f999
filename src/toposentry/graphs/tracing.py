"""How the weighted layers of an unmodified network run, and which feeds which unit for unit."""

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
    """A Linear or Conv2d layer, with one image's input and output shapes.

    `reads` names the first layer that received the same tensor. `fed_by` names those whose output reaches its
    input unit for unit and in the same order. `fault` says why its edges cannot be listed, if so.
    """

    name: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    reads: str = ""
    fed_by: tuple[str, ...] = ()
    fault: str | None = None


@dataclass
class _Tracer:
    images: int
    layers: dict[str, Traced] = field(default_factory=dict)
    received: dict[str, Tensor] = field(default_factory=dict)
    cuts: dict[str, Tensor] = field(default_factory=dict)

    def __call__(self, name: str, layer: Weighted, arguments: tuple[Any, ...], output: Any) -> Tensor | None:
        if (
            fault := "runs more than once in a pass"
            if name in self.layers
            else self._fault(layer, arguments, output)
        ):
            self.layers[name] = Traced(name, fault=fault)
        else:
            given = self.received[name] = arguments[0]
            reads = next(other for other, tensor in self.received.items() if tensor is given)
            self.layers[name] = Traced(name, given.shape[1:], output.shape[1:], reads, self._feeders(given))
        if not isinstance(output, Tensor):
            return None
        # Gradients stop here, so that they show only what lies between one weighted layer and the next.
        self.cuts[name] = output.detach().requires_grad_()
        return self.cuts[name].clone()

    @torch.no_grad()
    def _fault(self, layer: Weighted, arguments: tuple[Any, ...], output: Any) -> str | None:
        is_convolution = isinstance(layer, nn.Conv2d)
        if (
            not arguments
            or arguments[0].ndim < (4 if is_convolution else 2)
            or len(arguments[0]) != self.images
        ):
            return "does not receive a tensor with a row an image"
        if isinstance(layer, nn.Conv2d):
            options: tuple[Any, ...] = layer.stride, layer.padding, layer.dilation, layer.groups
            plain = conv2d(arguments[0], layer.weight, layer.bias, *options)
        else:
            plain = linear(arguments[0], layer.weight, layer.bias)
        if (
            not isinstance(output, Tensor)
            or plain.shape != output.shape
            or not torch.allclose(plain, output, 1e-2, 1e-4, True)
        ):
            return "does more than apply its weights, or pads with other than zeros"
        return None

    def _feeders(self, given: Tensor) -> tuple[str, ...]:
        """Those whose unit i moves unit i of `given` more than any other of theirs does, for a few i."""
        cuts = {name: cut for name, cut in self.cuts.items() if cut.numel() == given.numel()}
        if not cuts or not given.requires_grad:
            return ()
        # The largest are alive after any activation function.
        values = given.flatten()
        agree = dict.fromkeys(cuts, True)
        for unit in values.detach().topk(min(_PROBED_UNITS, len(values))).indices.tolist():
            found = torch.autograd.grad(
                values[unit], list(cuts.values()), retain_graph=True, allow_unused=True
            )
            for name, gradient in zip(cuts, found, strict=True):
                if gradient is None:
                    agree[name] = False
                    continue
                sizes = gradient.flatten().abs()
                own, sizes[unit] = float(sizes[unit]), 0
                agree[name] &= own >= 1.01 * float(sizes.max())
        return tuple(name for name in cuts if agree[name])


@torch.inference_mode(False)
@torch.enable_grad()
def trace(model: Model) -> dict[str, Traced]:
    """Every Linear and Conv2d layer, those that run in their order."""
    inputs = model.probe_inputs()
    weighted = {name: layer for name, layer in model.network.named_modules() if isinstance(layer, Weighted)}
    tracer = _Tracer(len(inputs))
    with model.torch_backend.exclusive_eval_mode(), ExitStack() as hooks:
        for name, layer in weighted.items():
            hooks.enter_context(layer.register_forward_hook(partial(tracer, name)))
        model.network(inputs)
    idle = (Traced(name, fault="is never called in a pass") for name in weighted if name not in tracer.layers)
    return tracer.layers | {layer.name: layer for layer in idle}
