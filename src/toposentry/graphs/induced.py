"""The induced graph of Goibert et al., whose edges are a network's weights times one image's activations.

A vertex is a unit, which is one element of a layer's input or output. Only a small share of the weights give
edges. By default these are the weights that training changed least or, if the initial weights are unknown,
the smallest ones.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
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
    """One layer's part of an induced graph.

    Attributes:
        name: The layer's name in the network.
        edges: The number of edges that it keeps.
        units: The number of distinct input units that those edges start from.
        is_first: Whether it is the first weighted layer that the network runs, and so reads the pixels.
    """

    name: str
    edges: int
    units: int
    is_first: bool


@dataclass(frozen=True)
class InducedGraph:
    """The kept edges of a network, in the order of their layers. Get one from `induced_graph`.

    All images share the edges. For one image, edge e has the weight `sizes[e] *
    abs(activations[sources[e]])`.

    Attributes:
        layers: The layers that the edges come from, in the order in which they run.
        edges: The two vertices of each edge, of shape (edges, 2). The input unit comes first.
        sizes: The absolute value of the network's weight on each edge.
        sources: For each edge, the index of its input unit in `units`.
        units: For each input unit that has an edge, its index in its layer's flattened input.
    """

    layers: tuple[GraphLayer, ...]
    edges: Integers
    sizes: Floats
    sources: Integers
    units: Integers

    def activations(self, model: Model, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Run the model once, and read the values of the graph's input units.

        Args:
            model: The model that the graph was made from.
            pixels: Images of shape (N, C, H, W).

        Returns:
            The logits, of shape (N, classes), and the activations, of shape (N, units).
        """
        features = model(pixels, [layer.name + INPUT for layer in self.layers], _flat_copy)
        indices = torch.tensor(self.units, device=model.device).split([layer.units for layer in self.layers])
        picked = [values[:, units] for values, units in zip(features.taps, indices, strict=True)]
        return features.logits, torch.cat(picked, dim=1)

    def weights(self, activations: Floats) -> Floats:
        """Return the edge weights, of shape (N, edges). An edge of weight zero is absent for that image.

        Args:
            activations: The values of the input units, of shape (N, units).
        """
        weights: Floats = np.abs(activations).take(self.sources, axis=1)
        weights *= self.sizes
        return weights

    @torch.no_grad()
    def __call__(self, model: Model, pixels: Tensor) -> Floats:
        """Run the model, and return the edge weights, of shape (N, edges).

        Args:
            model: The model that the graph was made from.
            pixels: Images of shape (N, C, H, W).
        """
        return self.weights(self.activations(model, pixels)[1].cpu().numpy())

    def parts(self) -> list[slice]:
        """Return, for each layer, the slice of `edges` that belongs to it."""
        return [slice(*ends) for ends in pairwise([0, *accumulate(layer.edges for layer in self.layers)])]

    def state(self) -> tuple[list[dict[str, Any]], dict[str, Array]]:
        """Return the layers as plain dicts and the arrays by name, to be saved."""
        arrays = asdict(self)
        return list(arrays.pop("layers")), arrays

    @classmethod
    def restore(cls, layers: Sequence[Mapping[str, Any]], arrays: Mapping[str, Array]) -> Self:
        """Return the graph that `state` described.

        Args:
            layers: The layers that `state` returned.
            arrays: The arrays that `state` returned.
        """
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
    """Build the graph of a model's least changed or smallest weights, as Goibert et al. do.

    A layer with weights W and input h joins its input unit u to its output unit v by an edge of weight |W[v,
    u] h[u]|. A convolution's weight gives one edge for each position that it is applied at.

    Args:
        model: A model that runs a `torch.nn.Module`.
        layers: The names of the Linear or Conv2d layers to use. By default, layers are added from the last
            one backwards for as long as the graph has at most 20,000 edges. If the last layer alone has more,
            it keeps only the weights that score lowest under `select`.
        share: The fraction of each layer's non-zero weights to keep, from 0 to 1.
        select: How weights are scored: `change`, `growth`, `magnitude` or `random`, as for `prune`. The
            lowest scores are kept.
        initial: The weights from before training, as a state dict or the path of one.
        seed: The seed for `random`.

    Returns:
        The graph. Call it with the model and a batch of images to get each image's edge weights.

    Example:
        >>> from toposentry import wrap
        >>> model = wrap(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)), size=8, mean=0.5, std=0.25)
        >>> graph = induced_graph(model, share=0.1)
        >>> graph.edges.shape
        (64, 2)
        >>> graph(model, torch.rand(5, 1, 8, 8)).shape
        (5, 64)
    """
    require_model(model)
    selection, traced = Selection(share, select, initial, seed), trace(model)

    def edges_of(name: str) -> _LayerEdges:
        layer = weighted_layer(model.network, name)
        if why := traced[name].fault if name in traced else "is another name for an earlier layer":
            raise ToposentryError(f"cannot list the edges of layer '{name}', which {why}; name other layers")
        return _LayerEdges(traced[name], layer, selection(name, layer))

    names = [layers] if isinstance(layers, str) else layers
    found = _within_budget(traced, edges_of) if names is None else map(edges_of, names)
    by_name = {edges.traced.name: edges for edges in found}
    chosen = [by_name[name] for name in traced if name in by_name]
    if not 0 < (count := sum(int(layer.counts().sum()) for layer in chosen)) <= MAX_EDGES:
        raise ToposentryError(
            f"these layers keep {count:,} edges at share {share:g}; choose layers and a share that keep "
            f"from 1 to {MAX_EDGES:,}"
        )
    return _assemble(chosen, first=next(iter(traced)))


@dataclass(frozen=True)
class _LayerEdges:
    """The edges of one layer. `kept` indexes the weights that give edges, in the flattened weight tensor."""

    traced: Traced
    layer: Weighted
    kept: Integers

    def counts(self) -> Integers:
        """Return the number of edges that each kept weight gives, without listing the edges."""
        if isinstance(self.layer, nn.Linear):
            return np.full(len(self.kept), math.prod(self.traced.input_shape[:-1]))
        rows, columns = (self._input_positions(self.layer, axis)[1].sum(axis=1) for axis in (0, 1))
        counts: Integers = rows * columns
        return counts

    def list_edges(self) -> tuple[Integers, Integers, Floats]:
        """Return each edge's input unit, its output unit, and the absolute value of its weight."""
        layer, (outputs, inputs, *_) = self.layer, np.unravel_index(self.kept, self.layer.weight.shape)
        sizes = layer.weight.detach().flatten().abs().float().cpu().numpy()[self.kept].repeat(self.counts())
        if isinstance(layer, nn.Linear):
            tokens = np.arange(math.prod(self.traced.input_shape[:-1]))
            sources = inputs[:, None] + tokens * layer.in_features
            return sources.ravel(), (outputs[:, None] + tokens * layer.out_features).ravel(), sizes
        channels = inputs + outputs // (layer.out_channels // layer.groups) * layer.weight.shape[1]
        (rows, row_inside), (columns, column_inside) = (self._input_positions(layer, axis) for axis in (0, 1))
        weight, row, column = np.nonzero(row_inside[:, :, None] & column_inside[:, None, :])
        source = channels[weight], rows[weight, row], columns[weight, column]
        sources = np.ravel_multi_index(source, self.traced.input_shape)
        return sources, np.ravel_multi_index((outputs[weight], row, column), self.traced.output_shape), sizes

    def _input_positions(self, layer: nn.Conv2d, axis: int) -> tuple[Integers, Array]:
        """Return the input position along `axis` that each kept weight reads for each output position.

        The second result is a mask that is false where the position lies in the padding. Both have the shape
        (kept weights, output positions).
        """
        dilation, padding = layer.dilation[axis], layer.padding
        if isinstance(padding, str):
            margin = dilation * (layer.kernel_size[axis] - 1) // 2 if padding == "same" else 0
        else:
            margin = padding[axis]
        offsets = np.unravel_index(self.kept, layer.weight.shape)[2 + axis] * dilation - margin
        indices = offsets[:, None] + np.arange(self.traced.output_shape[1 + axis]) * layer.stride[axis]
        return indices, (indices >= 0) & (indices < self.traced.input_shape[1 + axis])


def _within_budget(
    traced: Mapping[str, Traced], edges_of: Callable[[str], _LayerEdges]
) -> Iterator[_LayerEdges]:
    """Yield the edges of the usable layers, from the last layer backwards, up to `EDGE_BUDGET` edges."""
    remaining = EDGE_BUDGET
    if not (usable := [name for name, layer in traced.items() if not layer.fault]):
        faults = "".join(f"; '{name}' {layer.fault}" for name, layer in list(traced.items())[:3])
        raise ToposentryError(f"found no Linear or Conv2d layer whose edges can be listed{faults}")
    for edges in map(edges_of, reversed(usable)):
        counts = edges.counts()
        if counts.sum() > remaining:
            if remaining == EDGE_BUDGET:
                yield replace(edges, kept=edges.kept[counts.cumsum() <= remaining])
            return
        remaining -= int(counts.sum())
        yield edges


def _assemble(chosen: Sequence[_LayerEdges], first: str) -> InducedGraph:
    """Join the layers' edges into one graph. `first` names the network's first weighted layer."""
    # Each tensor has a range of vertex numbers. A layer's output shares the range of the input that it feeds,
    # and has a range of its own only if it feeds none of the chosen layers.
    offsets, vertex_count = dict[str, int](), 0
    layers = []
    edges, sizes, sources, units = (list[Array]() for _ in range(4))
    for index, part in enumerate(chosen):
        layer, later = part.traced, (other.traced for other in chosen[index + 1 :])
        target = next((other.reads + INPUT for other in later if layer.name in other.fed_by), layer.name)
        for tensor, shape in ((layer.reads + INPUT, layer.input_shape), (target, layer.output_shape)):
            if tensor not in offsets:
                offsets[tensor], vertex_count = vertex_count, vertex_count + math.prod(shape)
        inputs, outputs, weights = part.list_edges()
        used, columns = np.unique(inputs, return_inverse=True)
        edges.append(np.stack([offsets[layer.reads + INPUT] + inputs, offsets[target] + outputs], axis=1))
        sources.append(columns + sum(map(len, units)))
        units.append(used)
        sizes.append(weights)
        layers.append(GraphLayer(layer.name, len(inputs), len(used), layer.name == first))
    return InducedGraph(tuple(layers), *map(np.concatenate, (edges, sizes, sources, units)))


def _flat_copy(activations: Tensor) -> Tensor:
    return activations.flatten(1).to(torch.float32, copy=True)
