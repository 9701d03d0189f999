"""Finds the edges that create and fill in a point cloud's loops and voids, with gudhi's Ripser.

Each loop (degree 1) or enclosed void (degree 2) is one bar of a persistence diagram. As edges are added from
the shortest up, the bar is born at the edge that creates it, and dies at the edge that fills it in.
"""

import math
from bisect import bisect_right

import numpy as np

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled
from toposentry.errors import ToposentryError
from toposentry.topology.spanning_tree import MAX_POINTS, prim

# Ripser lists every simplex of the highest degree, which is every set of `max_dim + 1` points. This many take
# a few gigabytes, and float32 can still represent their ranks exactly.
MAX_SIMPLICES = 2**24
MAX_DEGREE = 30


def max_points(max_dim: int) -> int:
    """Return the size of the largest cloud whose diagrams can be computed up to degree `max_dim`."""
    if not isinstance(max_dim, int | np.integer) or not 0 <= max_dim <= MAX_DEGREE:
        raise ToposentryError(f"max_dim is {max_dim}; give a whole number from 0 to {MAX_DEGREE}")
    sizes = range(1, MAX_POINTS + 1)
    return bisect_right(sizes, MAX_SIMPLICES, key=lambda size: math.comb(size, min(max_dim + 1, size // 2)))


def check_size(count: int, max_dim: int) -> None:
    """Refuse a cloud of `count` points if it is empty, or too large for diagrams up to degree `max_dim`."""
    if count == 0:
        raise ToposentryError("the cloud is empty; give at least one point")
    if count > (limit := max_points(max_dim)):
        raise ToposentryError(
            f"{count:,} points is over the limit of {limit:,} for degree {max_dim}; "
            f"take a sample{', or lower max_dim' if max_dim else ''}"
        )


def critical_edges(squared: Floats, max_dim: int) -> list[Integers]:
    """Find the edges at which each bar is born and dies, from the (n, n) `squared` distances.

    Ripser reports values, not edges, and in float32 many edges share a value. It is therefore given each
    edge's rank by length, which orders the filtration in the same way and names the edge.

    Returns:
        A (bars, 2, 2) array for each degree from 1 to `max_dim`. It holds the two points of each bar's birth
            edge, and then those of its death edge.
    """
    count = len(squared)
    if count < 4:
        return [np.empty((0, 2, 2), np.int64)] * max_dim
    from gudhi.sklearn.rips_persistence import RipsPersistence

    rows, columns = np.tril_indices(count, -1)
    by_length = np.argsort(squared[rows, columns])
    ranks = np.zeros((count, count), np.float32)
    _fill_ranks(ranks, rows, columns, by_length)

    # Once one point is joined to all the others the complex is a cone, and every bar has died.
    cone = float(ranks.max(axis=1).min())
    stops = [cone]
    if max_dim == 1:
        # Loops mostly die soon after the last is born. If one outlives this guess, the second run finds it.
        guess = _last_birth(ranks, prim(ranks).parent_of) + 0.15 * cone
        # Stopping early takes a sparse matrix, which is slower for each edge.
        stops = [guess, cone] if guess < 0.6 * cone else stops
    degrees = list(range(1, max_dim + 1))
    ripser = RipsPersistence(degrees, input_type="full distance matrix", homology_coeff_field=2)
    for stop in stops:
        (diagrams,) = ripser.set_params(threshold=stop).fit_transform([ranks])
        if all(np.isfinite(bars).all() for bars in diagrams):
            break
    chosen = (by_length[bars.astype(np.int64) - 1] for bars in diagrams)
    return [np.stack([rows[edges], columns[edges]], axis=-1) for edges in chosen]


@compiled()
def _fill_ranks(ranks: Floats, rows: Integers, columns: Integers, by_length: Integers) -> None:
    for rank, edge in enumerate(by_length):
        ranks[rows[edge], columns[edge]] = ranks[columns[edge], rows[edge]] = rank + 1


@compiled()
def _last_birth(ranks: Floats, parent_of: Integers) -> float:
    """Return the rank of the last edge that can open a loop.

    Such an edge is outside the spanning tree, and completes no triangle.
    """
    last = 0.0
    for first in range(len(ranks)):
        for second in range(first):
            rank = ranks[first, second]
            if rank > last and parent_of[first] != second and parent_of[second] != first:
                for third in range(len(ranks)):
                    if ranks[first, third] < rank and ranks[second, third] < rank:
                        break
                else:
                    last = rank
    return last
