"""The maximum mean discrepancy test (Gretton et al., 2012)."""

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
    """Whether (n, d) `x` and (m, d) `y` come from one distribution.

    The statistic is the unbiased estimate of the squared discrepancy under exp(-|a - b|^2 / (2 bandwidth^2)).
    The bandwidth defaults to the median distance between the pooled points, copies aside.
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
    """The test on a pooled `kernel` matrix, which is overwritten. Its `first` points are one sample."""
    # The sums need float64, which Apple's GPUs lack.
    kernel, size = kernel.cpu() if kernel.is_mps else kernel, len(kernel)
    few, many = sorted((first, size - first))
    smaller = slice(0, first) if first == few else slice(first, size)
    # The statistic ignores a constant, and without one the sums keep their digits in float32.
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
    return (squared * (-0.5 / bandwidth**2)).exp_()


def squared_distances(points: Tensor) -> Tensor:
    """The (n, n) matrix of (n, d) points. uint8 rows, such as whole images, widen a few columns at a time."""
    if points.is_floating_point():
        distances = Distances(points)
        return torch.from_numpy(distances.pairwise()) if points.is_cpu else distances.on_device()
    squared = torch.zeros(len(points), len(points), device=points.device)
    for columns in points.split(max(1, _LEVELS_AT_ONCE // len(points)), dim=1):
        squared += squared_distances(columns.float())
    return squared


def median_distance(squared: Tensor) -> float:
    """Over the pairs of distinct points, from their matrix of squared distances."""
    zeros = int((squared <= 0).sum())
    if zeros == squared.numel():
        return 1.0
    # Each pair is there twice.
    rank = zeros + (squared.numel() - zeros) // 4 * 2
    if squared.is_cpu:
        return math.sqrt(np.partition(to_numpy(squared).ravel(), rank)[rank])
    return math.sqrt(squared.flatten().sort().values[rank])
