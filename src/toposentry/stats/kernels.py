"""The kernel of SAMMD and its topological forms, and its training for power (Liu et al., 2020)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from toposentry.stats.mmd import gaussian, median_distance
from toposentry.stats.training import Parameters, maximise

FLOOR = 0.1


def median_parameters(squared: Sequence[Tensor], floor: float) -> Parameters:
    """`squared` holds the distances in the base space and, if there is one, in the guiding space."""
    return {
        "log_bandwidths": torch.tensor([math.log(median_distance(matrix)) for matrix in squared]),
        "floor_logit": torch.tensor([floor]).logit(),
    }


def product_kernel(squared: Sequence[Tensor], parameters: Parameters) -> Tensor:
    """((1 - e) * gauss(guide) + e) * gauss(base), e being the floor. Without a guide it is gauss(base)."""
    base, *guide = map(gaussian, squared, parameters["log_bandwidths"].exp(), strict=False)
    floor = parameters["floor_logit"].sigmoid()
    return ((1 - floor) * guide[0] + floor) * base if guide else base


def power_criterion(kernel: Tensor) -> Tensor:
    """U / sqrt(V + 1e-8) for the pooled kernel of two samples of one size: the estimate over its spread."""
    size = len(kernel) // 2
    across = kernel[:size, size:]
    terms = kernel[:size, :size] + kernel[size:, size:] - across - across.T
    estimate = (terms.sum() - terms.trace()) / (size * (size - 1))
    # 4 / n^3 * sum_i (sum_j H_ij)^2 - 4 / n^4 * (sum_ij H_ij)^2, in a form that cannot turn negative.
    variance = 4 * terms.mean(dim=1).var(correction=0)
    return estimate / (variance + 1e-8).sqrt()


@torch.inference_mode(False)
def train_kernel(squared: Sequence[Tensor], floor: float) -> Parameters:
    """From the pooled distances of as many clean as attacked points, starting at the medians."""
    # Copies, because autograd cannot use tensors that were made in inference mode.
    squared = [matrix.clone() for matrix in squared]
    return maximise(
        lambda parameters: power_criterion(product_kernel(squared, parameters)),
        median_parameters(squared, floor),
        rate=0.02,
    )
