"""Matrix products that use oneDNN where it is faster than PyTorch's default library."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from toposentry.compute.hardware import has_onednn
from toposentry.compute.private_torch import onednn_linear

_MIN_MULTIPLICATIONS_FOR_ONEDNN = 1 << 25


def inner_products(first: Tensor, second: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `first @ second.T + bias` in the inputs' own dtype, without a gradient.

    PyTorch's usual float32 product comes from MKL, which leaves half of an AMD processor idle. oneDNN uses
    all of it, but needs a moment to prepare for each new shape, so it only gets the large products.
    """
    with torch.autocast(first.device.type, enabled=False):
        is_large = second.is_mkldnn or first.numel() * len(second) >= _MIN_MULTIPLICATIONS_FOR_ONEDNN
        if is_large and first.is_cpu and first.dtype != torch.float64 and has_onednn():
            return onednn_linear(first, second, bias)
        return linear(first, second, bias)
