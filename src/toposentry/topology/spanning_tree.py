"""The Euclidean minimum spanning tree, whose edge lengths are the distances at which components merge."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from torch import Tensor

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled
from toposentry.topology.distances import Distances

MAX_POINTS = 100_000
# A distance matrix is kept in memory for at most this many points. Larger clouds are cut into blocks.
_MAX_AT_ONCE = 6_000


@dataclass(frozen=True)
class SpanningTree:
    """A tree rooted at point 0.

    Attributes:
        joined: The points in the order in which they joined the tree. A parent comes before its children.
        parent_of: The parent of each point. The root is its own parent.
    """

    joined: Integers
    parent_of: Integers


def spanning_tree(cloud: Tensor) -> SpanningTree:
    """Return the minimum spanning tree of an (n, d) cloud, using bounded memory.

    A large cloud is cut into blocks, and a tree is built for each pair of blocks. An edge of the whole
    cloud's tree is also in the tree of the two blocks that it joins, so only those trees' edges need be
    considered.
    """
    count = len(cloud)
    if count <= _MAX_AT_ONCE:
        return prim(Distances(cloud).pairwise())
    from scipy.sparse import coo_array, csgraph

    edges, lengths = [], []
    for pair in combinations(np.array_split(np.arange(count), math.ceil(2 * count / _MAX_AT_ONCE)), 2):
        points = np.concatenate(pair)
        squared = Distances(cloud[points]).pairwise()
        parents = prim(squared).parent_of[1:]
        edges.append(np.sort([points[1:], points[parents]], axis=0))
        lengths.append(squared[np.arange(1, len(points)), parents])
        del squared
    distinct, firsts = np.unique(np.concatenate(edges, axis=1), axis=1, return_index=True)
    # SciPy is given ranks, because it reads a length of zero as no edge.
    ranks = 1.0 + np.concatenate(lengths)[firsts].argsort().argsort()
    tree = csgraph.minimum_spanning_tree(coo_array((ranks, tuple(distinct.astype(np.int32))), (count, count)))
    joined, parent_of = csgraph.breadth_first_order(tree, 0, directed=False)
    return SpanningTree(joined.astype(np.int64), parent_of.astype(np.int64).clip(min=0))


def prim(squared: Floats) -> SpanningTree:
    """Return the minimum spanning tree of a symmetric, non-negative matrix, by Prim's algorithm."""
    # Non-negative floats sort as their bits do when read as integers, and only an integer minimum vectorises.
    bits = squared.view(f"i{squared.itemsize}")
    return SpanningTree(*_prim(bits, bits.dtype.type(np.iinfo(bits.dtype).max)))


@compiled()
def _prim(weights: Integers, unreached: Any) -> tuple[Integers, Integers]:
    count, as_int = len(weights), weights.dtype.type
    joined, via = np.zeros(count, np.int64), np.zeros(count, weights.dtype)
    # A point in the tree costs -1: no edge is cheaper, and without its sign bit it is never the cheapest.
    cost = np.full(count, unreached, weights.dtype)
    newest: Any = 0
    for place in range(1, count):
        cost[newest], row, cheapest = -1, weights[newest], unreached
        for point in range(count):
            weight, known, parent = row[point], cost[point], via[point]
            via[point] = as_int(newest) if weight < known else parent
            cost[point] = known = min(weight, known)
            cheapest = min(cheapest, as_int(known & unreached))
        # A search that stopped at the first match would not vectorise.
        found = as_int(count)
        for point in range(count):
            found = min(found, as_int(point) if cost[point] == cheapest else as_int(count))
        joined[place] = newest = found
    return joined, via.astype(np.int64)
