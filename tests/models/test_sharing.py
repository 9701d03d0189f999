import copy
import os
import pickle
import runpy
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

from helpers import noise_images, tiny_network
from toposentry import Sentry, wrap
from toposentry.models.backends.fast_cpu import elementwise
from toposentry.models.backends.sharing import shared_state
from toposentry.topology import spanning_tree

IMAGE = noise_images(1, seed=1)[0]
forks = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


class Pause(nn.Module):
    """Holds up the first pass that a thread other than the main one makes, until it is released."""

    reached, released = threading.Event(), threading.Event()

    def forward(self, pixels):
        if threading.current_thread() is not threading.main_thread() and not self.reached.is_set():
            self.reached.set()
            assert self.released.wait(60)
        return pixels


class ReleasingLock(type(threading.RLock())):
    def acquire(self):
        if not super().acquire(blocking=False):
            Pause.released.set()
            super().acquire()

    __enter__ = acquire


@pytest.fixture(scope="module")
def sentry():
    model = wrap(tiny_network().insert(0, Pause()), size=16, mean=0.5, std=0.25, precision="float32")
    return Sentry(model).fit(noise_images(110))


@contextmanager
def in_another_threads_pass(sentry):
    """The pass goes on only when the main thread waits for it, or has finished without waiting."""
    Pause.reached.clear()
    Pause.released.clear()
    shared_state(sentry.model.network).lock = ReleasingLock()
    (thread := threading.Thread(target=sentry.check, args=[IMAGE])).start()
    assert Pause.reached.wait(30)
    try:
        yield
    finally:
        Pause.released.set()
        thread.join()


def holds_in_a_child(claim):
    if (child := os.fork()) == 0:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(20)
        try:
            os._exit(0 if claim() else 1)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_sentry_can_be_copied_even_during_a_check(sentry, clone):
    with in_another_threads_pass(sentry):
        other = clone(sentry)
    expected = sentry.check(IMAGE)
    assert other.check(IMAGE) == expected
    assert all(part.training and not part._forward_hooks for part in other.model.network.modules())
    other.model.network[-1].weight.data.zero_()
    assert sentry.check(IMAGE) == expected


@forks
def test_a_child_forked_during_a_check_can_check(sentry):
    expected = sentry.check(IMAGE)
    with in_another_threads_pass(sentry):
        assert holds_in_a_child(lambda: sentry.model.network.training and sentry.check(IMAGE) == expected)


@forks
def test_a_child_can_use_several_threads_after_its_parent_has():
    before, values = torch.get_num_threads(), torch.zeros(1 << 20)
    torch.set_num_threads(2)
    try:
        assert values.exp().sum() == len(values)
        assert holds_in_a_child(lambda: values.exp().sum() == len(values))
    finally:
        torch.set_num_threads(before)


def test_loops_compile_where_no_cache_can_be_written(monkeypatch):
    def refuse(*_):
        raise PermissionError("read-only file system")

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", refuse)
    runpy.run_path(spanning_tree.__file__)
    exp = runpy.run_path(elementwise.__file__)["exp"]
    assert exp(np.float32(1)) == pytest.approx(np.e, rel=1e-3)
