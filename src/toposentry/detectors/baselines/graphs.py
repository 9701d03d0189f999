"""Implements the Persistence Diagram and Raw Graph detectors.

They are from the poster *Detecting by Dissecting*, by Goibert et al. Both read an image's induced graph. Its
vertices are units of the network, and each edge is weighted by the absolute value of a weight times its input
activation. Each detector comes in the form of the authors' poster, and in a form that also uses the predicted
class.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, Integers, Mask, add_prefix, strip_prefix
from toposentry.detectors.baselines.kernel import DistanceFunction, KernelDetector, squared_distances_to
from toposentry.detectors.protocol import Scores, prediction_arrays
from toposentry.errors import check_choice
from toposentry.graphs import InducedGraph, induced_graph
from toposentry.graphs.induced import SHARE
from toposentry.graphs.selection import InitialWeights, check_selection
from toposentry.models import Model
from toposentry.stats.machines import KernelMachine, second_opinion
from toposentry.topology import graph_diagrams
from toposentry.topology.sliced import Slices

FORMS = ("auto", "class", "poster")
INFINITE_BARS = ("close", "match")
# These limit how many edge weights are in memory at once, for the reference and for the images being scored.
_MAX_REFERENCE_WEIGHTS, _MAX_CHUNK_WEIGHTS = 2**27, 2**24


@dataclass(kw_only=True, eq=False, repr=False)
class GraphDetector(KernelDetector):
    """Scores an image with a kernel classifier, from the distances between induced graphs.

    Args:
        layers: The layers whose edges make up the graph, as for `induced_graph`.
        share: The fraction of each layer's weights that become edges.
        select: The rule that picks those weights, as for `prune`.
        initial: The network's weights before training, for the rules that need them.
        form: `poster` fits an SVM, as the authors do. `class` fits a second classifier to the clean images'
            graphs, and scores how strongly it disagrees with the model's prediction. `auto` takes `class` if
            the graph includes the network's first layer, and the second classifier knows several classes and
            agrees with the model often enough. Otherwise it fits the SVM.
    """

    layers: Sequence[str] | None = None
    share: float = SHARE
    select: str | None = None
    initial: InitialWeights | None = None
    form: str = "auto"
    _graph: InducedGraph = field(init=False)
    # A second classifier that agrees with the model on fewer clean images than this would flag most of them.
    _min_agreement = 0.7

    def __post_init__(self) -> None:
        check_selection(self.share, self.select)
        check_choice("form", self.form, FORMS)

    def prepare(self, model: Model, seed: int) -> None:
        graph = induced_graph(
            model, layers=self.layers, share=self.share, select=self.select, initial=self.initial, seed=seed
        )
        self._set_graph(graph)

    def _set_graph(self, graph: InducedGraph) -> None:
        self._graph, self.keeps_pixels = graph, graph.layers[0].is_first
        self.max_reference = min(self.max_reference, _MAX_REFERENCE_WEIGHTS // len(graph.edges))
        self.chunk_size = min(self.chunk_size, _MAX_CHUNK_WEIGHTS // len(graph.edges))

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        logits, activations = self._graph.activations(model, pixels)
        return {**prediction_arrays(model, logits), "activations": activations.cpu().numpy()}

    def _describe(self, measured: Arrays) -> Floats:
        return measured["activations"]

    def _train(self, distances: Floats, predictions: Integers, is_attacked: Mask) -> KernelMachine:
        # Late layers have already been fooled, so a classifier on them alone would only repeat the model.
        if self.form == "class" or (self.form == "auto" and self._graph.layers[0].is_first):
            machine, doubts = second_opinion(distances, predictions, is_attacked)
            is_useful = len(machine.classes) > 1 and np.mean(doubts < 0) >= self._min_agreement
            if self.form == "class" or is_useful:
                return machine
        return super()._train(distances, predictions, is_attacked)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        layers, graph = self._graph.state()
        return {"graph": layers, "form": self.form}, {**super().state()[1], **add_prefix("graph", graph)}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        options = {name: value for name, value in settings.items() if name != "graph"}
        detector = super().restore(options, arrays)
        detector._set_graph(InducedGraph.restore(settings["graph"], strip_prefix("graph", arrays)))
        return detector


class RawGraph(GraphDetector):
    """Treats the graph's edge weights as a vector, and compares vectors with a Gaussian kernel.

    A sigmoid first maps each layer's weights into [0, 1]. It gives 0.5 at the median of the clean images'
    edges, and 0.999 at their 0.999 quantile. In the poster's form an edge of weight 0 stays 0, so any noise
    on a black background makes the vector jump.
    """

    # Each layer has a row, with its sigmoid's midpoint and slope.
    _sigmoids: Floats

    def _learn(self, reference: Arrays) -> Floats:
        weights = self._graph.weights(reference["activations"][: self.chunk_size])
        self._sigmoids = np.array([_fit_sigmoid(weights[:, part]) for part in self._graph.parts()], float)
        return super()._learn(reference)

    def features(self, activations: Floats) -> Floats:
        """Return the edge weights after the sigmoid, with shape (N, edges)."""
        weights = self._graph.weights(activations)
        for part, (median, slope) in zip(self._graph.parts(), self._sigmoids.tolist(), strict=True):
            layer = torch.from_numpy(weights[:, part])
            is_absent = layer == 0
            layer.sub_(median).mul_(slope).sigmoid_()
            if self.form == "poster":
                layer.masked_fill_(is_absent, 0)
        return weights

    def _distances_to(self, fixed: Floats) -> DistanceFunction:
        distances = squared_distances_to(self.features(fixed))
        return lambda rows: distances(None if rows is None else self.features(rows))

    def score(self, measured: Arrays) -> Scores:
        scores = super().score(measured)
        # Only a second classifier that sees the first layer can tell an attack from a harmless change.
        tells_attacks = len(self._machine.classes) > 1 and self._graph.layers[0].is_first
        return Scores(attacked=scores.altered) if tells_attacks else scores

    def state(self) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = super().state()
        return settings, {**arrays, "squash": self._sigmoids}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = super().restore(settings, arrays)
        detector._sigmoids = arrays["squash"]
        return detector


def _fit_sigmoid(weights: Floats) -> tuple[float, float]:
    """Return the midpoint and the slope of a layer's sigmoid, from the clean images' edge `weights`."""
    median, top = np.quantile(weights[weights > 0], [0.5, 0.999]) if (weights > 0).any() else (0, 0)
    return median, math.log(999) / (top - median or 1)


@dataclass(kw_only=True, eq=False, repr=False)
class PersistenceDiagram(GraphDetector):
    """Compares the graphs' degree-0 persistence diagrams with the sliced Wasserstein kernel.

    Such a diagram has a bar for each connected component that appears as edges are added, heaviest first. The
    bar dies when its component merges into an older one.

    This detector takes the arguments of `GraphDetector`, and one more.

    Args:
        infinite_bars: Bars that never die are always closed at 0. With `close` that is all. With `match`, the
            default in the poster's form, two diagrams that have different numbers of such bars also get the
            kernel value 0.
    """

    infinite_bars: str | None = None
    max_reference = 300
    width = 1.0
    # Diagrams say little about the class. Even so, a second classifier tells more attacks from noise than a
    # one-class SVM does, so it is used however seldom it agrees with the model.
    _min_agreement = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self.infinite_bars = self.infinite_bars or ("match" if self.form == "poster" else "close")
        check_choice("infinite_bars", self.infinite_bars, INFINITE_BARS)

    def _distances_to(self, fixed: Floats) -> DistanceFunction:
        slices, counts = self._slices(fixed, keep=True)

        def distances_to_fixed(rows: Floats | None) -> Floats:
            own, own_counts = (slices, counts) if rows is None else self._slices(rows, keep=False)
            distances = own.distances(slices)
            if self.infinite_bars == "match":
                distances[own_counts[:, None] != counts] = np.inf
            return distances

        return distances_to_fixed

    def _slices(self, activations: Floats, *, keep: bool) -> tuple[Slices, Integers]:
        """Return the images' diagrams with their infinite bars closed, and how many such bars each had."""
        weights = map(self._graph.weights, self._chunks(activations))
        diagrams = [bars.numpy() for chunk in weights for bars in graph_diagrams(self._graph.edges, chunk)]
        counts = np.array([np.isinf(bars).sum() for bars in diagrams])
        return Slices([np.minimum(bars, 0) for bars in diagrams], keep=keep), counts

    def state(self) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = super().state()
        return {**settings, "infinite_bars": self.infinite_bars}, arrays
