"""Spreading work that releases the GIL over torch's number of threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

_SOFT_PAUSE = 1


def map_in_threads[Result](work: Callable[[range], Result], count: int) -> list[Result]:
    """`work` on consecutive parts of range(count), one a thread. Within each, torch keeps to that thread."""
    threads = max(1, min(count, torch.get_num_threads()))
    if threads == 1:
        return [work(range(count))]

    def alone(part: range) -> Result:
        # A thread's first call into torch sets its number of threads, and would undo the limit.
        torch.get_num_threads()
        # Unlike torch's own setting, OpenMP's holds for the calling thread only.
        with _openmp().limit(limits=1):
            return work(part)

    own, *parts = (range(part * count // threads, (part + 1) * count // threads) for part in range(threads))
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(alone, parts)
        return [alone(own), *others]


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _dismiss_workers() -> None:
    """GNU OpenMP would wait for ever for its workers in a forked child. It starts new ones when needed."""
    for library in _openmp().select(prefix="libgomp").lib_controllers:
        library.dynlib.omp_pause_resource_all(_SOFT_PAUSE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_dismiss_workers)
