"""Removing under-optimised edges from a network."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.utils.prune import custom_from_mask

from toposentry.errors import ToposentryError
from toposentry.graphs.selection import InitialWeights, Selection, Weighted, weighted_layer


def prune(
    module: nn.Module,
    share: float,
    *,
    select: str | None = None,
    initial: InitialWeights | None = None,
    layers: Sequence[str] | None = None,
    seed: int = 0,
) -> nn.Module:
    """Mask, in place, the `share` of each layer's remaining weights that score lowest. Returns `module`.

    `select` is `change` (the default given `initial` weights), `growth`, `magnitude` (the default without) or
    `random`. `layers` defaults to every Linear and Conv2d layer. The masks are those of
    `torch.nn.utils.prune`: they hold through further training, and its `remove` makes them permanent.
    """
    if not isinstance(module, nn.Module):
        raise ToposentryError(
            f"cannot prune a {type(module).__name__}; give a torch.nn.Module, or model.network"
        )
    selection = Selection(share, select, initial, seed)
    if layers is None:
        # Attention reads this layer's weight without calling it, and a call is what applies the mask.
        unrun = {part.out_proj for part in module.modules() if isinstance(part, nn.MultiheadAttention)}
        layers = [
            name for name, part in module.named_modules() if isinstance(part, Weighted) and part not in unrun
        ]
    chosen = {
        name: weighted_layer(module, name) for name in ([layers] if isinstance(layers, str) else layers)
    }
    # All are chosen first, so that a mistake leaves the module as it was.
    removed = {name: selection(name, layer) for name, layer in chosen.items()}
    for name, layer in chosen.items():
        mask = torch.ones(layer.weight.shape, device=layer.weight.device)
        mask.view(-1)[removed[name]] = 0
        custom_from_mask(layer, "weight", mask)
    return module
