"""Sharing one network between threads, processes and copies."""

import copy
import os
import threading
from dataclasses import dataclass, field
from itertools import chain
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from toposentry.models.backends.fast_cpu.operators import Weights
from toposentry.models.backends.layers import Layout


@dataclass
class Shared:
    """What all wrappers of one network have in common.

    A pass changes the network's mode and hooks for a moment, so passes take turns under the `lock`. `layouts`
    is keyed by input size and layer name. `max_images` is set once a larger pass has run out of memory.
    """

    lock: threading.RLock = field(default_factory=threading.RLock)
    weights: Weights = field(default_factory=dict)
    layouts: dict[tuple[int, int], dict[str, Layout]] = field(default_factory=dict)
    max_images: int = 1 << 30


_SHARED: WeakKeyDictionary[nn.Module, Shared] = WeakKeyDictionary()
_forking = threading.local()


def shared_by(network: nn.Module) -> Shared:
    return _SHARED.setdefault(network, Shared())


def shallow_copy(network: nn.Module) -> nn.Module:
    """A copy that can be changed or moved without touching `network`. It uses the same weights in memory."""
    with shared_by(network).lock:
        attributes = (value for module in network.modules() for value in vars(module).values())
        tensors = (value for value in chain(network.buffers(), attributes) if isinstance(value, Tensor))
        known = {id(tensor): tensor.detach() for tensor in tensors} | {
            id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in network.parameters()
        }
        return copy.deepcopy(network, known)


def _wait_for_passes() -> None:
    """A child has none of the other threads, so a pass that one of them had begun would never end there."""
    # The newest comes first, since a network that calls another model is wrapped after that model.
    _forking.locks = [shared.lock for shared in reversed(list(_SHARED.values()))]
    for lock in _forking.locks:
        lock.acquire()


def _allow_passes() -> None:
    for lock in _forking.locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_passes, after_in_parent=_allow_passes, after_in_child=_allow_passes)
