"""Every use of PyTorch's private and undocumented interfaces.

A new release of PyTorch may remove any of these. `tests/compute/test_private_torch.py` names those that are
gone, and checks that no other file uses one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor

# These are the last arguments of an int8 operator: an unscaled float32 result, and no activation function.
_AS_FLOAT32: tuple[object, ...] = 1.0, 0, torch.float32, "none", [], ""


def pack_int8_weight(weight: Tensor) -> Tensor:
    """Return a linear layer's int8 `weight` in the layout that `int8_linear` takes."""
    return cast(Tensor, torch.ops.onednn.qlinear_prepack(weight, None))


def int8_linear(inputs: Tensor, zero: int, weight: Tensor, scales: Tensor) -> Tensor:
    """Return `(inputs - zero) @ weight.T * scales` as float32, for uint8 `inputs` and a packed `weight`."""
    zeros = torch.zeros_like(scales, dtype=torch.int64)
    return cast(
        Tensor,
        torch.ops.onednn.qlinear_pointwise(inputs, 1.0, zero, weight, scales, zeros, None, *_AS_FLOAT32),
    )


def pack_int8_kernel(weight: Tensor, scales: Tensor, window: Sequence[Sequence[int]]) -> Tensor:
    """Return a convolution's int8 `weight` as `int8_conv2d` takes it, with the same `window`."""
    return cast(Tensor, torch.ops.onednn.qconv_prepack(weight, scales, 1.0, 0, *window, 1, None))


def int8_conv2d(inputs: Tensor, weight: Tensor, scales: Tensor, window: Sequence[Sequence[int]]) -> Tensor:
    """Convolve uint8 `inputs` with a packed `weight`, and multiply each output channel by its scale.

    `window` holds the stride, the padding and the dilation. The result is float32, with its channels last in
    memory.
    """
    zeros = torch.zeros_like(scales, dtype=torch.int64)
    return cast(
        Tensor,
        torch.ops.onednn.qconv_pointwise(
            inputs, 1.0, 0, weight, scales, zeros, None, *window, 1, *_AS_FLOAT32
        ),
    )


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
