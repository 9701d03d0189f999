"""Vietoris-Rips persistence diagrams."""

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.topology.distances import Points, as_cloud
from toposentry.topology.spanning_tree import spanning_tree


def rips_diagrams(points: Points, *, max_dim: int = 0) -> list[Tensor]:
    """The finite bars of the Rips filtration by edge length: one (bars, 2) tensor per degree.

    `points` is (n, d). Degree 0 has n - 1 bars, sorted by death: each is born at 0 and dies at the length of
    an edge of the minimum spanning tree. Those lengths are computed from `points`, so gradients reach it. A
    repeated point gives a bar of length zero, whose gradient is zero.
    """
    if max_dim != 0:
        raise ToposentryError(f"max_dim is {max_dim}, but only degree 0 is available; pass max_dim=0")
    cloud = as_cloud(points)
    tree = spanning_tree(cloud)
    children, parents = (torch.from_numpy(ends).to(cloud.device) for ends in (tree.children, tree.parents))
    edges = cloud.index_select(0, children) - cloud.index_select(0, parents)
    deaths = torch.linalg.vector_norm(edges, dim=1).sort().values
    return [torch.stack([torch.zeros_like(deaths), deaths], dim=1)]
