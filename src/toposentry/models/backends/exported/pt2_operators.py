"""The operators that a `torch.export` program may call.

PyTorch has operators that read and write files, print, or start communication, and other libraries register
more. A program may therefore call only those listed here, which compute tensors from tensors and numbers.
"""

import math
import operator
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

import torch

from toposentry.errors import ToposentryError
from toposentry.models.backends.exported.graph import Role

# Each name also stands for its in-place form. Operators that PyTorch tags as pointwise need no entry.
_OPERATORS: dict[Role, str] = {
    "convolution": "conv1d conv2d convolution",
    "product": "linear matmul mm bmm addmm baddbmm einsum",
    "batch_norm": "batch_norm native_batch_norm _native_batch_norm_legit "
    "_native_batch_norm_legit_no_training group_norm native_group_norm instance_norm",
    "layer_norm": "layer_norm native_layer_norm rms_norm",
    "attention": "scaled_dot_product_attention",
    "activation": "relu relu6 leaky_relu prelu hardtanh elu celu selu gelu hardswish mish silu",
    "add": "add",
    "multiply": "mul",
    "convert": "to _to_copy type_as alias clone contiguous detach lift_fresh_copy dropout feature_dropout "
    "alpha_dropout feature_alpha_dropout",
    "shape": "sym_size sym_numel sym_stride sym_storage_offset new_zeros new_ones new_full new_empty "
    "zeros_like ones_like full_like empty_like",
    "other": """
        view view_as view_copy _unsafe_view reshape reshape_as flatten unflatten squeeze unsqueeze permute
        transpose t mT numpy_T movedim moveaxis swapaxes expand expand_as broadcast_to broadcast_tensors
        repeat repeat_interleave tile as_strided unfold im2col col2im diagonal diag_embed tril triu flip
        roll rot90 cat concat concatenate stack hstack vstack split split_with_sizes tensor_split chunk
        unbind narrow select slice index index_select gather take_along_dim embedding one_hot masked_fill
        where copy fill zero index_put scatter scatter_add slice_scatter select_scatter pixel_shuffle
        pixel_unshuffle channel_shuffle pad constant_pad_nd reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d arange linspace zeros ones full empty eye scalar_tensor meshgrid
        item _local_scalar_dense sum mean prod amax amin max min argmax argmin any all std var std_mean
        var_mean cumsum logsumexp norm linalg_norm linalg_vector_norm sort argsort topk median softmax
        _softmax _safe_softmax log_softmax _log_softmax log_sigmoid hardsigmoid softplus glu threshold
        max_pool1d max_pool2d max_pool3d max_pool2d_with_indices avg_pool1d avg_pool2d avg_pool3d
        adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d adaptive_max_pool1d adaptive_max_pool2d
        upsample_nearest2d _upsample_nearest_exact2d upsample_linear1d upsample_bilinear2d
        upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa grid_sampler grid_sampler_2d
        affine_grid_generator conv3d conv_transpose2d outer tensordot cdist cosine_similarity _weight_norm
        floor_divide divide multiply subtract __and__ __or__ __xor__ fft_fft2
        fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn view_as_real view_as_complex
        real imag complex polar
    """,
}
_ROLES = {name: role for role, names in _OPERATORS.items() for name in names.split()}
_ARITHMETIC = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_"
# A program with a dynamic shape computes the lengths of its axes with these.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "not", "min", "max")},
    "torch.sym_ite": torch.sym_ite,
    "torch._sym_sqrt": math.sqrt,
    "math.trunc": math.trunc,
    # A whole power is bounded, so that it cannot make a number with billions of digits.
    "_operator.pow": lambda base, power: base**power if abs(power) <= 64 else math.pow(base, power),
}
# These check the device and the sizes that the program was exported for, and compute nothing.
_ASSERTION = re.compile(r"torch\.ops\.aten\.(_assert_\w+|sym_constrain_range\w*)\.\w+")
_ATEN = re.compile(r"torch\.ops\.aten\.(\w+)\.([A-Za-z]\w*)")
_RANDOM = re.compile(r"torch\.ops\.aten\.(bernoulli|rand|normal|uniform|native_dropout)")


def is_assertion(target: str) -> bool:
    """Return whether the operator `target` only checks its arguments, and so can be left out."""
    return _ASSERTION.fullmatch(target) is not None


def is_training(target: str, arguments: Mapping[str, Any]) -> bool:
    """Return whether a call draws random numbers or updates running statistics, as layers do in training."""
    if "batch_norm" in target:
        return bool(arguments.get("training")) and arguments.get("running_mean") is not None
    drops_out = (arguments.get("train") and arguments.get("p")) or arguments.get("dropout_p")
    return bool(drops_out or _RANDOM.match(target))


def role(target: str) -> Role:
    """Return what the operator `target` does, as far as that matters for finding layers."""
    match = _ATEN.fullmatch(target)
    return _ROLES.get(match[1].removesuffix("_"), "other") if match else "other"


@cache
def find_operator(target: str) -> Callable[..., Any]:
    """Return a function that calls the operator `target` with named arguments, if a program may use it."""
    if (function := _ON_NUMBERS.get(target)) is not None:
        return lambda **numbers: function(*map(_as_number, numbers.values()))
    if match := _ATEN.fullmatch(target):
        name, overload = match.groups()
        # The namespace has attributes that are no operators, and those have no overloads.
        packet = getattr(torch.ops.aten, name, None)
        if overload in getattr(packet, "overloads", list)():
            found = getattr(packet, overload)
            if name in _ROLES or name.removesuffix("_") in _ROLES or torch.Tag.pointwise in found.tags:
                return cast(Callable[..., Any], found)
    raise ToposentryError(
        f"it calls {target!r}, which is not among the operators that are known to be safe; if you trust the "
        "file, load it yourself and wrap a function that calls it"
    )


def _as_number(value: Any) -> int | float:
    if not isinstance(value, int | float) or abs(value) >= 2**63:
        raise ValueError("the program computes a size from something that is no size")
    return value
