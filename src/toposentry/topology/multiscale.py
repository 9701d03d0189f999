"""The multi-scale kernel between persistence diagrams (Reininghaus et al., 2015).

A diagram is a list of bars, each a pair (birth, death), as `rips_diagrams` returns it.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from toposentry.arrays import Floats
from toposentry.compute.compiling import compiled
from toposentry.compute.threads import map_in_threads
from toposentry.errors import check_positive

_PAIRS_AT_ONCE = 1 << 24
_MIN_FOR_THREADS = 1 << 20
_SERIES = tuple(1 / math.factorial(degree) for degree in range(11, -1, -1))


def multiscale_kernel(first: Tensor, second: Tensor, sigma: float) -> Tensor:
    """Return the kernel between two (bars, 2) diagrams, as a differentiable scalar.

    It is the sum over p and q of `exp(-|p - q|^2 / (8 sigma)) - exp(-|p - q'|^2 / (8 sigma))`, divided by `8
    pi sigma`. Here p runs over the bars of `first` and q over those of `second`, and q' is q with its birth
    and death swapped.
    """
    check_positive("sigma", sigma)
    value: Tensor = _Kernel.apply(first, second.to(first), float(sigma))
    return value


def median_sigma(bars: Tensor) -> float:
    """Return an eighth of the median squared death of the degree-0 `bars`, ignoring those of length zero."""
    deaths = bars.detach()[bars[:, 1] > 0, 1]
    return float(deaths.square().median()) / 8 if len(deaths) else 1.0


def kernel_terms(bars: Tensor, diagram: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """Return what each of the (n, 2) `bars` adds to their kernel with `diagram`, and the gradient of that.

    The terms have the shape (n,), and their gradients with respect to the bars have the shape (n, 2).
    """
    # Apple's GPUs lack float64.
    dtype = torch.float32 if bars.is_mps else torch.float64
    own, others = (part.detach().to(dtype) / math.sqrt(8 * sigma) for part in (bars, diagram))
    sums_over = _sums_on_processor if bars.is_cpu else _sums_on_device
    sums = sums_over(own, others) - sums_over(own, others.flip(1))
    values, slopes = sums[:, 2], -2 * sums[:, :2] / math.sqrt(8 * sigma)
    return (values / (8 * math.pi * sigma)).to(bars.dtype), (slopes / (8 * math.pi * sigma)).to(bars.dtype)


def _sums_on_device(own: Tensor, others: Tensor) -> Tensor:
    """Return (n, 3) sums: for each p in `own`, of `exp(-|p - q|^2) * (p - q, 1)` over q in `others`."""
    parts = []
    for part in own.split(max(1, _PAIRS_AT_ONCE // max(1, len(others)))):
        gaps = part[:, None] - others
        weights = gaps.square().sum(dim=2, keepdim=True).neg_().exp_()
        parts.append(torch.cat([(weights * gaps).sum(dim=1), weights.sum(dim=1)], dim=1))
    return torch.cat(parts)


def _sums_on_processor(own: Tensor, others: Tensor) -> Tensor:
    """Compute `_sums_on_device` with a compiled loop, which is several times as fast as torch on a CPU."""
    points, (births, deaths) = own.contiguous().numpy(), others.T.contiguous().numpy()
    if len(own) * len(others) < _MIN_FOR_THREADS:
        return torch.from_numpy(_sums(points, births, deaths))
    parts = map_in_threads(lambda rows: _sums(points[rows.start : rows.stop], births, deaths), len(points))
    return torch.from_numpy(np.concatenate(parts))


@compiled(fastmath=True)
def _sums(points: Floats, births: Floats, deaths: Floats) -> Floats:
    sums = np.empty((len(points), 3))
    for row, (birth, death) in enumerate(points):
        across = up = total = 0.0
        for other in range(len(births)):
            first, second = birth - births[other], death - deaths[other]
            weight = _negative_exp(first * first + second * second)
            across, up, total = across + weight * first, up + weight * second, total + weight
        sums[row] = across, up, total
    return sums


@compiled(fastmath=True, inline="always")
def _negative_exp(value: float) -> float:
    """Return exp(-value) to 14 digits, as a power of two times a short series.

    The standard exponential would keep the calling loop from vectorising.
    """
    capped = min(value, 700.0)
    halvings = np.rint(capped * (1 / math.log(2)))
    rest, series = halvings * math.log(2) - capped, 0.0
    for coefficient in _SERIES:
        series = series * rest + coefficient
    power: float = np.int64(np.int64(1023 - np.int32(halvings)) << 52).view(np.float64)
    return series * power if value < 700 else 0.0


class _Kernel(torch.autograd.Function):
    """The kernel with its gradient computed in the forward pass, so that no bars x bars matrix is kept."""

    @staticmethod
    def forward(context: Any, first: Tensor, second: Tensor, sigma: float) -> Tensor:
        values, slopes = kernel_terms(first, second, sigma)
        mirrored = kernel_terms(second, first, sigma)[1] if context.needs_input_grad[1] else None
        context.save_for_backward(slopes, mirrored)
        return values.sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        slopes, mirrored = context.saved_tensors
        return upstream * slopes, None if mirrored is None else upstream * mirrored, None
