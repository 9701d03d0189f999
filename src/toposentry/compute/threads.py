"""Spreading work that releases the GIL over torch's number of threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from threadpoolctl import ThreadpoolController

_OMP_PAUSE_SOFT = 1


def map_in_threads[Result](work: Callable[[range], Result], count: int) -> list[Result]:
    """Split `range(count)` into one consecutive part per thread, and return `work(part)` for each.

    The number of threads is PyTorch's. Inside `work`, PyTorch's operations run on the calling thread alone.
    """
    threads = max(1, min(count, torch.get_num_threads()))
    if threads == 1:
        return [work(range(count))]

    def run_single_threaded(part: range) -> Result:
        # A thread's first call into torch sets its thread count. That must happen before the limit is set.
        torch.get_num_threads()
        # Unlike `torch.set_num_threads`, OpenMP's limit applies to the calling thread only.
        with _openmp().limit(limits=1):
            return work(part)

    first, *parts = (range(part * count // threads, (part + 1) * count // threads) for part in range(threads))
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(run_single_threaded, parts)
        return [run_single_threaded(first), *others]


@cache
def _openmp() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="openmp")


def _stop_openmp_workers() -> None:
    """Stop GNU OpenMP's worker threads before a fork. It starts new ones when it needs them.

    A forked child has none of the workers, and would otherwise wait for them for ever.
    """
    for library in _openmp().select(prefix="libgomp").lib_controllers:
        library.dynlib.omp_pause_resource_all(_OMP_PAUSE_SOFT)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_openmp_workers)
