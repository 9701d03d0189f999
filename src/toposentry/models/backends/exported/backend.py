"""The backend that runs an exported graph, and reads features from inside it."""

import os
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.models.backends.batching import Batching, Runner
from toposentry.models.backends.exported.graph import Graph
from toposentry.models.backends.exported.structure import Layer, Structure
from toposentry.models.backends.layers import Layout, pool, pool_hidden
from toposentry.models.backends.layouts import Operation, choose_layout
from toposentry.models.backends.protocol import TOKEN_DISTANCES, Activations, Backend, PassRequest
from toposentry.models.backends.tokens import has_tokens, read_tokens
from toposentry.models.outputs import OutputProbe, class_scores
from toposentry.models.preprocess import Preprocess
from toposentry.models.recipe import Layers


class GraphTrial:
    """A trial runs `graph` on the two normalised `probe` images, to learn what its values look like.

    Attributes:
        graph: The graph.
        batching: How to divide images between its calls.
        tokens_first: The values seen so far that have the shape (tokens, N, channels).
    """

    def __init__(self, graph: Graph, probe: Tensor) -> None:
        self.graph, self._probe = graph, probe.to(graph.device)
        runner = graph.runner(graph.outputs.values(), is_trial=True)
        self.batching = Batching.find(runner, self._probe, graph.input.batch_size)
        self.tokens_first: set[str] = set()

    def output_probe(self) -> OutputProbe:
        """Return the graph's outputs, together with those of the last weighted layer before each."""
        outputs = self.graph.outputs
        heads = [layer for name in outputs.values() for layer in Structure(self.graph, name).weighted[-1:]]
        found, operations, _ = self._run(list(outputs.values()), heads)
        result = {key: found[name] for key, name in outputs.items() if name in found}
        if self.graph.is_float16:
            # The dtype tells the probe how much rounding to allow for.
            result = {key: one.half() if one.is_floating_point() else one for key, one in result.items()}
        return OutputProbe(lambda _: result.get("", result), self._probe, operations)

    def first_with_tokens(self, names: list[str]) -> str:
        """Return the first of the named values that is a grid of tokens, or "" if none is."""
        found, size = self._run(names, [])[0] if names else {}, (self._probe.shape[2], self._probe.shape[3])
        return next((name for name in names if name in found and has_tokens(found[name], size)), "")

    def layouts(self, names: list[str]) -> dict[str, Layout]:
        """Return which axis is the channels in each of the named values."""
        structure = Structure(self.graph)
        # The first layer shows how many patches an image has.
        layers = structure.weighted[:1] + [layer for name in names for layer in structure.near(name)]
        found, operations, grids = self._run(names, layers)
        for name in set(names) - found.keys():
            raise ToposentryError(f"layer '{name}' gave no tensor with a row per image; name another")
        return {name: choose_layout(found[name], operations, grids) for name in names}

    @torch.no_grad()
    def _run(
        self, names: list[str], layers: list[Layer]
    ) -> tuple[Activations, list[Operation], set[tuple[int, ...]]]:
        """Return the named values, the operations of the `layers`, and the sizes of their feature maps."""
        wanted = {*names, *(name for layer in layers for name in (layer.input, layer.output))}
        runner = self.graph.runner(wanted, is_trial=True)

        def with_images_first(inputs: Tensor) -> Activations:
            found = runner(inputs)
            for name, values in found.items():
                if values.ndim == 3 and len(values) != len(inputs) and values.shape[1] == len(inputs):
                    self.tokens_first.add(name)
                    found[name] = values.transpose(0, 1)
            return found

        found = self.batching.run(with_images_first, self._probe)
        pairs = {
            layer: (found[layer.input], found[layer.output])
            for layer in layers
            if all(name in found and found[name].ndim > 1 for name in (layer.input, layer.output))
        }
        operations = [Operation.of(*pair, layer.axis, layer.is_weighted) for layer, pair in pairs.items()]
        grids = {
            tuple(maps.shape[2:]) for layer, (_, maps) in pairs.items() if (layer.axis, maps.ndim) == (1, 4)
        }
        return found, operations, grids


class GraphBackend(Backend):
    """This backend runs an ONNX graph or a `torch.export` program.

    Args:
        trial: The trial of the graph.
        layers: The values that give the embedding, the hidden features and the tokens, or "" for none.
    """

    def __init__(self, trial: GraphTrial, layers: Layers) -> None:
        self.graph = graph = trial.graph
        self._taps = {key: graph.find_value(name) for key, name in vars(layers).items() if name}
        self._layouts = trial.layouts(list(self._taps.values())) if self._taps else {}
        self._batching, self._tokens_first = trial.batching, trial.tokens_first
        self.has_gradients = graph.has_gradients
        self.has_embedding, self.has_hidden_layers = bool(layers.embedding), bool(layers.hidden)
        # A forked process lacks the threads of its parent's runner. It can neither use nor free that runner,
        # so it adds one of its own.
        self._runners: dict[int, Runner] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the graph without its runners, which are made again on first use."""
        return vars(self) | {"_runners": {}}

    @property
    def device(self) -> torch.device:
        return self.graph.device

    def forward(self, inputs: Tensor, request: PassRequest) -> Activations:
        if (runner := self._runners.get(os.getpid())) is None:
            names = {*self.graph.outputs.values(), *self._taps.values()}
            runner = self._runners[os.getpid()] = self.graph.runner(names)
        found = self._batching.run(partial(self._pooled, runner, request), inputs)
        return found | {"output": class_scores(found["output"], None)}

    def weights_digest(self) -> str:
        return self.graph.digest

    def _batch_size_at_224(self) -> int:
        # Feature maps are large, so a CPU gets small batches that fit its cache.
        return 8 if self.device.type == "cpu" else super()._batch_size_at_224()

    def batch_size(self, preprocess: Preprocess) -> int:
        """Return a multiple of the graph's own batch size, so that no call is filled up with copies."""
        fixed = self.graph.input.batch_size or 1
        return -(-super().batch_size(preprocess) // fixed) * fixed

    def _pooled(self, runner: Runner, request: PassRequest, inputs: Tensor) -> Activations:
        """Run one batch, and return the output with the pooled features."""
        values = runner(inputs)
        found = {"output": values[self.graph.outputs[request.recipe.output or ""]]}
        for key, name in self._taps.items():
            if key != "embedding" and request.is_view:
                continue
            rows = values[name].transpose(0, 1) if name in self._tokens_first else values[name]
            rows = rows[None] if len(inputs) == 1 and rows.shape[:1] != (1,) else rows
            if key == "tokens":
                is_first = self._layouts[name] == "channels_first"
                found[TOKEN_DISTANCES] = read_tokens(rows, is_first, request.recipe.preprocess.size)
                continue
            reduce = pool if name == self._taps.get("embedding") else pool_hidden
            found[key] = reduce(rows.float(), self._layouts[name]).reshape(len(inputs), -1)
        return found
