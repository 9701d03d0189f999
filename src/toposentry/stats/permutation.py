"""The one permutation engine behind every two-sample test."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Floats, Integers
from toposentry.errors import ToposentryError

PERMUTATIONS = 999
_ENTRIES_AT_ONCE = 1 << 23


@dataclass(frozen=True)
class TwoSampleTest:
    """`null` holds the statistic under each permutation."""

    statistic: float
    p_value: float
    null: Floats = field(repr=False, compare=False)


def permutation_test(
    statistics: Callable[[Tensor], Tensor], size: int, *, permutations: int, seed: int, rounding: float = 0.0
) -> TwoSampleTest:
    """p = (1 + permutations with a statistic at least as large) / (1 + permutations).

    `statistics` maps (k, size) orders of the pooled points, the first sample leading, to (k,) values. If the
    points are exchangeable, P(p <= a) <= a. Values within `rounding`, or six digits, are ties.
    """
    if (
        not all(isinstance(each, int | np.integer) for each in (permutations, seed))
        or permutations < 1
        or seed < 0
    ):
        raise ToposentryError(
            f"got {permutations} permutations and seed {seed}; give whole numbers, at least 1 and 0"
        )
    random, step, parts = np.random.default_rng(seed), max(2, _ENTRIES_AT_ONCE // size), []
    for start in range(0, 1 + permutations, step):
        orders = _shuffled(random, min(step, 1 + permutations - start), size)
        if start == 0:
            orders[0] = np.arange(size)
        parts.append(statistics(torch.from_numpy(orders)).cpu().double().numpy())
    values = np.concatenate(parts)
    if not np.isfinite(values).all():
        raise ToposentryError("the test's statistic is not finite; scale the points down")
    at_least = np.sum(values >= values[0] - rounding - 1e-6 * abs(values[0]))
    return TwoSampleTest(float(values[0]), float(at_least / len(values)), values[1:])


def _shuffled(random: np.random.Generator, count: int, size: int) -> Integers:
    """(count, size). Sorting random keys that end in their place vectorises, which shuffling does not."""
    low, keys = (1 << size.bit_length()) - 1, random.bit_generator.random_raw((count, size)).view(np.int64)
    keys &= ~low
    keys |= np.arange(size)
    keys.sort(axis=1)
    keys &= low
    return keys
