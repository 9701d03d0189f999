"""Checking the shape, dtype and range of images that are given as arrays or tensors."""

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError
from toposentry.images.frames import check_size

ArrayOrTensor = np.ndarray | Tensor
_CHANNELS = (1, 3, 4)
_TOLERANCE = 1e-6


def as_batch(images: Array | Tensor) -> Array | Tensor:
    """Return a view of one image or a batch with the shape (N, C, H, W).

    If the channels could be either first or last, they are taken to be last in an array and first in a
    tensor.
    """
    shape, is_tensor = tuple(images.shape), isinstance(images, Tensor)
    if len(shape) == 3 and not is_tensor and shape[0] in (3, 4) and shape[2] not in _CHANNELS:
        raise ToposentryError(
            f"an array of shape {shape} may be one colour image or {shape[0]} grey ones; give N x H x W x C"
        )
    if len(shape) == 2:
        batch = images[None, None]
    elif len(shape) == 3 and shape[2] not in _CHANNELS and shape[0] not in _CHANNELS:
        batch = images[:, None]
    elif len(shape) in (3, 4) and (shape[-1] in _CHANNELS or shape[-3] in _CHANNELS):
        batch = images if len(shape) == 4 else images[None]
        if shape[-1] in _CHANNELS and not (is_tensor and shape[-3] in _CHANNELS):
            batch = batch.swapaxes(1, 3).swapaxes(2, 3)
    else:
        raise ToposentryError(f"shape {shape} is not that of images; give N x H x W x C, with C of 1, 3 or 4")
    check_size(*batch.shape[2:])
    return batch


def is_float(values: Array | Tensor) -> bool:
    """Return whether an array or tensor has a floating-point dtype."""
    return values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind == "f"


def to_pixels(image: Array | Tensor) -> Tensor:
    """Check one (C, H, W) image, and return a copy as uint8 or as float32 in [0, 1].

    A fourth channel is alpha, and is kept.
    """
    # The channels stay last in memory, which is the layout that Pillow needs.
    if isinstance(image, Tensor):
        pixels = image.detach().cpu().permute(1, 2, 0).clone(memory_format=torch.contiguous_format)
    elif image.dtype.kind in "biuf":
        # Torch has no type for NumPy's longdouble.
        native = np.dtype(float) if image.dtype.char == "g" else image.dtype.newbyteorder("=")
        pixels = torch.from_numpy(np.array(image.transpose(1, 2, 0), dtype=native, order="C"))
    else:
        raise ToposentryError(f"the pixels are {image.dtype}; give uint8, or floats in [0, 1]")
    if pixels.dtype != torch.uint8:
        pixels = _from_floats(pixels)
    return pixels.permute(2, 0, 1)


def _from_floats(pixels: Tensor) -> Tensor:
    """Check that `pixels` are floats in [0, 1], and return them as uint8 if that loses nothing."""
    if not pixels.is_floating_point():
        raise ToposentryError(f"the pixels are {pixels.dtype}; give uint8, or floats in [0, 1]")
    pixels = pixels.float()
    if not pixels.isfinite().all():
        raise ToposentryError("the pixels hold NaN or infinity; give finite values in [0, 1]")
    low, high = float(pixels.min()), float(pixels.max())
    if low < -_TOLERANCE or high > 1 + _TOLERANCE:
        fix = (
            "divide by 255, or give uint8"
            if low >= 0 and high > 4
            else "they look already normalised: leave out Normalize, which the model applies itself"
        )
        raise ToposentryError(f"the pixels run from {low:.3g} to {high:.3g}, outside [0, 1]; {fix}")
    # Floats that are exact 8-bit levels become uint8, so that an image scores the same in either form. Finer
    # values are kept, because rounding could erase a perturbation that reaches the deployed model.
    levels = (pixels * 255).round()
    if (levels / 255 - pixels).abs().max() <= _TOLERANCE:
        return levels.to(torch.uint8)
    return pixels.clamp(0, 1)
