"""Pruning the weights that training changed least, which Goibert et al. call under-optimised edges."""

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
    """Mask each layer's least changed or smallest weights, in place.

    The masks are those of `torch.nn.utils.prune`. They stay in force during further training, and
    `torch.nn.utils.prune.remove` makes them permanent.

    Args:
        module: The network to prune. For a `Model`, give `model.network`.
        share: The fraction of each layer's non-zero weights to mask, from 0 to 1.
        select: How a weight W is scored. `change` is |W - W_initial|, `growth` is |W| - |W_initial|,
            `magnitude` is |W|, and `random` gives random scores, as a baseline. The lowest scores are masked.
            The default is `change` if `initial` is given, and `magnitude` otherwise.
        initial: The weights from before training, as a state dict or the path of one.
        layers: The names of the Linear or Conv2d layers to prune. The default is all of them, except the
            output projection of a `MultiheadAttention`.
        seed: The seed for `random`.

    Returns:
        The same `module`.

    Example:
        >>> layer = prune(nn.Linear(10, 10), 0.25)
        >>> int((layer.weight == 0).sum())
        25
    """
    if not isinstance(module, nn.Module):
        raise ToposentryError(
            f"cannot prune a {type(module).__name__}; give a torch.nn.Module, or model.network"
        )
    selection = Selection(share, select, initial, seed)
    if layers is None:
        # A mask is applied when its layer is called. Attention reads the weight of `out_proj` without calling
        # it, so that layer cannot be pruned.
        modules = dict(module.named_modules())
        skipped = {part.out_proj for part in modules.values() if isinstance(part, nn.MultiheadAttention)}
        layers = [name for name, one in modules.items() if isinstance(one, Weighted) and one not in skipped]
    names = [layers] if isinstance(layers, str) else layers
    chosen = {name: weighted_layer(module, name) for name in names}
    # Every layer's weights are selected before any is masked, so that an error leaves the module unchanged.
    removed = {name: selection(name, layer) for name, layer in chosen.items()}
    for name, layer in chosen.items():
        mask = torch.ones(layer.weight.shape, device=layer.weight.device)
        mask.view(-1)[removed[name]] = 0
        custom_from_mask(layer, "weight", mask)
    return module
