"""Time and peak memory of a piece of work, alone or beside a peer's."""

import ctypes
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

Work = Callable[[], object]
# The peers' environment imports this file too, and cannot import `tiny`.
IS_TINY = "TOPOSENTRY_TINY" in os.environ
# Holds torch, oneDNN and MKL to the instructions of a processor without bfloat16.
AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}


@dataclass(frozen=True)
class Pair:
    """Each side is a list of the steps of one job. The sides take turns, so both meet the same machine.

    A pair with a `headline` also gets a row of that name in the README.
    """

    title: str
    peer: Work | list[Work]
    own: Work | list[Work]
    target: float | None = None
    rounds: int = 1
    headline: str | None = None


@dataclass
class WorkerCosts:
    """The seconds spent on starting the peers' process and on talking to it, and its own peak memory."""

    overhead: float = 0.0
    megabytes: float = 0.0


WORKER = WorkerCosts()
MISSED: list[str] = []


def seconds(work: Work) -> float:
    start, WORKER.overhead = time.perf_counter(), 0.0
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start - WORKER.overhead


def _megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def with_memory(work: Work) -> tuple[float, float]:
    """The seconds, and the most megabytes held beyond those at the start. Linux only."""
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before, WORKER.megabytes = _megabytes("VmRSS"), 0.0
    return seconds(work), max(_megabytes("VmHWM") - before, WORKER.megabytes)


def median_seconds(work: Work, budget: float = 1.0) -> float:
    times: list[float] = []
    while not times or (sum(times) < budget and not IS_TINY):
        times.append(seconds(work))
    return float(np.median(times))


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def heading(*cells: str) -> str:
    return f"{row(*cells)}\n{row(*['---'] * len(cells))}"


def duration(taken: float) -> str:
    return f"{taken:.1f} s" if taken >= 1 else f"{1000 * taken:.{0 if taken >= 0.02 else 1}f} ms"


def take_turns(pair: Pair) -> tuple[list[float], list[float]]:
    """Each side's seconds, and its memory. A short job is repeated, and its median counts."""
    sides = [side if isinstance(side, list) else [side] for side in (pair.peer, pair.own)]
    steps = sorted(
        ((number + 0.5) / len(side), which, step)
        for which, side in enumerate(sides)
        for number, step in enumerate(side)
    )
    times, memories = [0.0, 0.0], [0.0, 0.0]
    for _, which, step in steps * pair.rounds:
        taken, memory = with_memory(step)
        times[which], memories[which] = times[which] + taken / pair.rounds, max(memories[which], memory)
    if len(steps) == 2 and sum(times) < 3 and not IS_TINY:
        rounds = [[median_seconds(side[0], 0.3) for side in sides] for _ in range(3)]
        times = np.median(rounds, axis=0).tolist()
    elif len(steps) == 2 and times[1] < 0.5:
        # Just after a long job, the peer's threads still spin, and would slow a single short run.
        times[1] = median_seconds(sides[1][0])
    return times, memories
