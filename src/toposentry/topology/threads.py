"""Spreading compiled loops, which release the GIL, over torch's number of threads."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def in_parts(work: Callable[[range], _Result], count: int) -> list[_Result]:
    """`work` on consecutive parts of range(count), one a thread."""
    threads = max(1, min(count, torch.get_num_threads()))
    if threads == 1:
        return [work(range(count))]
    own, *parts = (range(part * count // threads, (part + 1) * count // threads) for part in range(threads))
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(work, parts)
        return [work(own), *others]
