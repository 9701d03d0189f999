"""Vietoris-Rips persistence diagrams."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import embedding_bag

from toposentry.arrays import Integers
from toposentry.topology.cycles import check_size, critical_edges
from toposentry.topology.distances import Distances, Points, as_cloud
from toposentry.topology.spanning_tree import prim, spanning_tree


def rips_diagrams(points: Points, *, max_dim: int = 0) -> list[Tensor]:
    """Compute the Vietoris-Rips persistence diagrams of a point cloud, differentiably.

    The points are joined by edges, from the shortest up. A diagram has one bar, a pair (birth, death), for
    each feature of the growing shape: the edge lengths at which the feature appears and vanishes. The
    features are connected components in degree 0, loops in degree 1, and enclosed voids in degree 2.

    Degree 0 has n - 1 bars: each is born at 0 and dies at the length of an edge of the minimum spanning tree.
    Higher degrees are computed with coefficients modulo 2, and their bars of length zero
    are left out. Infinite bars are left out in every degree.

    Each birth and death is the length of one edge, computed from `points`, so gradients reach them. An edge
    between repeated points has a gradient of zero. There are no second derivatives.

    | `max_dim` | 0 | 1 | 2 | 3 |
    | --- | --- | --- | --- | --- |
    | Most points in a cloud | 100,000 | 5,793 | 466 | 143 |

    With `max_dim=0`, a large cloud is processed in blocks, so only the distances among at most 6,000 of its
    points are in memory at a time. A higher `max_dim` lists every set of `max_dim + 1` points in memory. The
    limits in the table keep the number of those sets within 2^24.

    Args:
        points: The (n, d) cloud.
        max_dim: The highest homology degree.

    Returns:
        A (bars, 2) tensor of (birth, death) pairs for each degree from 0 to `max_dim`, sorted by death. The
            tensors are on the device of `points`, although the bars are paired on the CPU.

    Example:
        >>> components, loops = rips_diagrams([[0, 0], [4, 0], [4, 3], [0, 3]], max_dim=1)
        >>> components.tolist()
        [[0.0, 3.0], [0.0, 3.0], [0.0, 4.0]]
        >>> loops.tolist()
        [[4.0, 5.0]]
    """
    cloud = as_cloud(points)
    check_size(len(cloud), max_dim)
    return cloud_diagrams(cloud, max_dim)


def cloud_diagrams(cloud: Tensor, max_dim: int) -> list[Tensor]:
    """Compute `rips_diagrams` for a cloud that has already passed `as_cloud` and `check_size`."""
    if max_dim:
        squared = Distances(cloud).pairwise()
        tree, cycles = prim(squared), critical_edges(squared, max_dim)
    else:
        tree, cycles = spanning_tree(cloud), []
    deaths = _lengths(cloud, np.stack([np.arange(len(cloud)), tree.parent_of], axis=1)[1:]).sort().values
    diagrams = [torch.stack([torch.zeros_like(deaths), deaths], dim=1)]
    for edges in cycles:
        bars = _lengths(cloud, edges.reshape(-1, 2)).view(-1, 2)
        bars = bars[bars[:, 1] > bars[:, 0]]
        diagrams.append(bars[bars[:, 1].argsort()])
    return diagrams


def _lengths(cloud: Tensor, edges: Integers) -> Tensor:
    lengths: Tensor = _EdgeLengths.apply(cloud, torch.from_numpy(edges).to(cloud.device))
    return lengths


class _EdgeLengths(torch.autograd.Function):
    """The lengths of a cloud's edges, with a custom backward pass.

    Autograd's own backward pass moves several times as much memory, and takes as long as building the tree.
    """

    @staticmethod
    def forward(context: Any, cloud: Tensor, edges: Tensor) -> Tensor:
        signs = cloud.new_tensor([1, -1]).repeat(len(edges), 1)
        vectors = embedding_bag(edges, cloud.detach(), mode="sum", per_sample_weights=signs)
        lengths: Tensor = torch.linalg.vector_norm(vectors, dim=1)
        context.save_for_backward(vectors, lengths, edges)
        context.count = len(cloud)
        return lengths

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        vectors, lengths, edges = context.saved_tensors
        slopes = torch.where(lengths > 0, upstream / lengths, 0)
        # Each point's gradient is a weighted sum of the edges at it.
        points, order = edges.flatten().sort()
        starts = torch.searchsorted(points, torch.arange(context.count, device=points.device))
        weights = torch.stack([slopes, -slopes], dim=1).flatten()[order]
        return embedding_bag(order // 2, vectors, starts, mode="sum", per_sample_weights=weights), None
