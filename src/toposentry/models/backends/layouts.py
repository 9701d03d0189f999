"""Finding the channel axis of a layer's activations, from the operations that the network performs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toposentry.models.backends.layers import Layout, hooking_layers
from toposentry.models.backends.tokens import MAX_EXTRA_TOKENS

# These give the axis that each operation treats as the channels.
_WEIGHTED = {functional.linear: -1, functional.conv2d: 1, functional.conv1d: 1}
_NORMS = {functional.layer_norm: -1, functional.batch_norm: 1, functional.group_norm: 1}


@dataclass(frozen=True)
class Operation:
    """One recorded operation, with the per-channel means of its input and output as (N, channels) tensors.

    `is_weighted` is true for a linear or convolutional operation, and false for a normalisation.
    """

    input_means: Tensor
    output_means: Tensor
    is_weighted: bool

    @classmethod
    def of(cls, inputs: Tensor, outputs: Tensor, axis: int, is_weighted: bool) -> Self:
        """Return the operation that turned `inputs` into `outputs`, with the channels along `axis`."""
        return cls(_channel_means(inputs, axis), _channel_means(outputs, axis), is_weighted)


class OperationRecorder(TorchFunctionMode):
    """A context manager that records the linear, convolution and normalisation calls of a forward pass.

    Each call is appended to `operations`, with the per-channel means of its input and output. A call is
    ignored unless its output has one row for each of the `batch_size` images. `grids` is the set of the
    (height, width) sizes of the 2D convolutions' outputs.
    """

    def __init__(self, batch_size: int) -> None:
        super().__init__()
        self._batch_size = batch_size
        self.operations: list[Operation] = []
        self.grids: set[tuple[int, ...]] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        axis = (_WEIGHTED | _NORMS).get(func)
        if axis is not None and args and result.ndim > 1 and len(result) == self._batch_size:
            self.operations.append(Operation.of(args[0], result, axis, func in _WEIGHTED))
            if func is functional.conv2d:
                self.grids.add(tuple(result.shape[2:]))
        return result


@torch.no_grad()
def find_layouts(network: nn.Module, probe: Tensor, names: Sequence[str]) -> dict[str, Layout]:
    """Return the channel axis of each named layer's activations, by running `network` on `probe`."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, activations: Tensor) -> None:
        # An in-place activation function may come next.
        seen[name] = activations.clone()

    with hooking_layers(network, list(names), len(probe), keep), OperationRecorder(len(probe)) as recorder:
        network(probe)
    layouts = {name: choose_layout(seen[name], recorder.operations, recorder.grids) for name in seen}
    return {name: layouts.get(name, "channels_first") for name in names}


def choose_layout(activations: Tensor, operations: list[Operation], grids: set[tuple[int, ...]]) -> Layout:
    """Return which axis of `activations` is the channels. `grids` holds the sizes of the feature maps.

    A shape alone does not show which axis holds the channels. An operation such as a convolution does define
    its channel axis, and a layer's activations are close to the input or output of some nearby operation. So
    the channel axis is the one along which the layer's means best match those of one of the `operations`.
    """
    if activations.ndim not in (3, 4):
        return "channels_first"
    known = [means for op in operations for means in (op.input_means, op.output_means)]
    first, last = (_distance(_channel_means(activations, axis), known) for axis in (1, -1))
    if len(shape := activations.shape) == 4:
        return "channels_last" if last < first else "channels_first"
    # Each later stage of a network may halve the grid of patches.
    halved = ([math.ceil(side / 2**stage) for side in grid] for grid in grids for stage in range(5))
    patch_counts = set(map(math.prod, halved))
    # An MLP-Mixer's linear layers also run along the tokens, so an axis that is as long as the number of
    # patches is not taken for the channels.
    if first < last and (shape[1] not in patch_counts or shape[2] in patch_counts):
        return "channels_first"
    has_token = shape[1] not in patch_counts and _has_class_token(shape[1], grids)
    return "class_token" if has_token else "channels_last"


def _channel_means(activations: Tensor, axis: int) -> Tensor:
    """Return the (N, channels) means of `activations`, taking `axis` as the channels."""
    moved = activations.detach().movedim(axis, 1).float()
    return moved.reshape(*moved.shape[:2], -1).mean(dim=2).cpu()


def _distance(means: Tensor, known: list[Tensor]) -> float:
    """Return the distance to the nearest `known` means of equal shape, divided by the channels' spread."""
    gaps = [float((means - other).norm()) for other in known if other.shape == means.shape]
    spread = float((means - means.mean(dim=1, keepdim=True)).norm())
    return min(gaps, default=math.inf) / (spread + 1e-12)


def _has_class_token(tokens: int, grids: set[tuple[int, ...]]) -> bool:
    """Return whether a sequence has a few more `tokens` than the image has patches."""
    has_extra = any(0 < tokens - math.prod(grid) <= MAX_EXTRA_TOKENS for grid in grids)
    # If no convolution shows the number of patches, the patches are assumed to form a square.
    return has_extra or math.isqrt(tokens) ** 2 != tokens
