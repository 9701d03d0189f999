"""The Euclidean minimum spanning tree, whose edge lengths are the degree-0 deaths."""

from dataclasses import dataclass
from typing import Any

import numba
import numpy as np

from toposentry.arrays import Floats, Integers

MAX_POINTS = 30_000


@dataclass(frozen=True)
class SpanningTree:
    """The points in the order they `joined`, parents first. Point 0 is the root, and its own parent."""

    joined: Integers
    parent_of: Integers


def prim(squared: Floats) -> SpanningTree:
    """The minimum spanning tree of a symmetric matrix without negative entries, by Prim's algorithm."""
    # Such floats are ordered as their bits are, and only a minimum of integers vectorises.
    bits = squared.view(f"i{squared.itemsize}")
    return SpanningTree(*_prim(bits, bits.dtype.type(np.iinfo(bits.dtype).max)))


@numba.njit(cache=True, nogil=True)
def _prim(weights: Integers, far: Any) -> tuple[Integers, Integers]:
    count, whole = len(weights), weights.dtype.type
    joined, via = np.zeros(count, np.int64), np.zeros(count, weights.dtype)
    # A point in the tree costs -1: no edge is cheaper, and without its sign bit it is never the cheapest.
    cost = np.full(count, far, weights.dtype)
    newest: Any = 0
    for place in range(1, count):
        cost[newest], row, cheapest = -1, weights[newest], far
        for point in range(count):
            weight, known, parent = row[point], cost[point], via[point]
            via[point] = whole(newest) if weight < known else parent
            cost[point] = known = min(weight, known)
            cheapest = min(cheapest, whole(known & far))
        # A search that stopped at the first match would not vectorise.
        found = whole(count)
        for point in range(count):
            found = min(found, whole(point) if cost[point] == cheapest else whole(count))
        joined[place] = newest = found
    return joined, via.astype(np.int64)
