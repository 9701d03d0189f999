"""The multi-scale kernel between persistence diagrams (Reininghaus et al., 2015)."""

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
    """1 / (8 pi sigma) * the sum over p, q of exp(-|p - q|^2 / (8 sigma)) - exp(-|p - q'|^2 / (8 sigma)).

    p and q run over the rows of two (bars, 2) diagrams, and q' is q mirrored in the diagonal.
    """
    check_positive("sigma", sigma)
    value: Tensor = _Kernel.apply(first, second.to(first), float(sigma))
    return value


def median_sigma(bars: Tensor) -> float:
    """The scale at which 8 sigma is the median squared death of the bars that have a length."""
    deaths = bars.detach()[bars[:, 1] > 0, 1]
    return float(deaths.square().median()) / 8 if len(deaths) else 1.0


def kernel_terms(bars: Tensor, diagram: Tensor, sigma: float) -> tuple[Tensor, Tensor]:
    """Each bar's term (n,) in its kernel with `diagram`, and the term's gradient (n, 2) in the bar."""
    # Apple's GPUs lack float64.
    wide = torch.float32 if bars.is_mps else torch.float64
    own, others = (part.detach().to(wide) / math.sqrt(8 * sigma) for part in (bars, diagram))
    sums_over = _sums_on_processor if bars.is_cpu else _sums_on_device
    sums = sums_over(own, others) - sums_over(own, others.flip(1))
    values, slopes = sums[:, 2], -2 * sums[:, :2] / math.sqrt(8 * sigma)
    return (values / (8 * math.pi * sigma)).to(bars.dtype), (slopes / (8 * math.pi * sigma)).to(bars.dtype)


def _sums_on_device(own: Tensor, others: Tensor) -> Tensor:
    """(n, 3): for each of its `own` p, the sum over the `others` q of exp(-|p - q|^2) times (p - q, 1)."""
    parts = []
    for part in own.split(max(1, _PAIRS_AT_ONCE // max(1, len(others)))):
        gaps = part[:, None] - others
        weights = gaps.square().sum(dim=2, keepdim=True).neg_().exp_()
        parts.append(torch.cat([(weights * gaps).sum(dim=1), weights.sum(dim=1)], dim=1))
    return torch.cat(parts)


def _sums_on_processor(own: Tensor, others: Tensor) -> Tensor:
    """The same, several times as fast as torch is there."""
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
            weight = _decay(first * first + second * second)
            across, up, total = across + weight * first, up + weight * second, total + weight
        sums[row] = across, up, total
    return sums


@compiled(fastmath=True, inline="always")
def _decay(value: float) -> float:
    """exp(-value) to 14 digits, as a power of two times a short series. The library's does not vectorise."""
    capped = min(value, 700.0)
    halvings = np.rint(capped * (1 / math.log(2)))
    rest, series = halvings * math.log(2) - capped, 0.0
    for coefficient in _SERIES:
        series = series * rest + coefficient
    power: float = np.int64(np.int64(1023 - np.int32(halvings)) << 52).view(np.float64)
    return series * power if value < 700 else 0.0


class _Kernel(torch.autograd.Function):
    """The gradient comes with the value, so no bars x bars matrix is kept for the backward pass."""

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
