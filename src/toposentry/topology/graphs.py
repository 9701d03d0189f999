"""Persistence diagrams of a weighted graph's connected components (Goibert et al.).

Edges are added from the strongest down, where strength is the absolute value of the weight. Each component
gives one bar, a pair (birth, death) that says when it appeared and when it merged into an older one.

Joining each vertex to its strongest neighbour splits the graph into groups, called basins. Only a merge of
two basins can end a bar of positive length, so the diagram is computed on the much smaller graph of basins.
"""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Floats, Integers
from toposentry.compute.compiling import compiled
from toposentry.compute.threads import map_in_threads
from toposentry.errors import ToposentryError
from toposentry.topology.distances import Points, as_reals

_MAX_EDGES = 2**30 - 1


def graph_diagram(edges: Points, weights: Points) -> Tensor:
    """Compute the persistence diagram of a weighted graph's connected components, as in Goibert et al.

    Each edge is added at the time -|weight|, so the strongest edges come first. A vertex is added with its
    strongest edge, and an edge of weight zero is never added. Each component gives one bar: it is born when
    it appears, and dies when it merges into an older component.

    Args:
        edges: An (E, 2) array of integers, with the two vertices of one edge in each row.
        weights: The (E,) finite weights.

    Returns:
        An (n, 2) float64 tensor of (birth, death) bars. The finite bars come first, sorted by death, without
            those of length zero. Each component of the whole graph then has a bar that dies at infinity.

    Example:
        >>> graph_diagram([[0, 1], [1, 2], [2, 3]], [3.0, 1.0, 2.0]).tolist()
        [[-2.0, -1.0], [-3.0, inf]]
    """
    strengths = as_reals(weights, "weights", "one number an edge")
    if strengths.ndim != 1:
        raise ToposentryError(
            f"weights has shape {strengths.shape}; give (E,), or use graph_diagrams for many"
        )
    return graph_diagrams(edges, strengths[None])[0]


def graph_diagrams(edges: Points, weights: Points) -> list[Tensor]:
    """Compute `graph_diagram` for many sets of weights on the same edges, using several threads.

    Args:
        edges: An (E, 2) array of integers, with the two vertices of one edge in each row.
        weights: An (m, E) array, with one set of finite weights in each row.

    Returns:
        A list of m diagrams, each an (n, 2) float64 tensor.

    Example:
        >>> diagrams = graph_diagrams([[0, 1], [1, 2], [2, 3]], [[3.0, 1.0, 2.0], [1.0, 2.0, 3.0]])
        >>> [len(bars) for bars in diagrams]
        [2, 1]
    """
    (ends, vertices), strengths = _as_edges(edges), as_reals(weights, "weights", "one number an edge")
    if strengths.ndim != 2 or strengths.shape[1] != len(ends):
        raise ToposentryError(
            f"got {len(ends)} edges and weights of shape {strengths.shape}; give one an edge"
        )
    if not np.isfinite(strengths).all():
        raise ToposentryError("weights holds NaN or infinity; remove those edges")
    count = len(strengths)
    parts = map_in_threads(lambda rows: _forests(ends, strengths[rows.start : rows.stop], vertices), count)
    # Sorting all the edges would take most of the time, so only the few that end a bar are ever sorted.
    return [
        torch.from_numpy(_elder_rule(first, second, strength, births, np.argsort(-strength)))
        for first, second, strength, births in chain.from_iterable(parts)
    ]


def _as_edges(edges: Points) -> tuple[Integers, int]:
    """Return the edges with their vertices numbered from 0, and a number above every vertex's."""
    ends: Array = edges.cpu().numpy() if isinstance(edges, Tensor) else np.asarray(edges)
    if ends.size == 0:
        return np.empty((0, 2), np.int64), 0
    if ends.ndim != 2 or ends.shape[1] != 2 or ends.dtype.kind not in "iu" or len(ends) > _MAX_EDGES:
        raise ToposentryError(
            f"edges is {ends.dtype} of shape {ends.shape}; give (E, 2) whole numbers, one pair of vertices "
            "a row"
        )
    ends = np.ascontiguousarray(ends, np.int64)
    # Sparse or negative vertex numbers are renumbered. Viewed as unsigned, a negative number is a huge one.
    if (highest := int(ends.view(np.uint64).max())) >= 4 * len(ends):
        distinct, ends = np.unique(ends, return_inverse=True)
        highest = len(distinct) - 1
    return ends, highest + 1


@compiled()
def _forests(
    ends: Integers, weights: Floats, vertices: int
) -> list[tuple[Integers, Integers, Floats, Floats]]:
    """Find, for each row of `weights`, the edges that merge basins, their strengths, and the basins' births.

    One call handles many rows, because a thread must wait for the interpreter lock after every call.
    """
    forests = []
    for row in range(len(weights)):
        first, second, strength, births = _basins(ends, weights[row], vertices)
        merges = _spanning_forest(first, second, strength, len(births))
        forests.append((first[merges], second[merges], strength[merges], births))
    return forests


@compiled(inline="always")
def _root(parents: Integers, vertex: np.uint32) -> np.uint32:
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex


@compiled()
def _elder_rule(
    first: Integers, second: Integers, strength: Floats, births: Floats, merges: Integers
) -> Floats:
    """Apply the `merges` in order, and return the bars. A merge ends the younger of two components."""
    parents, bars, found = np.arange(len(births), dtype=np.uint32), np.empty((len(births), 2)), 0
    for edge in merges:
        elder, younger = _root(parents, first[edge]), _root(parents, second[edge])
        if births[elder] < births[younger]:
            elder, younger = younger, elder
        parents[younger] = elder
        bars[found, 0], bars[found, 1] = -births[younger], -strength[edge]
        found += births[younger] > strength[edge]
    for basin in range(len(births)):
        if parents[basin] == basin:
            bars[found, 0], bars[found, 1] = -births[basin], np.inf
            found += 1
    return bars[:found].copy()


@compiled()
def _contract(
    first: Integers, second: Integers, strength: Floats, vertices: int
) -> tuple[Integers, Integers, Integers]:
    """Run one round of Boruvka's algorithm, which joins each vertex to the far end of its strongest edge.

    Returns:
        Three arrays. The first numbers, from 0, the group of each vertex that has an edge. The second holds
            each group's peak, which is the one edge that both of its ends chose. The third holds the other
            chosen edges.
    """
    best, chosen = np.zeros(vertices, strength.dtype), np.zeros(vertices, np.uint32)
    for edge in range(len(first)):
        for vertex in (first[edge], second[edge]):
            # The earlier edge wins a tie, so the choices form no cycle.
            known, choice = best[vertex], chosen[vertex]
            chosen[vertex] = np.uint32(edge) if strength[edge] > known else choice
            best[vertex] = max(known, strength[edge])
    parents, group = np.arange(vertices, dtype=np.uint32), np.zeros(vertices, np.uint32)
    peaks, slopes = np.empty(vertices, np.uint32), np.empty(vertices, np.uint32)
    # Counting in place of branching keeps these loops quick, since no branch here could be predicted.
    linked, count = np.empty(vertices, np.uint32), np.uint32(0)
    for vertex in range(vertices):
        linked[count] = vertex
        count = np.uint32(count + (best[vertex] > 0))
    groups = others = np.uint32(0)
    for vertex in linked[:count]:
        choice = chosen[vertex]
        far = np.uint32(first[choice] ^ second[choice] ^ vertex)
        is_shared = chosen[far] == choice
        is_peak = is_shared & (vertex <= far)
        parents[vertex] = vertex if is_peak else far
        group[vertex], peaks[groups], slopes[others] = groups, choice, choice
        groups, others = np.uint32(groups + is_peak), np.uint32(others + (not is_shared))
    for vertex in linked[:count]:
        group[vertex] = group[_root(parents, parents[parents[vertex]])]
    return group, peaks[:groups], slopes[:others]


@compiled()
def _crossing(group: Integers, first: Integers, second: Integers, strength: Floats, ids: Integers) -> int:
    """Move the edges between groups to the front, with the groups as their ends, and count them."""
    count = np.uint32(0)
    for edge in range(len(first)):
        start, stop = group[first[edge]], group[second[edge]]
        first[count], second[count], strength[count], ids[count] = start, stop, strength[edge], ids[edge]
        count = np.uint32(count + (start != stop))
    return int(count)


@compiled()
def _basins(ends: Integers, weights: Floats, vertices: int) -> tuple[Integers, Integers, Floats, Floats]:
    """Return the two ends and the strength of each edge between basins, and the birth of each basin.

    A vertex's strongest edge leads to a vertex that is no younger, so all bars within a basin have length
    zero.
    """
    first, second = np.empty(len(ends), np.uint32), np.empty(len(ends), np.uint32)
    strength, present = np.empty(len(ends), weights.dtype), np.uint32(0)
    for edge in range(len(ends)):
        first[present], second[present], strength[present] = ends[edge, 0], ends[edge, 1], abs(weights[edge])
        present = np.uint32(present + (weights[edge] != 0))
    first, second, strength = first[:present], second[:present], strength[:present]
    group, peaks, _ = _contract(first, second, strength, vertices)
    births = strength[peaks]
    count = _crossing(group, first, second, strength, np.empty(len(first), np.uint32))
    return first[:count], second[:count], strength[:count], births


@compiled()
def _spanning_forest(first: Integers, second: Integers, strength: Floats, vertices: int) -> Integers:
    """Return the indices of the edges in the maximum spanning forest. No edge may join a vertex to itself."""
    first, second, strength = first.copy(), second.copy(), strength.copy()
    ids, count = np.arange(len(first), dtype=np.uint32), len(first)
    forest, found = np.empty(vertices, np.uint32), 0
    while count:
        group, peaks, slopes = _contract(first[:count], second[:count], strength[:count], vertices)
        for edges in (peaks, slopes):
            forest[found : found + len(edges)] = ids[edges]
            found += len(edges)
        vertices, count = len(peaks), _crossing(group, first[:count], second[:count], strength, ids)
    return forest[:found]
