"""The backend for any Python callable, whose weights and layers cannot be seen."""

from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.models.backends.batching import Batching
from toposentry.models.backends.layers import pool, pool_hidden
from toposentry.models.backends.protocol import Activations, Backend, PassRequest
from toposentry.models.outputs import OutputProbe, class_scores, named_tensors
from toposentry.models.recipe import Layers


class CallableBackend(Backend):
    """This backend calls a function with normalised float32 images on the CPU, of shape (N, C, H, W).

    Args:
        function: The model. It returns a tensor, an array or nested lists, or several in a tuple or dict.
        probe: Two normalised images, on which the function is tried.
        layers: The keys or indices of the embedding and the hidden features in the result, or "" for none.
    """

    def __init__(self, function: Callable[[Tensor], Any], probe: Tensor, layers: Layers) -> None:
        self.function, self._layers = function, layers
        self._lists_images = self._returns_an_item_per_image(probe)
        self._batching = Batching.find(self._call, probe)
        found = self._batching.run(self._call, probe)
        for key in (layers.embedding, layers.hidden):
            if key and key not in found:
                keys = ", ".join(filter(None, found)) or "a single tensor"
                raise ToposentryError(
                    f"the model's result has no '{key}', only {keys}; return a dict or a tuple that holds it"
                )
        self.has_embedding, self.has_hidden_layers = bool(layers.embedding), bool(layers.hidden)
        self.has_gradients = self._passes_gradients(probe)

    def output_probe(self, probe: Tensor) -> OutputProbe:
        """Run the function on `probe`, and record any PyTorch layers that it calls."""
        return OutputProbe(self._results, probe)

    def forward(self, inputs: Tensor, request: PassRequest) -> Activations:
        results, layers = self._batching.run(self._call, inputs), self._layers
        found = {"output": class_scores(results, request.recipe.output)}
        for name, key, reduce in (
            ("embedding", layers.embedding, pool),
            ("hidden", layers.hidden, pool_hidden),
        ):
            if key:
                values = results[key].float()
                pooled = reduce(values, "channels_last" if values.ndim == 3 else "channels_first")
                found[name] = pooled.reshape(len(inputs), -1)
        return found

    def weights_digest(self) -> str:
        return ""

    def _results(self, inputs: Tensor) -> Tensor | Activations:
        """Return the function's tensors by name, or its only tensor if that has no name."""
        found = self._batching.run(self._call, inputs)
        return found.get("", found)

    def _call(self, inputs: Tensor) -> Activations:
        result = self._raw_result(inputs)
        if self._lists_images:
            items = [named_tensors(_as_tensors(item)) for item in result]
            found = {name: torch.stack([item[name] for item in items]) for name in items[0]}
        else:
            found = named_tensors(_as_tensors(result))
        if not found:
            raise ToposentryError(
                f"the model returned a {type(result).__name__} that holds no numbers; return a tensor, an "
                "array or a list with a row per image"
            )
        return {name: values.cpu() for name, values in found.items()}

    def _raw_result(self, inputs: Tensor) -> Any:
        # Otherwise a function that ends with `.numpy()` would fail on weights that require gradients.
        with torch.set_grad_enabled(inputs.requires_grad):
            return self.function(inputs)

    def _returns_an_item_per_image(self, probe: Tensor) -> bool:
        """Return whether the result is a list that grows with the batch, and so is no list of outputs."""
        try:
            results = [self._raw_result(probe[rows]) for rows in ([0, 1], [0, 1, 0])]
        except Exception:
            return False
        return [len(result) for result in results if isinstance(result, list | tuple)] == [2, 3]

    def _passes_gradients(self, probe: Tensor) -> bool:
        """Return whether gradients flow from the result of the function back to its input."""
        with torch.inference_mode(False), torch.enable_grad():
            inputs = probe.clone().requires_grad_()
            try:
                results = self._batching.run(self._call, inputs).values()
                totals = [values.sum() for values in results if values.requires_grad]
                return bool(totals and torch.autograd.grad(totals, inputs))
            except Exception:
                # NumPy refuses a tensor that requires a gradient, and autograd one that was detached.
                return False


def _as_tensors(result: Any) -> Any:
    """Return `result` with each array, and each nested list of numbers, as a tensor."""
    if isinstance(result, Tensor):
        return result
    if is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    elif isinstance(result, tuple) and hasattr(result, "_fields"):
        result = dict(zip(result._fields, result, strict=True))
    if isinstance(result, Mapping):
        return {key: _as_tensors(member) for key, member in result.items()}
    first = result
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, Number) or hasattr(result, "__array__"):
        try:
            values = torch.from_numpy(np.asarray(result).copy())
            # Doubles nearly always began as float32, and have only its precision.
            return values.float() if values.dtype == torch.float64 else values
        except TypeError, ValueError:
            pass  # These are texts, or outputs of different shapes.
    return [_as_tensors(member) for member in result] if isinstance(result, list | tuple) else None
