"""Two losses that compare the shapes of two point clouds, such as image and text embeddings.

They are from Vu et al., "Topological Signatures of Adversaries in Multimodal Alignments". Both compare the
clouds' persistence diagrams. `rips_diagrams` defines those diagrams, their bars and their degrees.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from toposentry.errors import check_positive
from toposentry.topology.cycles import check_size
from toposentry.topology.distances import Points, as_cloud
from toposentry.topology.multiscale import multiscale_kernel
from toposentry.topology.rips import cloud_diagrams


def total_persistence_loss(x: Points, y: Points, *, order: float = 1.0, max_dim: int = 0) -> Tensor:
    """Compute the total persistence (TP) loss between two point clouds (Vu et al., Eq. 3).

    The loss is the sum over degrees of `|Pers(x) - Pers(y)|`, where Pers is the sum of `(death -
    birth)^order` over the bars that `rips_diagrams` gives for a cloud. With the defaults, this is the
    absolute difference between the lengths of the two clouds' minimum spanning trees.

    The loss can be used in a training loop, also under autocast. It has no second derivatives, and the size
    limits of `rips_diagrams` apply.

    Args:
        x: An (n, d) cloud.
        y: An (m, e) cloud. Its size and dimension may differ from those of `x`.
        order: The positive power to which each bar's length is raised.
        max_dim: The highest homology degree: 0 for connected components, 1 for loops, and so on.

    Returns:
        A scalar on the device of `x`, differentiable in both clouds.

    Example:
        >>> x = torch.tensor([[0.0], [1.0], [3.0]], requires_grad=True)
        >>> loss = total_persistence_loss(x, [[0.0], [1.0]])
        >>> loss.backward()
        >>> loss.item(), x.grad.flatten().tolist()
        (2.0, [-1.0, 0.0, 1.0])
    """
    check_positive("order", order)
    return persistence_gap(*_diagrams(x, y, max_dim), order)


def multiscale_kernel_loss(x: Points, y: Points, *, sigma: float, max_dim: int = 0) -> Tensor:
    """Compute the multi-scale kernel (MK) loss between two point clouds (Vu et al., Eq. 5).

    In each degree, p runs over the (birth, death) bars that `rips_diagrams` gives for `x`, and q over those
    for `y`. With q' for q with its birth and death swapped, the kernel of Reininghaus et al. (2015) is:

    ```text
    sum(exp(-|p - q|^2 / (8 sigma)) - exp(-|p - q'|^2 / (8 sigma))) / (8 pi sigma)
    ```

    The loss is the sum of that over degrees. It is a similarity, not a distance. It can be used in a training
    loop, also under autocast. It has no second derivatives, and the size limits of `rips_diagrams` apply.

    Args:
        x: An (n, d) cloud.
        y: An (m, e) cloud. Its size and dimension may differ from those of `x`.
        sigma: The kernel's scale. A larger value lets bars that differ more count as similar. A useful value
            is near an eighth of the median squared edge length in a cloud's minimum spanning tree.
        max_dim: The highest homology degree: 0 for connected components, 1 for loops, and so on.

    Returns:
        A scalar on the device of `x`, differentiable in both clouds.

    Example:
        >>> x = [[0.0], [1.0]]
        >>> round(multiscale_kernel_loss(x, x, sigma=0.125).item(), 3)
        0.275
        >>> round(multiscale_kernel_loss(x, [[0.0], [3.0]], sigma=0.125).item(), 3)
        0.006
    """
    check_positive("sigma", sigma)
    return kernel_sum(*_diagrams(x, y, max_dim), sigma)


def total_persistence(bars: Tensor, order: float) -> Tensor:
    """Return the sum of `(death - birth)^order` over the (n, 2) `bars`."""
    lengths = bars.diff(dim=1)
    # Below order 1, a bar of length zero would have an infinite slope.
    return (lengths if order == 1 else lengths[lengths > 0].pow(order)).sum()


def persistence_gap(first: Sequence[Tensor], second: Sequence[Tensor], order: float) -> Tensor:
    """Return the TP loss between two clouds, given the diagram of each in every degree."""
    pairs = zip(first, second, strict=True)
    gaps = [total_persistence(own, order) - total_persistence(other.to(own), order) for own, other in pairs]
    return torch.stack(gaps).abs().sum()


def kernel_sum(first: Sequence[Tensor], second: Sequence[Tensor], sigma: float) -> Tensor:
    """Return the MK loss between two clouds, given the diagram of each in every degree."""
    return torch.stack([multiscale_kernel(*pair, sigma) for pair in zip(first, second, strict=True)]).sum()


def _diagrams(x: Points, y: Points, max_dim: int) -> tuple[list[Tensor], list[Tensor]]:
    clouds = as_cloud(x, "x"), as_cloud(y, "y")
    for cloud in clouds:
        check_size(len(cloud), max_dim)
    return cloud_diagrams(clouds[0], max_dim), cloud_diagrams(clouds[1], max_dim)
