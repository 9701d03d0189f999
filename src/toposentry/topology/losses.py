"""The topological-contrastive losses of Vu et al., between two point clouds."""

from collections.abc import Sequence

import torch
from torch import Tensor

from toposentry.errors import check_positive
from toposentry.topology.cycles import check_size
from toposentry.topology.distances import Points, as_cloud
from toposentry.topology.multiscale import multiscale_kernel
from toposentry.topology.rips import cloud_diagrams


def total_persistence_loss(x: Points, y: Points, *, order: float = 1.0, max_dim: int = 0) -> Tensor:
    """The sum over degrees of |Pers(x) - Pers(y)|, Pers being the sum of (death - birth)^order (Eq. 3).

    `x` is (n, d) and `y` is (m, e). The result is a scalar on x's device, differentiable in both.
    """
    check_positive("order", order)
    return persistence_gap(*_diagrams(x, y, max_dim), order)


def multiscale_kernel_loss(x: Points, y: Points, *, sigma: float, max_dim: int = 0) -> Tensor:
    """The sum over degrees of the multi-scale kernel between the two clouds' diagrams (Eq. 5).

    It is a similarity, not a distance. A useful `sigma` is near an eighth of the median squared death.
    """
    check_positive("sigma", sigma)
    return kernel_sum(*_diagrams(x, y, max_dim), sigma)


def total_persistence(bars: Tensor, order: float) -> Tensor:
    lengths = bars.diff(dim=1)
    # Below order 1, a bar of length zero would have an infinite slope.
    return (lengths if order == 1 else lengths[lengths > 0].pow(order)).sum()


def persistence_gap(first: Sequence[Tensor], second: Sequence[Tensor], order: float) -> Tensor:
    pairs = zip(first, second, strict=True)
    gaps = [total_persistence(own, order) - total_persistence(other.to(own), order) for own, other in pairs]
    return torch.stack(gaps).abs().sum()


def kernel_sum(first: Sequence[Tensor], second: Sequence[Tensor], sigma: float) -> Tensor:
    return torch.stack([multiscale_kernel(*pair, sigma) for pair in zip(first, second, strict=True)]).sum()


def _diagrams(x: Points, y: Points, max_dim: int) -> tuple[list[Tensor], list[Tensor]]:
    clouds = as_cloud(x, "x"), as_cloud(y, "y")
    for cloud in clouds:
        check_size(len(cloud), max_dim)
    return cloud_diagrams(clouds[0], max_dim), cloud_diagrams(clouds[1], max_dim)
