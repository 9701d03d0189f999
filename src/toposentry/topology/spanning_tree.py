"""The Euclidean minimum spanning tree, whose edge lengths are the degree-0 deaths."""

from dataclasses import dataclass

import numba
import numpy as np
from torch import Tensor

from toposentry.arrays import Floats, Integers
from toposentry.errors import ToposentryError
from toposentry.topology.distances import Distances

MAX_POINTS = 30_000


@dataclass(frozen=True)
class SpanningTree:
    """Edge i joins `children[i]` to `parents[i]`. Point 0 is the root, and parents join before children."""

    children: Integers
    parents: Integers


def spanning_tree(cloud: Tensor) -> SpanningTree:
    """The minimum spanning tree of an (n, d) cloud, by Prim's algorithm on its distance matrix."""
    if len(cloud) == 0:
        raise ToposentryError("the cloud is empty; give at least one point")
    if len(cloud) > MAX_POINTS:
        raise ToposentryError(f"{len(cloud):,} points is over the limit of {MAX_POINTS:,}; take a sample")
    return SpanningTree(*_prim(Distances(cloud).squared(cloud)))


@numba.njit(cache=True, nogil=True)
def _prim(squared: Floats) -> tuple[Integers, Integers]:
    count = len(squared) - 1
    children, parents = np.empty(count, np.int64), np.empty(count, np.int64)
    # The points still outside the tree stay packed at the front, each beside its cheapest way in.
    outside = np.arange(1, count + 1)
    cost = np.full(count, np.inf, squared.dtype)
    via = np.zeros(count, np.int64)
    newest = 0
    for edge in range(count):
        row, last = squared[newest], count - edge - 1
        best, best_cost = 0, np.inf
        for slot in range(last + 1):
            if row[outside[slot]] < cost[slot]:
                cost[slot], via[slot] = row[outside[slot]], newest
            if cost[slot] < best_cost:
                best, best_cost = slot, cost[slot]
        newest = outside[best]
        children[edge], parents[edge] = newest, via[best]
        outside[best], cost[best], via[best] = outside[last], cost[last], via[last]
    return children, parents
