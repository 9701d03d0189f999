"""Every use of PyTorch's private interfaces.

A new release of PyTorch may remove any of these. `tests/compute/test_private_torch.py` names those that are
gone, and checks that no other file uses one.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor


def int8_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return the int32 product of two int8 matrices."""
    return torch._int_mm(left, right)


def pack_weight(weight: Tensor, rows: int) -> Tensor:
    """Return a linear layer's `weight` in the layout that oneDNN prefers for inputs with that many `rows`."""
    return cast(Tensor, torch.ops.mkldnn._reorder_linear_weight(weight, rows))


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `inputs @ weight.T + bias`, computed by oneDNN. The weight may come from `pack_weight`."""
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise(inputs.contiguous(), weight, bias, "none", [], ""))


def change_count(tensor: Tensor) -> int:
    """Return a counter that grows when `tensor` changes in place. It stays 0 for an inference tensor."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that `tensor` is a view of, or `tensor` itself if it is no view."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def restoring_float32_settings() -> Iterator[None]:
    """Restore PyTorch's TF32 settings on exit.

    The public getters cannot do this. Some raise an error when the old and new forms of a setting disagree,
    and the others do not tell an inherited value from one that was set.
    """
    before = torch.backends._get_fp32_precision_state()
    try:
        yield
    finally:
        torch.backends._set_fp32_precision_state(before)
