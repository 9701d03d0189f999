"""Selecting the weights of a layer that training changed least, which Goibert et al. call under-optimised."""

import math
import zlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from toposentry.arrays import Integers
from toposentry.errors import ToposentryError, check_choice
from toposentry.files import PathLike
from toposentry.models.backends.layers import find_layer

InitialWeights = PathLike | Mapping[str, Tensor]
Weighted = nn.Linear | nn.Conv2d
# `change` is the score in Goibert et al.'s poster, and `growth` is the one in their code. `magnitude` needs
# no initial weights, and `random` is a baseline to compare with.
RULES = ("change", "growth", "magnitude", "random")


class Selection:
    """A selection takes the `share` of each layer's non-zero weights that score lowest under `rule`.

    `change` scores a weight W as |W - W_initial|, `growth` as |W| - |W_initial|, and `magnitude` as |W|.
    `random` samples the scores at random, from `seed`. The default rule is `change` if `initial` weights are
    given, and `magnitude` otherwise.
    """

    def __init__(
        self, share: float, rule: str | None = None, initial: InitialWeights | None = None, seed: int = 0
    ) -> None:
        self.share, self.seed = share, seed
        self.rule = rule or ("magnitude" if initial is None else "change")
        check_selection(share, rule)
        if initial is None and self.rule in RULES[:2]:
            raise ToposentryError(
                f"the selection '{rule}' needs the initial weights; give them, or use magnitude"
            )
        self._initial = {} if initial is None else _read_state_dict(initial)

    def __call__(self, name: str, layer: Weighted) -> Integers:
        """Return the selected indices into the layer's flattened weight, lowest score first."""
        weight = layer.weight.detach().cpu().float()
        if self.rule == "random":
            scores = np.random.default_rng([self.seed, zlib.crc32(name.encode())]).random(weight.numel())
        elif self.rule == "magnitude":
            scores = weight.abs().flatten().numpy()
        else:
            initial = self._initial_weight(name, weight)
            moved = (weight - initial).abs() if self.rule == "change" else weight.abs() - initial.abs()
            scores = moved.flatten().numpy()
        # A weight that is already pruned gives no edges, so it is never selected.
        nonzero = np.flatnonzero(weight.numpy())
        count = math.ceil(round(self.share * len(nonzero), 6))
        return nonzero[np.argsort(scores[nonzero], kind="stable")[:count]]

    def _initial_weight(self, name: str, weight: Tensor) -> Tensor:
        """Return the named layer's weight from before training, after checking it against `weight`."""
        key = f"{name}.weight".removeprefix(".")
        # Wrappers such as DataParallel, and the checkpoint loaders, add a prefix to the layers' names.
        matches = [known for known in self._initial if known.endswith(f".{key}") or key.endswith(f".{known}")]
        if key not in self._initial and len(matches) != 1:
            raise ToposentryError(f"the initial weights have no '{key}'; give this model's own state dict")
        initial = self._initial[key if key in self._initial else matches[0]].detach().cpu().float()
        if initial.shape != weight.shape:
            raise ToposentryError(
                f"the initial '{key}' has shape {tuple(initial.shape)} "
                f"and the model's {tuple(weight.shape)}; give this model's own state dict"
            )
        if torch.equal(initial, weight):
            raise ToposentryError(
                f"layer '{name}' equals its initial weights; give those from before training (a state dict "
                "must be copied, or training changes it too), or leave out layers that were frozen"
            )
        return initial


def check_selection(share: float, rule: str | None) -> None:
    """Raise an error unless `share` is from 0 to 1 and `rule` is None or one of `RULES`."""
    if not isinstance(share, int | float | np.floating) or not 0 <= share <= 1:
        raise ToposentryError(f"share is {share}; give a number from 0 to 1, such as 0.025")
    check_choice("selection", rule or RULES[0], RULES)


def weighted_layer(network: nn.Module, name: str) -> Weighted:
    """Return the layer called `name`, which must be a Linear or Conv2d layer."""
    if not isinstance(layer := find_layer(network, name), Weighted):
        raise ToposentryError(f"layer '{name}' is a {type(layer).__name__}; name Linear or Conv2d layers")
    return layer


def _read_state_dict(initial: InitialWeights) -> Mapping[str, Tensor]:
    """Return the tensors of a state dict or of its file. No code in the file is run."""
    content: object = initial
    if not isinstance(initial, Mapping):
        if not isinstance(initial, str | Path) or not (path := Path(initial).expanduser()).is_file():
            raise ToposentryError(f"the initial weights '{initial}' are no file; give a file or a state dict")
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises many types, with messages that urge an unsafe load.
            raise ToposentryError(
                f"cannot read {initial} as weights alone; give a .safetensors file, or torch.save's file of "
                "a state dict"
            ) from error
    if isinstance(content, Mapping):
        # Training scripts often save the state dict beside the optimiser's.
        content = content.get("state_dict", content.get("model_state_dict", content.get("model", content)))
    if not isinstance(content, Mapping):
        raise ToposentryError(f"the initial weights are a {type(content).__name__}; give a state dict")
    return {str(name): values for name, values in content.items() if isinstance(values, Tensor)}
