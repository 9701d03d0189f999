"""Arrays and tensors, to pixels."""

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError
from toposentry.images.frames import check_size

_CHANNELS = (1, 3, 4)
_ROUNDING = 1e-6


def as_batch(images: Array | Tensor) -> Array | Tensor:
    """A view of one image or many as N x C x H x W.

    Where the shape allows both readings, arrays have their channels last and tensors first.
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


def to_pixels(image: Array | Tensor) -> Tensor:
    """A checked copy of one C x H x W image, whose fourth channel, if it has one, is alpha."""
    # Channels stay last in memory, as Pillow wants them.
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
    if not pixels.is_floating_point():
        raise ToposentryError(f"the pixels are {pixels.dtype}; give uint8, or floats in [0, 1]")
    pixels = pixels.float()
    if not pixels.isfinite().all():
        raise ToposentryError("the pixels hold NaN or infinity; give finite values in [0, 1]")
    low, high = float(pixels.min()), float(pixels.max())
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        fix = (
            "divide by 255, or give uint8"
            if low >= 0 and high > 4
            else "they look already normalised: leave out Normalize, which the model applies itself"
        )
        raise ToposentryError(f"the pixels run from {low:.3g} to {high:.3g}, outside [0, 1]; {fix}")
    # An 8-bit image scores the same however it arrives. Finer values are kept: rounding them could erase a
    # perturbation that the deployed model sees.
    levels = (pixels * 255).round()
    if (levels / 255 - pixels).abs().max() <= _ROUNDING:
        return levels.to(torch.uint8)
    return pixels.clamp(0, 1)
