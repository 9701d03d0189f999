"""Sharing one network between threads, processes and copies."""

import copy
import os
import threading
from dataclasses import dataclass, field
from itertools import chain
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from toposentry.models.backends.fast_cpu.weights import WeightCache
from toposentry.models.backends.layers import Layout


@dataclass
class SharedState:
    """The state that all backends of one network share.

    Attributes:
        lock: The lock that makes passes take turns, because a pass briefly changes the network's mode and
            hooks.
        weights: The bfloat16 and int8 copies of the weights that `FastOperators` caches.
        layouts: Which axis is the channels in each layer's activations, by input size and then by layer name.
        max_batch_size: A limit on the batch size, which is lowered when a pass runs out of memory.
    """

    lock: threading.RLock = field(default_factory=threading.RLock)
    weights: WeightCache = field(default_factory=dict)
    layouts: dict[tuple[int, int], dict[str, Layout]] = field(default_factory=dict)
    max_batch_size: int = 1 << 30


_SHARED: WeakKeyDictionary[nn.Module, SharedState] = WeakKeyDictionary()
_forking = threading.local()


def shared_state(network: nn.Module) -> SharedState:
    """Return the state that all backends of `network` share."""
    return _SHARED.setdefault(network, SharedState())


def shallow_copy(network: nn.Module) -> nn.Module:
    """Return a copy that can be changed or moved without affecting `network`.

    The copy has its own modules and parameters, but their values use the same memory as the original's.
    """
    with shared_state(network).lock:
        attributes = (value for module in network.modules() for value in vars(module).values())
        tensors = (value for value in chain(network.buffers(), attributes) if isinstance(value, Tensor))
        known = {id(tensor): tensor.detach() for tensor in tensors} | {
            id(weight): nn.Parameter(weight.detach(), weight.requires_grad) for weight in network.parameters()
        }
        return copy.deepcopy(network, known)


def _wait_for_passes() -> None:
    """Wait for every running pass before a fork, because its thread would not exist in the child."""
    # The newest lock is taken first. A network that calls another model is wrapped after that model, so this
    # is the order in which a pass takes them.
    _forking.locks = [shared.lock for shared in reversed(list(_SHARED.values()))]
    for lock in _forking.locks:
        lock.acquire()


def _allow_passes() -> None:
    """Release the locks that `_wait_for_passes` took."""
    for lock in _forking.locks:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_passes, after_in_parent=_allow_passes, after_in_child=_allow_passes)
