"""Computes exactly how one more point changes the length of a point cloud's minimum spanning tree.

That length is the cloud's total persistence in degree 0. The points to insert are called queries.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Floats, Integers, Mask
from toposentry.compute.compiling import compiled
from toposentry.errors import check_positive
from toposentry.topology.cycles import check_size
from toposentry.topology.distances import Distances, Points, as_cloud, as_queries, squared_distance, to_numpy
from toposentry.topology.spanning_tree import spanning_tree

_DISTANCES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Insertion:
    """The result of `ReferenceCloud.insert` for m queries of dimension d.

    Attributes:
        change: The (m,) changes in total persistence, which by default is the length of the cloud's minimum
            spanning tree. A change can be negative, because a point amid others can shorten the spanning
            tree.
        gradient: The (m, d) gradients of each change with respect to its query.

    Example:
        >>> inserted = ReferenceCloud([[0, 0], [2, 0], [1, 3**0.5]]).insert([[1, 3**-0.5]])
        >>> round(inserted.change.item(), 2)  # The centre of a triangle shortens its tree.
        -0.54
    """

    change: Tensor
    gradient: Tensor


class ReferenceCloud:
    """A point cloud with its minimum spanning tree, built once for any number of insertions.

    An insertion computes how much one more point changes the total length of that tree. The tree's edges are
    the bars that `rips_diagrams` gives in degree 0, so its length is called the total persistence. This is
    the per-image topological feature of Vu et al., computed exactly.

    Args:
        points: The (n, d) cloud, of at most 100,000 points.

    Example:
        >>> cloud = ReferenceCloud([[0, 0], [1, 0]])
        >>> inserted = cloud.insert([[3, 0], [0.5, 0]])
        >>> inserted.change.tolist()
        [2.0, 0.0]
        >>> inserted.gradient.tolist()
        [[1.0, 0.0], [0.0, 0.0]]
    """

    def __init__(self, points: Points) -> None:
        cloud = as_cloud(points).detach()
        check_size(len(cloud), 0)
        tree = spanning_tree(cloud)
        # Numbering the points as they joined the tree puts every parent before its children.
        self._parents = np.argsort(tree.joined)[tree.parent_of[tree.joined]]
        self._cloud = cloud[tree.joined]
        self._distances = Distances(self._cloud)
        self._squared_lengths = _squared_lengths(self._distances.points, self._parents)

    def insert(self, queries: Points, *, order: float = 1.0) -> Insertion:
        """Insert each query y alone into the cloud Z. The cloud itself does not change.

        The change is `Pers(Z + y) - Pers(Z)`, where Pers is the sum of the tree's edge lengths, each to the
        power `order`. Its gradient is the sum, over y's neighbours z in the new tree, of `order * |y -
        z|^(order - 2) * (y - z)`. The new tree uses only old edges and edges at y (Chin and Houck, 1978), so
        a query costs O(n) after its distances.

        Args:
            queries: The (m, d) points to insert.
            order: The positive power to which each edge's length is raised.

        Returns:
            The (m,) changes and their (m, d) gradients, with the cloud's dtype and device.
        """
        check_positive("order", order)
        rows = as_queries(queries, self._cloud)
        change, gradient = np.zeros(len(rows)), np.zeros(rows.shape)
        for part, added, dropped in self._exchanges(rows):
            _add_up(
                to_numpy(rows[part]), self._distances.points, self._squared_lengths, added, dropped,
                float(order), change[part], gradient[part],
            )  # fmt: skip
        return Insertion(torch.from_numpy(change).to(rows), torch.from_numpy(gradient).to(rows))

    def new_edges(self, queries: Points) -> tuple[Tensor, Tensor]:
        """Find the edges that join each query y to points z of the cloud, when it is inserted alone.

        Args:
            queries: The (m, d) points to insert.

        Returns:
            Two tensors for the e edges of all queries: the (e,) row of each edge's query, and the (e, d)
                vectors y - z.
        """
        rows = as_queries(queries, self._cloud)
        found = [np.argwhere(added) + np.array([part.start, 0]) for part, added, _ in self._exchanges(rows)]
        pairs = np.concatenate([np.empty((0, 2), np.int64), *found])
        owners, points = torch.from_numpy(pairs).to(rows.device).T
        return owners, rows[owners] - self._cloud[points]

    def _exchanges(self, rows: Tensor) -> Iterator[tuple[slice, Mask, Mask]]:
        """Yield each chunk of `rows` as a slice, with masks of the edges that its queries add and drop."""
        step = max(1, _DISTANCES_AT_ONCE // len(self._cloud))
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            squared = self._distances.squared(rows[part])
            yield part, *_exchange_edges(squared, self._parents, self._squared_lengths)


def insert_first(clouds: Tensor) -> Tensor:
    """Return, for n small clouds, the change in total persistence when the first point joins the others.

    `clouds` has the shape (n, points, d). The (n,) result is differentiable in every point.
    """
    lengths = torch.cdist(clouds, clouds, compute_mode="donot_use_mm_for_euclid_dist")
    return _tree_totals(lengths) - _tree_totals(lengths[:, 1:, 1:])


def _tree_totals(lengths: Tensor) -> Tensor:
    """Return the length of each cloud's minimum spanning tree, from (n, points, points) distances.

    This is Prim's algorithm, with each step taken in all clouds at once.
    """
    rows, points = (torch.arange(count, device=lengths.device) for count in lengths.shape[:2])
    total, nearest, joined = lengths.new_zeros(len(rows)), lengths[:, 0], (points == 0)[None]
    for _ in points[1:]:
        length, point = nearest.masked_fill(joined, torch.inf).min(dim=1)
        total, nearest = total + length, torch.minimum(nearest, lengths[rows, point])
        joined = joined | (points == point[:, None])
    return total


@compiled()
def _squared_lengths(points: Floats, parents: Integers) -> Floats:
    squared = np.empty(len(points))
    for child in range(len(points)):
        squared[child] = squared_distance(points[child], points[parents[child]])
    return squared


@compiled()
def _exchange_edges(squared: Floats, parents: Integers, squared_lengths: Floats) -> tuple[Mask, Mask]:
    """Find how inserting each of m queries changes the tree of n points.

    Return two (m, n) masks: the points that the query joins, and those that lose the edge to their parent.
    """
    count = len(parents)
    # Edge v runs from the query to point v, and edge count + v from point v to its parent.
    in_tree = np.ones((len(squared), 2 * count), np.bool_)
    heaviest_edge = np.empty(count, np.int64)
    for query in range(len(squared)):
        # The row is overwritten with the heaviest edge on each point's current route to the query.
        heaviest, kept = squared[query], in_tree[query]
        nearest = np.argmin(heaviest)
        if heaviest[nearest] == 0:
            # The query duplicates a point, so each of its edges ties with an edge of that point. Keeping the
            # old edges makes the gradient zero.
            kept[:count] = False
            kept[nearest] = True
            continue
        for point in range(count):
            heaviest_edge[point] = point
        for child in range(count - 1, 0, -1):
            parent = parents[child]
            weight, edge = heaviest[child], heaviest_edge[child]
            if squared_lengths[child] > weight:
                weight, edge = squared_lengths[child], count + child
            # The route through the child and the parent's own close a cycle, which loses its heaviest edge.
            if weight < heaviest[parent]:
                heaviest[parent] = weight
                heaviest_edge[parent], edge = edge, heaviest_edge[parent]
            kept[edge] = False
    return in_tree[:, :count], ~in_tree[:, count:]


@compiled()
def _add_up(
    queries: Floats,
    points: Floats,
    squared_lengths: Floats,
    added: Mask,
    dropped: Mask,
    order: float,
    change: Floats,
    gradient: Floats,
) -> None:
    """Fill `change` and `gradient`, computing the new edges' lengths from their coordinates."""
    for query in range(len(queries)):
        for point in range(len(points)):
            if dropped[query, point]:
                change[query] -= squared_lengths[point] ** (order / 2)
            squared = squared_distance(queries[query], points[point]) if added[query, point] else 0.0
            if squared > 0:
                persistence = squared ** (order / 2)
                change[query] += persistence
                slope = order * persistence / squared
                for axis in range(points.shape[1]):
                    gradient[query, axis] += slope * (queries[query, axis] - points[point, axis])
