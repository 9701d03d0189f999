"""The Persistence Diagram and Raw Graph detectors of Goibert et al., and their forms that know the class."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, Integers, Mask, add_prefix, strip_prefix
from toposentry.detectors.baselines.kernel import DistanceFunction, KernelDetector, euclidean
from toposentry.detectors.protocol import Scores, predicted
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
# Edge weights held at once, for the reference and for the images being scored.
_MAX_REFERENCE_WEIGHTS, _MAX_WEIGHTS = 2**27, 2**24
# A second opinion that agrees with the model less often than this doubts everything.
_MIN_AGREEMENT = 0.7


class GraphDetector(KernelDetector):
    """`layers`, `share`, `select` and `initial` choose the edges, as for `induced_graph`.

    The `form` is `poster`, or `class`: how far a second classifier, fitted to the graphs of clean images,
    doubts the model's prediction. `auto` takes `class` where that can work.
    """

    _graph: InducedGraph

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        share: float = SHARE,
        select: str | None = None,
        initial: InitialWeights | None = None,
        form: str = "auto",
    ) -> None:
        check_selection(share, select)
        check_choice("form", form, FORMS)
        self._choice: dict[str, Any] = {
            "layers": layers,
            "share": share,
            "select": select,
            "initial": initial,
        }
        self.form = form

    def prepare(self, model: Model, seed: int) -> None:
        self._use(induced_graph(model, seed=seed, **self._choice))

    def _use(self, graph: InducedGraph) -> None:
        self._graph, self.keeps_pixels = graph, graph.layers[0].is_first
        self.max_reference = min(self.max_reference, _MAX_REFERENCE_WEIGHTS // len(graph.edges))
        self.chunk_size = min(self.chunk_size, _MAX_WEIGHTS // len(graph.edges))

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        logits, activations = self._graph.activations(model, pixels)
        return {**predicted(logits), "activations": activations.cpu().numpy()}

    def _learn(self, reference: Arrays) -> Floats:
        return self._describe(reference)

    def _describe(self, measured: Arrays) -> Floats:
        return measured["activations"]

    def _train(self, distances: Floats, predictions: Integers, is_attacked: Mask) -> KernelMachine:
        # Late layers have already been fooled, so an opinion on them alone only repeats the model's.
        if self.form == "class" or (self.form == "auto" and self._graph.layers[0].is_first):
            machine, doubts = second_opinion(distances, predictions, is_attacked)
            if self.form == "class" or self._is_sound(machine, doubts):
                return machine
        return super()._train(distances, predictions, is_attacked)

    def _is_sound(self, machine: KernelMachine, doubts: Floats) -> bool:
        return len(machine.classes) > 1 and bool(np.mean(doubts < 0) >= _MIN_AGREEMENT)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        layers, graph = self._graph.state()
        return {"graph": layers, "form": self.form}, {**super().state()[1], **add_prefix("graph", graph)}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = super().restore(
            {name: value for name, value in settings.items() if name != "graph"}, arrays
        )
        detector._use(InducedGraph.restore(settings["graph"], strip_prefix("graph", arrays)))
        return detector


class RawGraph(GraphDetector):
    """The squashed edge weights as a vector, under a Gaussian kernel.

    The sigmoid of each layer passes through 0.5 at the median of the clean images' edges, and through 0.999
    at their 0.999 quantile. In the poster's form an absent edge stays 0, a jump that any noise on black sets
    off.
    """

    _squash: Floats

    def _learn(self, reference: Arrays) -> Floats:
        weights, self._squash = (
            self._graph.weights(reference["activations"][: self.chunk_size]),
            np.ones((0, 2)),
        )
        for part in self._graph.parts():
            present = weights[:, part][weights[:, part] > 0]
            median, top = np.quantile(present, [0.5, 0.999]) if len(present) else (0, 0)
            self._squash = np.vstack([self._squash, [median, math.log(999) / (top - median or 1)]])
        return super()._learn(reference)

    def features(self, activations: Floats) -> Floats:
        """(n, edges), each from 0 to 1."""
        weights = self._graph.weights(activations)
        for part, (median, slope) in zip(self._graph.parts(), self._squash.tolist(), strict=True):
            layer = torch.from_numpy(weights[:, part])
            is_absent = layer == 0
            layer.sub_(median).mul_(slope).sigmoid_()
            if self.form == "poster":
                layer.masked_fill_(is_absent, 0)
        return weights

    def _distances_to(self, fixed: Floats) -> DistanceFunction:
        ruler = euclidean(self.features(fixed))
        return lambda rows: ruler(None if rows is None else self.features(rows))

    def score(self, measured: Arrays) -> Scores:
        scores = super().score(measured)
        is_opinion = len(self._machine.classes) > 1 and self._graph.layers[0].is_first
        return Scores(attacked=scores.altered) if is_opinion else scores

    def state(self) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = super().state()
        return settings, {**arrays, "squash": self._squash}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = super().restore(settings, arrays)
        detector._squash = arrays["squash"]
        return detector


class PersistenceDiagram(GraphDetector):
    """The graph's degree-0 diagram, under the sliced Wasserstein kernel. Infinite bars are closed at 0.

    With `infinite_bars="match"`, the default of the poster's form, two diagrams with different numbers of
    them have the kernel 0.
    """

    max_reference = 300
    width = 1.0

    def __init__(
        self,
        *,
        layers: Sequence[str] | None = None,
        share: float = SHARE,
        select: str | None = None,
        initial: InitialWeights | None = None,
        form: str = "auto",
        infinite_bars: str | None = None,
    ) -> None:
        super().__init__(layers=layers, share=share, select=select, initial=initial, form=form)
        self.infinite_bars = infinite_bars or ("match" if form == "poster" else "close")
        check_choice("infinite_bars", self.infinite_bars, INFINITE_BARS)

    def _is_sound(self, machine: KernelMachine, doubts: Floats) -> bool:
        # Diagrams say little of the class, yet the doubt tells more attacks from noise than one class does.
        return len(machine.classes) > 1

    def _distances_to(self, fixed: Floats) -> DistanceFunction:
        slices, counts = self._slices(fixed, keep=True)

        def ruler(rows: Floats | None) -> Floats:
            own, own_counts = (slices, counts) if rows is None else self._slices(rows, keep=False)
            distances = own.distances(slices)
            if self.infinite_bars == "match":
                distances[own_counts[:, None] != counts] = np.inf
            return distances

        return ruler

    def _slices(self, activations: Floats, *, keep: bool) -> tuple[Slices, Integers]:
        """The closed diagrams, and how many infinite bars each had."""
        parts = np.split(activations, range(self.chunk_size, len(activations), self.chunk_size))
        diagrams = [
            bars.numpy()
            for part in parts
            for bars in graph_diagrams(self._graph.edges, self._graph.weights(part))
        ]
        counts = np.array([np.isinf(bars).sum() for bars in diagrams])
        return Slices([np.minimum(bars, 0) for bars in diagrams], keep=keep), counts

    def state(self) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = super().state()
        return {**settings, "infinite_bars": self.infinite_bars}, arrays
