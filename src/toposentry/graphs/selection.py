"""Choosing a layer's under-optimised weights (Goibert et al.)."""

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
# The poster's score, that of its authors' code, one that needs no initial weights, and the control.
RULES = ("change", "growth", "magnitude", "random")


class Selection:
    """Takes the `share` of each layer's non-zero weights that score lowest under `rule`.

    `change` scores |W - W_initial|, `growth` |W| - |W_initial|, `magnitude` |W|, and `random` by `seed`.
    Without a rule it is `change` given `initial` weights, and otherwise `magnitude`.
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
        self._initial = {} if initial is None else _read(initial)

    def __call__(self, name: str, layer: Weighted) -> Integers:
        """Places in the layer's flattened weight, lowest score first."""
        weight = layer.weight.detach().cpu().float()
        if self.rule == "random":
            scores = np.random.default_rng([self.seed, zlib.crc32(name.encode())]).random(weight.numel())
        elif self.rule == "magnitude":
            scores = weight.abs().flatten().numpy()
        else:
            start = self._start(name, weight)
            moved = (weight - start).abs() if self.rule == "change" else weight.abs() - start.abs()
            scores = moved.flatten().numpy()
        # A weight that is already pruned has no edges to give.
        present = np.flatnonzero(weight.numpy())
        count = math.ceil(round(self.share * len(present), 6))
        return present[np.argsort(scores[present], kind="stable")[:count]]

    def _start(self, name: str, weight: Tensor) -> Tensor:
        key = f"{name}.weight".removeprefix(".")
        # Wrappers such as DataParallel, and a loader's own, add to the front of the names.
        close = [known for known in self._initial if known.endswith(f".{key}") or key.endswith(f".{known}")]
        if key not in self._initial and len(close) != 1:
            raise ToposentryError(f"the initial weights have no '{key}'; give this model's own state dict")
        start = self._initial[key if key in self._initial else close[0]].detach().cpu().float()
        if start.shape != weight.shape:
            raise ToposentryError(
                f"the initial '{key}' has shape {tuple(start.shape)} and the model's {tuple(weight.shape)}; "
                "give this model's own state dict"
            )
        if torch.equal(start, weight):
            raise ToposentryError(
                f"layer '{name}' equals its initial weights; give those from before training (a state dict "
                "must be copied, or training changes it too), or leave out layers that were frozen"
            )
        return start


def check_selection(share: float, rule: str | None) -> None:
    if not isinstance(share, int | float | np.floating) or not 0 <= share <= 1:
        raise ToposentryError(f"share is {share}; give a number from 0 to 1, such as 0.025")
    check_choice("selection", rule or RULES[0], RULES)


def weighted_layer(network: nn.Module, name: str) -> Weighted:
    if not isinstance(layer := find_layer(network, name), Weighted):
        raise ToposentryError(f"layer '{name}' is a {type(layer).__name__}; name Linear or Conv2d layers")
    return layer


def _read(initial: InitialWeights) -> Mapping[str, Tensor]:
    content: object = initial
    if not isinstance(initial, Mapping):
        if not isinstance(initial, str | Path) or not (path := Path(initial).expanduser()).is_file():
            raise ToposentryError(f"the initial weights '{initial}' are no file; give a file or a state dict")
        try:
            content = torch.load(path, map_location="cpu", weights_only=True)
        except Exception as error:  # The unpickler raises many types. Its advice is to load unsafely.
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
