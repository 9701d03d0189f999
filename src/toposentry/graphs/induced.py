"""The induced graph of Goibert et al.: a network's kept edges, weighted by one image's activations."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from toposentry.arrays import Array, Floats, Integers
from toposentry.errors import ToposentryError
from toposentry.graphs.selection import InitialWeights, Selection, Weighted, weighted_layer
from toposentry.graphs.tracing import Traced, trace
from toposentry.models.backends.layers import INPUT
from toposentry.models.model import Model, require_model

SHARE = 0.025
EDGE_BUDGET = 20_000
MAX_EDGES = 2_000_000


@dataclass(frozen=True)
class GraphLayer:
    """A layer's number of kept `edges`, and of the distinct input `units` that they start from.

    `is_first` marks the first weighted layer that the network runs, which reads the pixels.
    """

    name: str
    edges: int
    units: int
    is_first: bool


@dataclass(frozen=True)
class InducedGraph:
    """The kept edges, layer after layer. Edge e joins the vertices `edges[e]`, input unit first.

    An image's activations are the values of `units`, each a place in its layer's flattened input. Edge e has
    the weight `sizes[e] * |activations[sources[e]]|`.
    """

    layers: tuple[GraphLayer, ...]
    edges: Integers
    sizes: Floats
    sources: Integers
    units: Integers

    def activations(self, model: Model, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """The (n, classes) logits and (n, units) activations of (n, C, H, W) `pixels`, in one pass."""
        features = model(pixels, [layer.name + INPUT for layer in self.layers], _flat_copy)
        places = torch.tensor(self.units, device=model.device).split([layer.units for layer in self.layers])
        picked = [values[:, units] for values, units in zip(features.taps, places, strict=True)]
        return features.logits, torch.cat(picked, dim=1)

    def weights(self, activations: Floats) -> Floats:
        """The (n, edges) weights. An edge of weight zero is absent from that image's graph."""
        weights: Floats = np.abs(activations).take(self.sources, axis=1)
        weights *= self.sizes
        return weights

    @torch.no_grad()
    def __call__(self, model: Model, pixels: Tensor) -> Floats:
        """The (n, edges) weights for (n, C, H, W) `pixels`."""
        return self.weights(self.activations(model, pixels)[1].cpu().numpy())

    def parts(self) -> list[slice]:
        """Each layer's edges."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(layer.edges for layer in self.layers)])]

    def state(self) -> tuple[list[dict[str, Any]], dict[str, Array]]:
        arrays = asdict(self)
        return list(arrays.pop("layers")), arrays

    @classmethod
    def restore(cls, layers: Sequence[Mapping[str, Any]], arrays: Mapping[str, Array]) -> Self:
        return cls(tuple(GraphLayer(**layer) for layer in layers), **arrays)


def induced_graph(
    model: Model,
    *,
    layers: Sequence[str] | None = None,
    share: float = SHARE,
    select: str | None = None,
    initial: InitialWeights | None = None,
    seed: int = 0,
) -> InducedGraph:
    """Keep, in each of the Linear or Conv2d `layers`, the `share` of the weights that `select` scores lowest.

    A layer joins its input unit u to its output unit v with the weight |W[v, u] h[u]|, h being its input.
    `select` is as for `prune`. Without `layers`, they are taken from the last backwards while their edges
    stay within 20,000; if the last alone has more, it keeps only its lowest-scoring weights.
    """
    require_model(model)
    selection, traced = Selection(share, select, initial, seed), trace(model)
    if layers is None:
        kept = dict(_within_budget(model.network, traced, selection))
    else:
        names = [layers] if isinstance(layers, str) else layers
        kept = {name: selection(name, _usable(model.network, traced, name)) for name in names}
    chosen = [
        _Edges(layer, weighted_layer(model.network, name), kept[name])
        for name, layer in traced.items()
        if name in kept
    ]
    if not 0 < (count := sum(int(layer.counts().sum()) for layer in chosen)) <= MAX_EDGES:
        raise ToposentryError(
            f"these layers keep {count:,} edges at share {share:g}; choose layers and a share that keep "
            f"from 1 to {MAX_EDGES:,}"
        )
    return _assemble(chosen, first=next(iter(traced)))


@dataclass(frozen=True)
class _Edges:
    """The edges of a layer's `kept` weights, which are places in its flattened weight."""

    traced: Traced
    layer: Weighted
    kept: Integers

    def counts(self) -> Integers:
        """Of each kept weight, without listing them."""
        if isinstance(self.layer, nn.Linear):
            return np.full(len(self.kept), math.prod(self.traced.inputs[:-1]))
        rows, columns = (self._reach(self.layer, axis)[1].sum(axis=1) for axis in (0, 1))
        counts: Integers = rows * columns
        return counts

    def listed(self) -> tuple[Integers, Integers, Floats]:
        """Each edge's input unit, output unit and |W|."""
        layer, (outputs, inputs, *_) = self.layer, np.unravel_index(self.kept, self.layer.weight.shape)
        sizes = layer.weight.detach().flatten().abs().float().cpu().numpy()[self.kept].repeat(self.counts())
        if isinstance(layer, nn.Linear):
            tokens = np.arange(math.prod(self.traced.inputs[:-1]))
            sources = inputs[:, None] + tokens * layer.in_features
            return sources.ravel(), (outputs[:, None] + tokens * layer.out_features).ravel(), sizes
        channels = inputs + outputs // (layer.out_channels // layer.groups) * layer.weight.shape[1]
        (rows, row_inside), (columns, column_inside) = (self._reach(layer, axis) for axis in (0, 1))
        weight, row, column = np.nonzero(row_inside[:, :, None] & column_inside[:, None, :])
        return (
            np.ravel_multi_index(
                (channels[weight], rows[weight, row], columns[weight, column]), self.traced.inputs
            ),
            np.ravel_multi_index((outputs[weight], row, column), self.traced.outputs),
            sizes,
        )

    def _reach(self, layer: nn.Conv2d, axis: int) -> tuple[Integers, Array]:
        """(kept, output positions) along `axis`: the input position read, and that it is no padding."""
        dilation, padding = layer.dilation[axis], layer.padding
        if isinstance(padding, str):
            margin = dilation * (layer.kernel_size[axis] - 1) // 2 if padding == "same" else 0
        else:
            margin = padding[axis]
        offsets = np.unravel_index(self.kept, layer.weight.shape)[2 + axis] * dilation - margin
        places = offsets[:, None] + np.arange(self.traced.outputs[1 + axis]) * layer.stride[axis]
        return places, (places >= 0) & (places < self.traced.inputs[1 + axis])


def _usable(network: nn.Module, traced: Mapping[str, Traced], name: str) -> Weighted:
    layer = weighted_layer(network, name)
    if fault := traced[name].fault if name in traced else "is another name for an earlier layer":
        raise ToposentryError(f"cannot list the edges of layer '{name}', which {fault}; name other layers")
    return layer


def _within_budget(
    network: nn.Module, traced: Mapping[str, Traced], selection: Selection
) -> Iterator[tuple[str, Integers]]:
    left = EDGE_BUDGET
    if not (usable := [name for name, layer in traced.items() if not layer.fault]):
        faults = "".join(f"; '{name}' {layer.fault}" for name, layer in list(traced.items())[:3])
        raise ToposentryError(f"found no Linear or Conv2d layer whose edges can be listed{faults}")
    for name in reversed(usable):
        layer = weighted_layer(network, name)
        kept = selection(name, layer)
        counts = _Edges(traced[name], layer, kept).counts()
        if counts.sum() > left:
            if left == EDGE_BUDGET:
                yield name, kept[counts.cumsum() <= left]
            return
        left -= int(counts.sum())
        yield name, kept


def _assemble(chosen: Sequence[_Edges], first: str) -> InducedGraph:
    # A set of vertices is a tensor: one that layers read, or else a layer's output that feeds none of them.
    starts, vertices = dict[str, int](), 0
    layers = []
    edges, sizes, sources, units = (list[Array]() for _ in range(4))
    for place, part in enumerate(chosen):
        layer, later = part.traced, (other.traced for other in chosen[place + 1 :])
        target = next((other.reads + INPUT for other in later if layer.name in other.fed_by), layer.name)
        for tensor, shape in ((layer.reads + INPUT, layer.inputs), (target, layer.outputs)):
            if tensor not in starts:
                starts[tensor], vertices = vertices, vertices + math.prod(shape)
        inputs, outputs, weights = part.listed()
        used, columns = np.unique(inputs, return_inverse=True)
        edges.append(np.stack([starts[layer.reads + INPUT] + inputs, starts[target] + outputs], axis=1))
        sources.append(columns + sum(map(len, units)))
        units.append(used)
        sizes.append(weights)
        layers.append(GraphLayer(layer.name, len(inputs), len(used), layer.name == first))
    return InducedGraph(tuple(layers), *map(np.concatenate, (edges, sizes, sources, units)))


def _flat_copy(activations: Tensor) -> Tensor:
    return activations.flatten(1).to(torch.float32, copy=True)
