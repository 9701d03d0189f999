"""The backend for open_clip, timm and transformers checkpoints, whose code is known and can be sped up."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from toposentry.compute.threads import map_in_threads
from toposentry.models.backends.fast_cpu.weights import Arithmetic
from toposentry.models.backends.protocol import Activations, PassRequest, concatenate
from toposentry.models.backends.pytorch import TorchBackend
from toposentry.models.preprocess import Preprocess

# With fewer images per thread, it is faster to split each operation between the threads.
_MIN_IMAGES_PER_THREAD = 3


class CheckpointBackend(TorchBackend):
    """This backend speeds up a transformer on an x86 processor.

    It stores the weights in oneDNN's layout, and gives each thread its own batch.

    Convolutional networks, and all networks on other devices, run as in `TorchBackend`. On any device, a
    network that has a `corner` method can skip the patches outside the top left corner of its input.
    """

    def __init__(self, network: nn.Module) -> None:
        super().__init__(network)
        self.skips_patches = hasattr(network, "corner")

    @property
    def has_fast_operators(self) -> bool:
        """Whether the network is a transformer, and is on an x86 processor."""
        return not self._is_convolutional and self.has_int8

    def inference_batch_size(self, preprocess: Preprocess) -> int:
        """Return a batch size that grows with the thread count, because each thread runs its own images."""
        threads = torch.get_num_threads() if self.has_fast_operators else 1
        return self.batch_size(preprocess) * max(1, threads // 2)

    def forward(self, inputs: Tensor, request: PassRequest) -> Activations:
        if request.corner < 1:
            inputs = cast(Any, self.network).corner(inputs, request.corner)
        return self._read_layers(inputs, request)

    def _arithmetic(self, request: PassRequest) -> Arithmetic | None:
        return super()._arithmetic(request) or (request.recipe.precision if self.has_fast_operators else None)

    def _infer(self, pixels: Tensor, request: PassRequest, batch_size: int) -> Activations:
        """Give each thread its own images, so that threads work in their own cache and never wait."""
        infer = super()._infer
        if not self.has_fast_operators or len(pixels) < _MIN_IMAGES_PER_THREAD * torch.get_num_threads():
            return infer(pixels, request, batch_size)
        parts = map_in_threads(
            lambda rows: infer(pixels[rows.start : rows.stop], request, batch_size // 2), len(pixels)
        )
        return concatenate(parts)
