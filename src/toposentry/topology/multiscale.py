"""The multi-scale kernel between persistence diagrams (Reininghaus et al., 2015)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from toposentry.errors import check_positive

_PAIRS_AT_ONCE = 1 << 17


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
    # The exponent comes from one product, whose cancellation needs float64. Apple's GPUs lack it.
    wide = torch.float32 if bars.is_mps else torch.float64
    own, others = (part.detach().to(wide) / math.sqrt(8 * sigma) for part in (bars, diagram))
    both = torch.cat([others, others.flip(1)])
    signs = torch.cat([torch.ones_like(others[:, :1]), -torch.ones_like(others[:, :1])])
    left = torch.cat([2 * own, -own.square().sum(1, keepdim=True), -torch.ones_like(own[:, :1])], dim=1)
    right = torch.cat([both, torch.ones_like(signs), both.square().sum(1, keepdim=True)], dim=1)
    moments = signs * right[:, :3]
    step = max(1, _PAIRS_AT_ONCE * (1 if bars.is_cpu else 256) // max(1, len(both)))
    with torch.autocast(bars.device.type, enabled=False):
        sums = torch.cat([(part @ right.T).exp_() @ moments for part in left.split(step)])
    values, slopes = sums[:, 2], 2 * (sums[:, :2] - own * sums[:, 2:]) / math.sqrt(8 * sigma)
    return (values / (8 * math.pi * sigma)).to(bars.dtype), (slopes / (8 * math.pi * sigma)).to(bars.dtype)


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
