"""The backend that runs a `torch.nn.Module` as it is written, except that its views may run in int8."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toposentry.compute.hardware import has_onednn, without_tf32
from toposentry.errors import ToposentryError
from toposentry.models.backends.fast_cpu.operators import FastOperators
from toposentry.models.backends.fast_cpu.weights import Arithmetic
from toposentry.models.backends.layers import Layout, eval_mode, hooking_layers, pool, pool_hidden, summarise
from toposentry.models.backends.layouts import find_layouts
from toposentry.models.backends.protocol import (
    TOKEN_DISTANCES,
    Activations,
    Backend,
    PassRequest,
    concatenate,
)
from toposentry.models.backends.sharing import shallow_copy, shared_state
from toposentry.models.backends.tokens import read_tokens
from toposentry.models.outputs import class_scores
from toposentry.models.preprocess import Preprocess


class TorchBackend(Backend):
    """This backend reads layers through hooks. The network keeps its device, mode and gradients."""

    has_gradients = True
    has_embedding = True
    has_hidden_layers = True

    def __init__(self, network: nn.Module) -> None:
        self.network, self._shared = network, shared_state(network)
        self._is_convolutional = sum(isinstance(layer, nn.Conv2d) for layer in network.modules()) > 4

    def __reduce__(self) -> tuple[type, tuple[nn.Module]]:
        """Pickle or copy the network without the hooks of any pass that another thread is running."""
        return type(self), (shallow_copy(self.network),)

    @property
    def device(self) -> torch.device:
        return first_weight(self.network).device

    @property
    def dtype(self) -> torch.dtype:
        return first_weight(self.network).dtype

    @property
    def has_int8(self) -> bool:
        """Whether views can run in int8, which needs float32 weights on an x86 processor."""
        return self.device.type == "cpu" and self.dtype == torch.float32 and has_onednn()

    @contextmanager
    def exclusive_eval_mode(self) -> Iterator[None]:
        """Put the network in evaluation mode, and make other threads wait for their turn with it."""
        with self._shared.lock, eval_mode(self.network), without_tf32(self.device):
            yield

    def run(self, pixels: Tensor, request: PassRequest) -> Activations:
        with self.exclusive_eval_mode():
            self._learn_layouts(request)
            if torch.is_grad_enabled():
                return self.forward(self.inputs(pixels, request.recipe.preprocess), request)
            # Allocating and freeing 31 MiB raises glibc's mmap threshold. Smaller tensors then reuse heap
            # memory, which is faster than mapping new pages for each.
            torch.empty(31 << 20, dtype=torch.uint8, device="cpu")
            return self._infer(pixels, request, self.batch_size(request.recipe.preprocess))

    def forward(self, inputs: Tensor, request: PassRequest) -> Activations:
        if len(inputs) > 1:
            return self._read_layers(inputs, request)
        # Users' modules often call a bare `squeeze`, which would remove a batch axis of length one.
        return {name: pair[:1] for name, pair in self.forward(inputs.repeat(2, 1, 1, 1), request).items()}

    def weights_digest(self) -> str:
        digest = hashlib.sha256()
        for value in self.network.state_dict().values():
            if isinstance(value, Tensor):
                digest.update(value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def clear_caches(self) -> None:
        with self._shared.lock:
            self._shared.weights.clear()

    def batch_size(self, preprocess: Preprocess) -> int:
        return max(4, min(super().batch_size(preprocess), self._shared.max_batch_size))

    def _batch_size_at_224(self) -> int:
        # Feature maps are large, so a CPU gets small batches that fit its cache.
        return 8 if self._is_convolutional and self.device.type == "cpu" else super()._batch_size_at_224()

    @torch.no_grad()
    def _infer(self, pixels: Tensor, request: PassRequest, batch_size: int) -> Activations:
        """Run batches of equal size without gradients. Running out of memory halves all later batches."""
        while True:
            size = min(batch_size, len(pixels), self._shared.max_batch_size)
            batches = pixels.tensor_split(math.ceil(len(pixels) / size))
            try:
                inputs = (self.inputs(batch, request.recipe.preprocess) for batch in batches)
                return concatenate([self.forward(batch, request) for batch in inputs])
            except RuntimeError as error:
                # Apple's GPUs raise a plain RuntimeError.
                if not isinstance(error, torch.OutOfMemoryError) and "out of memory" not in str(error):
                    raise
                if size == 1:
                    raise ToposentryError(
                        f"{self.device} has too little free memory for one image; "
                        "free some, or choose another device"
                    ) from error
                self._shared.max_batch_size = size // 2

    def _arithmetic(self, request: PassRequest) -> Arithmetic | None:
        """Return what `FastOperators` computes a pass in, or None to use PyTorch's own operators."""
        return "int8" if request.wants_int8 and self.has_int8 else None

    def _layouts(self, request: PassRequest) -> dict[str, Layout]:
        """Return the channel layouts found so far for the request's input size, by layer name."""
        return self._shared.layouts.setdefault(request.recipe.preprocess.size, {})

    def _learn_layouts(self, request: PassRequest) -> None:
        """Find each layer's channel axis once, on fixed images, so that it never depends on a batch."""
        layers, preprocess, layouts = request.recipe.layers, request.recipe.preprocess, self._layouts(request)
        names = layers.embedding, layers.hidden, layers.tokens, *(() if request.read else request.taps)
        if unknown := [name for name in names if name not in layouts]:
            probe = self.inputs(preprocess.probe_images(), preprocess)
            with torch.autocast(self.device.type, enabled=False):
                layouts.update(find_layouts(self.network, probe, unknown))

    def _read_layers(self, inputs: Tensor, request: PassRequest) -> Activations:
        """Run the network once, and return its output with the pooled activations of the wanted layers."""
        layers, layouts, found = request.recipe.layers, self._layouts(request), Activations()
        wanted = {"embedding": layers.embedding} | {f"tap:{name}": name for name in request.taps}
        wanted |= {} if request.is_view else {"hidden": layers.hidden}
        wanted |= {TOKEN_DISTANCES: layers.tokens} if layers.tokens and not request.is_view else {}
        pools = {"embedding": pool, "hidden": pool if layers.hidden == layers.embedding else pool_hidden}

        def keep(name: str, activations: Tensor) -> None:
            for key in (key for key in wanted if wanted[key] == name):
                if key == TOKEN_DISTANCES:
                    is_first = layouts[name] == "channels_first"
                    found[key] = read_tokens(activations, is_first, request.recipe.preprocess.size)
                elif request.read and key not in pools:
                    found[key] = request.read(activations)
                else:
                    found[key] = pools.get(key, summarise)(activations, layouts[name])

        arithmetic = self._arithmetic(request)
        in_bfloat16 = (arithmetic or request.recipe.precision) == "bfloat16"
        with (
            FastOperators(self._shared.weights, arithmetic) if arithmetic else nullcontext(),
            hooking_layers(self.network, list(set(wanted.values())), len(inputs), keep),
            torch.autocast(inputs.device.type, torch.bfloat16, enabled=in_bfloat16),
            _ExactSigmoid() if in_bfloat16 and request.recipe.has_sigmoids else nullcontext(),
        ):
            output = self.network(inputs)
        for key in wanted.keys() - found.keys():
            raise ToposentryError(f"layer '{wanted[key]}' gave no tensor with a row per image; name another")
        return found | {"output": class_scores(output, request.recipe.output)}


class _ExactSigmoid(TorchFunctionMode):
    """Computes a head's sigmoids in float32. In bfloat16, every logit above 6 would give exactly 1."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.sigmoid, Tensor.sigmoid, nn.functional.sigmoid) and args and args[0].ndim <= 2:
            return args[0].float().sigmoid()
        return func(*args, **kwargs or {})


def first_weight(network: nn.Module) -> Tensor:
    """Return a tensor that has the network's device and dtype."""
    tensors = chain(network.parameters(), network.buffers())
    return next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros(()))
