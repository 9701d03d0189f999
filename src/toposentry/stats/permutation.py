"""The permutation test that all the two-sample tests share."""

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
    """The result of a permutation test of two samples, such as `mmd_test`.

    Attributes:
        statistic: The test statistic. Higher means that the samples differ more.
        p_value: `(1 + permutations with a statistic at least as high) / (1 + permutations)`.
        null: The statistic under each random permutation, of shape (permutations,).

    Example:
        >>> from toposentry.stats import mmd_test
        >>> x, y = np.random.default_rng(0).normal(size=(2, 50, 3))
        >>> test = mmd_test(x, y + 2, permutations=99)
        >>> test.p_value, test.null.shape
        (0.01, (99,))
    """

    statistic: float
    p_value: float
    null: Floats = field(repr=False, compare=False)


def permutation_test(
    statistics: Callable[[Tensor], Tensor], size: int, *, permutations: int, seed: int, rounding: float = 0.0
) -> TwoSampleTest:
    """Compare a statistic of two samples with its values when their `size` pooled points are shuffled.

    `statistics` maps (k, size) orderings of the pooled points to (k,) values. In each ordering, the first
    sample comes first. If the points are exchangeable, then P(p <= a) <= a for every a. Two values count as
    equal if they differ by at most `rounding`, or agree to six digits.
    """
    are_integers = all(isinstance(each, int | np.integer) for each in (permutations, seed))
    if not are_integers or permutations < 1 or seed < 0:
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
    """Return `count` random permutations of `range(size)`, one in each row.

    Sorting vectorises and shuffling does not, so this sorts random keys whose low bits hold their own index.
    """
    index_bits = (1 << size.bit_length()) - 1
    keys = random.bit_generator.random_raw((count, size)).view(np.int64)
    keys &= ~index_bits
    keys |= np.arange(size)
    keys.sort(axis=1)
    keys &= index_bits
    return keys
