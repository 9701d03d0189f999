"""Finding layers in an unmodified module, and reading their activations during a forward pass.

A weighted layer is a Linear or Conv2d layer. A block is a repeated unit, such as a residual block.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from toposentry.errors import ToposentryError
from toposentry.models.backends.tokens import has_tokens
from toposentry.models.recipe import Layers

# A layout says which axis holds a layer's channels. A sequence of tokens has them last, and has the layout
# `class_token` if it begins with one.
Layout = Literal["channels_first", "channels_last", "class_token"]
# A layer's name with this suffix means the layer's input, and not its output.
INPUT = ":input"
_CONTAINERS = (nn.Sequential, nn.ModuleList)
_MAX_STAGES = 6
_MIN_CHANNELS = 32
# Tokens are read at most this far into the network. In its last block they all describe the main object.
_TOKEN_DEPTH = 0.85
_MAX_STAGE_VALUES = 2_048


@contextmanager
def eval_mode(network: object) -> Iterator[None]:
    """Put `network`, if it is a module, in evaluation mode. Afterwards each part gets its own mode back."""
    modules = network.modules() if isinstance(network, nn.Module) else ()
    training = [module for module in modules if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


@contextmanager
def hooking_layers(
    network: nn.Module, names: list[str], batch_size: int, record: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """Call `record(name, tensor)` whenever this thread runs one of the named layers.

    The tensor is the layer's output, or its input if the name ends with `INPUT`. A tensor whose first axis is
    not `batch_size` long is ignored.
    """
    thread = threading.get_ident()

    def hook(name: str, _: nn.Module, inputs: tuple[Any, ...], output: Any = None) -> None:
        if threading.get_ident() != thread:
            return
        tensor = first_tensor(inputs if name.endswith(INPUT) else output)
        if tensor is not None and tensor.ndim > 1 and len(tensor) == batch_size:
            record(name, tensor)

    with ExitStack() as hooks:
        for name in names:
            layer = find_layer(network, name.removesuffix(INPUT))
            add = layer.register_forward_pre_hook if name.endswith(INPUT) else layer.register_forward_hook
            hooks.enter_context(add(partial(hook, name)))
        yield


def first_tensor(value: Any) -> Tensor | None:
    """Return the main tensor of a layer's result: the first item, or `logits` in a dict that has it."""
    if isinstance(value, dict):
        value = value.get("logits", next(iter(value.values()), None))
    elif isinstance(value, tuple | list) and value:
        value = value[0]
    return value if isinstance(value, Tensor) else None


def pool(activations: Tensor, layout: Layout) -> Tensor:
    """Return one float32 vector per image: each channel's mean over all positions, or the class token."""
    if layout == "class_token":
        activations = activations[:, 0]
    elif activations.ndim == 3:
        return activations.mean(1 if layout == "channels_last" else 2, dtype=torch.float32)
    elif activations.ndim > 3:
        return _channels_first(activations, layout).mean((2, 3), dtype=torch.float32).flatten(1)
    # The result is a copy, because an in-place activation function may come next.
    return activations.to(torch.float32, copy=True)


def pool_hidden(activations: Tensor, layout: Layout) -> Tensor:
    """Pool as `pool` does, but flatten a small feature map whose few channel means would say little."""
    has_few_channels = activations.ndim == 4 and _channels_first(activations, layout).shape[1] < _MIN_CHANNELS
    is_kept = has_few_channels and activations[0].numel() <= _MAX_STAGE_VALUES
    return pool(activations.flatten(1) if is_kept else activations, layout)


def summarise(activations: Tensor, layout: Layout = "channels_first") -> Tensor:
    """Pool as `pool` does, but average a feature map down to a grid, with about 2,000 values in all."""
    if activations.ndim != 4:
        return pool(activations, layout)
    maps = _channels_first(activations, layout).float()
    side = max(1, math.isqrt(_MAX_STAGE_VALUES // maps.shape[1]))
    grid = min(side, maps.shape[2]), min(side, maps.shape[3])
    # Apple's GPUs pool only to a grid that divides the map.
    return adaptive_avg_pool2d(maps.cpu() if maps.is_mps else maps, grid).flatten(1).to(maps.device)


def _channels_first(maps: Tensor, layout: Layout) -> Tensor:
    return maps.movedim(3, 1) if layout == "channels_last" else maps


def find_layers(network: nn.Module, probe: Tensor, embedding: str | None, hidden: str | None) -> Layers:
    """Choose the `embedding` and `hidden` layers, where they are None, by running `network` on `probe`.

    The embedding is the input of the last Linear or Conv2d layer. The hidden layer is the block a third of
    the way in or, in a network without repeated blocks, the weighted layer there. With three or more weighted
    layers it is never the first, whose output is linear in the pixels. The layer for `tokens` is a late
    stage.
    """
    weighted, stages, with_tokens = _survey(network, probe)
    tokens = next((name for name in late_first(stages) if name in with_tokens), "")
    if embedding is not None and hidden is not None:
        return Layers(embedding, hidden, tokens)
    if not weighted:
        raise ToposentryError("found no Linear or Conv2d layer; name the layers with embedding and hidden")
    return Layers(
        weighted[-1] + INPUT if embedding is None else embedding,
        a_third_in(stages, are_blocks=stages != weighted) if hidden is None else hidden,
        tokens,
    )


def a_third_in(stages: list[str], *, are_blocks: bool) -> str:
    """Return the stage a third of the way in, but never the first of three or more weighted layers."""
    return stages[max(0, round(len(stages) / 3) - 1, int(not are_blocks and len(stages) > 2))]


def late_first(stages: list[str]) -> list[str]:
    """Return the stages that tokens may be read from, with the preferred one first."""
    return stages[: round(_TOKEN_DEPTH * len(stages))][::-1]


def find_stages(network: nn.Module, probe: Tensor) -> tuple[str, ...]:
    """Return the names of up to six blocks or weighted layers, evenly spaced and ending with the last."""
    stages = _survey(network, probe)[1]
    count = min(len(stages), _MAX_STAGES)
    return tuple(stages[(index + 1) * len(stages) // count - 1] for index in range(count))


def _survey(network: nn.Module, probe: Tensor) -> tuple[list[str], list[str], set[str]]:
    """Return the names of the Linear and Conv2d layers, and of the stages, in the order that they run.

    The stages are the network's blocks if it has at least three, and otherwise those same weighted layers.
    The third result holds the layers that give a grid of tokens.
    """
    modules = {name: module for name, module in network.named_modules() if name}
    ran, size = dict[str, bool](), (probe.shape[2], probe.shape[3])

    def record(name: str, activations: Tensor) -> None:
        ran[name] = has_tokens(activations, size)

    with torch.no_grad(), eval_mode(network), hooking_layers(network, list(modules), len(probe), record):
        network(probe)
    weighted = [name for name in ran if isinstance(modules[name], nn.Linear | nn.Conv2d)]
    blocks = _blocks(network, list(ran))
    return weighted, blocks if len(blocks) >= 3 else weighted, {name for name in ran if ran[name]}


def _blocks(network: nn.Module, names: list[str]) -> list[str]:
    """Return the `names` that are blocks, leaving out any block that contains another.

    A block is a member of a Sequential or ModuleList that has several weighted layers and is no container
    itself.
    """

    def is_block(name: str) -> bool:
        module, parent = network.get_submodule(name), network.get_submodule(name.rpartition(".")[0])
        weighted = sum(isinstance(part, nn.Linear | nn.Conv2d) for part in module.modules())
        return isinstance(parent, _CONTAINERS) and not isinstance(module, _CONTAINERS) and weighted > 1

    blocks = [name for name in names if is_block(name)]
    return [name for name in blocks if not any(other.startswith(f"{name}.") for other in blocks)]


def find_layer(network: nn.Module, name: str) -> nn.Module:
    """Return the submodule called `name`, or raise an error that suggests similar names."""
    try:
        return network.get_submodule(name)
    except AttributeError:
        names = [name for name, _ in network.named_modules() if name]
        close = ", ".join(get_close_matches(name, names, n=5, cutoff=0))
        raise ToposentryError(f"the model has no layer '{name}'; the closest names are {close}") from None
