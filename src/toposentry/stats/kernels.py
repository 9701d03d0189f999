"""The kernel of the semantic-aware maximum mean discrepancy (SAMMD) test and its topological variants.

It can be trained to maximise the test's power, which is its chance of finding a real difference between two
samples (Liu et al., 2020).

The kernel compares points in a base space. It may also use a second, guiding space, such as a model's
features. In every function, `squared` holds the matrix of squared distances in the base space, and then the
one in the guiding space if there is one.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from toposentry.stats.mmd import gaussian, median_distance
from toposentry.stats.training import Parameters, maximise

FLOOR = 0.1


def median_parameters(squared: Sequence[Tensor], floor: float) -> Parameters:
    """Return untrained parameters: the median distance as each space's bandwidth, and the given `floor`."""
    return {
        "log_bandwidths": torch.tensor([math.log(median_distance(matrix)) for matrix in squared]),
        "floor_logit": torch.tensor([floor]).logit(),
    }


def product_kernel(squared: Sequence[Tensor], parameters: Parameters) -> Tensor:
    """Return `((1 - floor) * gaussian(guide) + floor) * gaussian(base)`.

    Without a guiding space, the kernel is `gaussian(base)`.
    """
    base, *guide = map(gaussian, squared, parameters["log_bandwidths"].exp(), strict=False)
    floor = parameters["floor_logit"].sigmoid()
    return ((1 - floor) * guide[0] + floor) * base if guide else base


def power_criterion(kernel: Tensor) -> Tensor:
    """Return the MMD estimate U divided by its standard deviation, `U / sqrt(V + 1e-8)`.

    A higher value means a more powerful test. `kernel` is the (2n, 2n) matrix of two samples of n points
    each.
    """
    size = len(kernel) // 2
    across = kernel[:size, size:]
    terms = kernel[:size, :size] + kernel[size:, size:] - across - across.T
    estimate = (terms.sum() - terms.trace()) / (size * (size - 1))
    # This equals 4 / n^3 * sum_i (sum_j H_ij)^2 - 4 / n^4 * (sum_ij H_ij)^2, but cannot turn negative.
    variance = 4 * terms.mean(dim=1).var(correction=0)
    return estimate / (variance + 1e-8).sqrt()


@torch.inference_mode(False)
def train_kernel(squared: Sequence[Tensor], floor: float) -> Parameters:
    """Maximise `power_criterion`, starting from `median_parameters`.

    The distances are between n clean points followed by n attacked ones.
    """
    # The matrices are copied, because autograd cannot use tensors that were made in inference mode.
    squared = [matrix.clone() for matrix in squared]
    return maximise(
        lambda parameters: power_criterion(product_kernel(squared, parameters)),
        median_parameters(squared, floor),
        rate=0.02,
    )
