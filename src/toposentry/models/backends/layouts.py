"""Learning how a network lays out its activations, from the operations that it really performs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toposentry.models.backends.layers import Layout, watching

# The axis that each operation treats as the channels.
_WEIGHTED = {functional.linear: -1, functional.conv2d: 1, functional.conv1d: 1}
_NORMS = {functional.layer_norm: -1, functional.batch_norm: 1, functional.group_norm: 1}
_MAX_EXTRA_TOKENS = 8


@dataclass(frozen=True)
class Step:
    """One operation: the (n, channels) means of what it received and of what it made."""

    received: Tensor
    made: Tensor
    is_weighted: bool


class Recorder(TorchFunctionMode):
    """Notes each linear, convolutional and normalising operation of a pass over `images` images.

    `grids` holds the height and width of each convolution's output.
    """

    def __init__(self, images: int) -> None:
        super().__init__()
        self._images = images
        self.steps: list[Step] = []
        self.grids: set[tuple[int, ...]] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        axis = (_WEIGHTED | _NORMS).get(func)
        if axis is not None and args and result.ndim > 1 and len(result) == self._images:
            self.steps.append(Step(_means(args[0], axis), _means(result, axis), func in _WEIGHTED))
            if func is functional.conv2d:
                self.grids.add(tuple(result.shape[2:]))
        return result


@torch.no_grad()
def find_layouts(network: nn.Module, probe: Tensor, names: Sequence[str]) -> dict[str, Layout]:
    """The layout of each named layer that gives a feature map or a sequence of tokens.

    Sizes cannot tell the channels from the rows. But an operation such as a convolution defines its channel
    axis, and a layer's activations are close to what some nearby operation makes or receives. The channels
    are therefore on the axis along which the layer's means are most like those of an operation.
    """
    seen: dict[str, tuple[torch.Size, Tensor, Tensor]] = {}

    def keep(name: str, activations: Tensor) -> None:
        if activations.ndim in (3, 4):
            seen[name] = activations.shape, _means(activations, 1), _means(activations, -1)

    with watching(network, list(names), len(probe), keep), Recorder(len(probe)) as recorder:
        network(probe)
    known = [means for step in recorder.steps for means in (step.received, step.made)]

    # Later stages may halve the grid of patches.
    grids = {
        math.prod(math.ceil(side / 2**stage) for side in grid)
        for grid in recorder.grids
        for stage in range(5)
    }

    def layout(shape: torch.Size, *means: Tensor) -> Layout:
        first, last = (_distance(each, known) for each in means)
        if len(shape) == 4:
            return "channels_last" if last < first else "channels_first"
        # A mixer's linear layers run along the tokens too, so the count of patches is asked first.
        if first < last and (shape[1] not in grids or shape[2] in grids):
            return "channels_first"
        has_token = shape[1] not in grids and _has_class_token(shape[1], recorder.grids)
        return "class_token" if has_token else "channels_last"

    return {name: layout(*seen[name]) if name in seen else "channels_first" for name in names}


def _means(activations: Tensor, axis: int) -> Tensor:
    moved = activations.detach().movedim(axis, 1).float()
    return moved.reshape(*moved.shape[:2], -1).mean(dim=2).cpu()


def _distance(means: Tensor, known: list[Tensor]) -> float:
    """To the nearest `known` means of the same width, relative to how much the channels differ."""
    gaps = [float((means - other).norm()) for other in known if other.shape == means.shape]
    spread = float((means - means.mean(dim=1, keepdim=True)).norm())
    return min(gaps, default=math.inf) / (spread + 1e-12)


def _has_class_token(tokens: int, grids: set[tuple[int, ...]]) -> bool:
    """Whether there are a few more tokens than patches."""
    has_extra = any(0 < tokens - math.prod(grid) <= _MAX_EXTRA_TOKENS for grid in grids)
    # Without a convolution to count the patches by, they are taken to form a square.
    return has_extra or math.isqrt(tokens) ** 2 != tokens
