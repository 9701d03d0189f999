"""The backend for open_clip, timm and transformers checkpoints, whose code is known and can be sped up."""

from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn

from toposentry.compute.hardware import has_onednn
from toposentry.compute.threads import map_in_threads
from toposentry.models.backends.fast_cpu.operators import Arithmetic, FastOperators
from toposentry.models.backends.protocol import Activations, PassRequest, concatenate
from toposentry.models.backends.pytorch import TorchBackend
from toposentry.models.preprocess import Preprocess

# With fewer images per thread, it is faster to split each operation between the threads.
_MIN_IMAGES_PER_THREAD = 3


class CheckpointBackend(TorchBackend):
    """This backend speeds up a transformer on an x86 processor.

    It stores the weights in oneDNN's layout, and gives each thread its own batch. It can also use int8 for
    views, which are mildly transformed copies of an image.

    Convolutional networks, and all networks on other devices, run as in `TorchBackend`. On any device, a
    network that has a `corner` method can skip the patches outside the top left corner of its input.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.skips_patches = hasattr(network, "corner")

    @property
    def has_fast_operators(self) -> bool:
        """Whether the network is a transformer, and is on an x86 processor."""
        return not self._is_convolutional and self.device.type == "cpu" and has_onednn()

    def inference_batch_size(self, preprocess: Preprocess) -> int:
        """Return a batch size that grows with the thread count, because each thread runs its own images."""
        threads = torch.get_num_threads() if self.has_fast_operators else 1
        return self.batch_size(preprocess) * max(1, threads // 2)

    def run(self, pixels: Tensor, request: PassRequest) -> Activations:
        with torch.no_grad() if _uses_int8(request) else nullcontext():
            return super().run(pixels, request)

    def forward(self, inputs: Tensor, request: PassRequest) -> Activations:
        arithmetic: Arithmetic = "int8" if _uses_int8(request) else request.recipe.precision
        if request.corner < 1:
            inputs = cast(Any, self.network).corner(inputs, request.corner)
        with FastOperators(self._shared.weights, arithmetic) if self.has_fast_operators else nullcontext():
            return self._read_layers(inputs, request, arithmetic == "bfloat16")

    def _infer(self, pixels: Tensor, request: PassRequest, batch_size: int) -> Activations:
        """Give each thread its own images, so that threads work in their own cache and never wait."""
        infer = super()._infer
        if not self.has_fast_operators or len(pixels) < _MIN_IMAGES_PER_THREAD * torch.get_num_threads():
            return infer(pixels, request, batch_size)
        parts = map_in_threads(
            lambda rows: infer(pixels[rows.start : rows.stop], request, batch_size // 2), len(pixels)
        )
        return concatenate(parts)


def _uses_int8(request: PassRequest) -> bool:
    return request.is_view and request.recipe.int8_views and not request.needs_gradient
