"""Finds the edges that create and fill in a point cloud's loops and voids.

Each loop (degree 1) or enclosed void (degree 2) is one bar of a persistence diagram. As edges are added from
the shortest up, the bar is born at the edge that creates it, and dies at the edge that fills it in.

`loops.py` handles degree 1 alone. gudhi's Ripser handles higher degrees, and the clouds that it gives up on.
"""

import math
from bisect import bisect_right

import numpy as np

from toposentry.arrays import Floats, Integers
from toposentry.errors import ToposentryError
from toposentry.topology.loops import loop_edges
from toposentry.topology.spanning_tree import MAX_POINTS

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
    if max_dim == 1 and (loops := loop_edges(squared)) is not None:
        return [loops]
    from gudhi.sklearn.rips_persistence import RipsPersistence

    rows, columns = np.tril_indices(count, -1)
    by_length = np.argsort(squared[rows, columns])
    ranks = np.zeros((count, count), np.float32)
    ranks[rows[by_length], columns[by_length]] = np.arange(1, len(by_length) + 1)
    ranks += ranks.T
    # Once one point is joined to all the others the complex is a cone, and every bar has died.
    options = {"input_type": "full distance matrix", "threshold": float(ranks.max(axis=1).min())}
    (diagrams,) = RipsPersistence(
        list(range(1, max_dim + 1)), homology_coeff_field=2, **options
    ).fit_transform([ranks])
    chosen = (by_length[bars.astype(np.int64) - 1] for bars in diagrams)
    return [np.stack([rows[edges], columns[edges]], axis=-1) for edges in chosen]
