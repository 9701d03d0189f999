"""The maximum mean discrepancy (MMD) test of two samples (Gretton et al., 2012)."""

import math

import numpy as np
import torch
from torch import Tensor

from toposentry.compute.products import inner_products
from toposentry.errors import ToposentryError, check_positive
from toposentry.stats.permutation import PERMUTATIONS, TwoSampleTest, permutation_test
from toposentry.topology.distances import Distances, Points, as_cloud, to_numpy

MAX_POOLED = 20_000
_LEVELS_AT_ONCE = 1 << 24


def mmd_test(
    x: Points, y: Points, *, permutations: int = PERMUTATIONS, seed: int = 0, bandwidth: float | None = None
) -> TwoSampleTest:
    """Test whether two samples come from the same distribution.

    The statistic is the unbiased estimate of the squared maximum mean discrepancy (Gretton et al., 2012),
    with the kernel `exp(-|a - b|^2 / (2 * bandwidth^2))`. The p-value comes from permuting the pooled points.
    Each sample needs at least 2 points, and the two together may have at most 20,000.

    Args:
        x: The first sample, of shape (n, d).
        y: The second sample, of shape (m, d).
        permutations: The number of random permutations. The lowest p-value is 1 / (1 + permutations).
        seed: The random seed of the permutations.
        bandwidth: The kernel's width. The default is the median of the nonzero distances between the pooled
            points.

    Returns:
        The statistic, the p-value, and the statistic under each permutation.

    Example:
        >>> x, y = np.random.default_rng(1).normal(size=(2, 50, 3))
        >>> mmd_test(x, y).p_value > 0.05
        True
        >>> mmd_test(x, y + 2).p_value
        0.001
    """
    first, second = as_cloud(x, "x").detach(), as_cloud(y, "y").detach()
    if first.shape[1] != second.shape[1]:
        raise ToposentryError(
            f"x has {first.shape[1]} columns and y has {second.shape[1]}; give points of one space, one a row"
        )
    if min(len(first), len(second)) < 2 or len(first) + len(second) > MAX_POOLED:
        raise ToposentryError(
            f"got {len(first):,} and {len(second):,} points; give at least 2 each, and at most "
            f"{MAX_POOLED:,} in all"
        )
    if bandwidth is not None:
        check_positive("bandwidth", bandwidth)
    second = second.to(first) if first.is_mps else second.to(first.device)
    squared = squared_distances(torch.cat([first, second]))
    kernel = gaussian(squared, bandwidth or median_distance(squared))
    return kernel_test(kernel, len(first), permutations=permutations, seed=seed)


def kernel_test(kernel: Tensor, first: int, *, permutations: int, seed: int) -> TwoSampleTest:
    """Run the MMD test on the `kernel` matrix of two pooled samples. The matrix is overwritten.

    `first` is the size of the first sample, whose points come first.
    """
    # The sums need float64, which Apple's GPUs lack.
    kernel, size = kernel.cpu() if kernel.is_mps else kernel, len(kernel)
    few, many = sorted((first, size - first))
    smaller = slice(0, first) if first == few else slice(first, size)
    # Subtracting the mean does not change the statistic, and keeps the sums precise in float32.
    kernel.fill_diagonal_(0).sub_(kernel.sum() / (size * (size - 1))).fill_diagonal_(0)
    row_sums = kernel.sum(dim=1).double()

    def statistics(orders: Tensor) -> Tensor:
        members = orders[:, smaller].to(kernel.device)
        chosen = kernel.new_zeros(len(orders), size).scatter_(1, members, 1)
        within = inner_products(chosen, kernel).gather(1, members).sum(dim=1, dtype=torch.float64)
        across = row_sums[members].sum(dim=1) - within
        rest = row_sums.sum() - within - 2 * across
        return within / (few * (few - 1)) + rest / (many * (many - 1)) - 2 * across / (few * many)

    low, high = kernel.aminmax()
    rounding = 4 * torch.finfo(kernel.dtype).eps * float(high - low)
    return permutation_test(statistics, size, permutations=permutations, seed=seed, rounding=rounding)


def gaussian(squared: Tensor, bandwidth: float | Tensor) -> Tensor:
    """Return the Gaussian kernel `exp(-squared / (2 * bandwidth^2))` of squared distances."""
    return (squared * (-0.5 / bandwidth**2)).exp_()


def squared_distances(points: Tensor) -> Tensor:
    """Return the (n, n) squared distances between (n, d) `points`.

    Integer rows, such as whole uint8 images, are converted to float a few columns at a time to save memory.
    """
    if points.is_floating_point():
        distances = Distances(points)
        return torch.from_numpy(distances.pairwise()) if points.is_cpu else distances.on_device()
    squared = torch.zeros(len(points), len(points), device=points.device)
    for columns in points.split(max(1, _LEVELS_AT_ONCE // len(points)), dim=1):
        squared += squared_distances(columns.float())
    return squared


def median_distance(squared: Tensor) -> float:
    """Return the median of the nonzero distances, given their matrix of squares. Return 1 if all are zero."""
    zeros = int((squared <= 0).sum())
    if zeros == squared.numel():
        return 1.0
    # The matrix holds each pair twice.
    rank = zeros + (squared.numel() - zeros) // 4 * 2
    if squared.is_cpu:
        return math.sqrt(np.partition(to_numpy(squared).ravel(), rank)[rank])
    return math.sqrt(squared.flatten().sort().values[rank])
