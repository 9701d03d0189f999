"""Converting between uint8 tensors, float tensors in [0, 1] and Pillow images. No values are checked here."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from toposentry.arrays import Array


def to_unit_range(pixels: Tensor) -> Tensor:
    """Return uint8 `pixels` as floats in [0, 1]. Floats are returned unchanged."""
    return pixels if pixels.is_floating_point() else pixels / 255


def to_levels(pixels: Tensor) -> Tensor:
    """Round float `pixels` in [0, 1] to uint8. uint8 pixels are returned unchanged."""
    return (pixels * 255).round().to(torch.uint8) if pixels.is_floating_point() else pixels


def stack_images(images: Sequence[Tensor]) -> Tensor:
    """Stack (C, H, W) images into a batch. It is uint8, unless any image is in floats."""
    has_floats = any(image.is_floating_point() for image in images)
    return torch.stack([to_unit_range(image) if has_floats else image for image in images])


def rescale(pixels: Tensor, height: int, width: int) -> Tensor:
    """Resize one (C, H, W) image bilinearly. To prepare a model's input, use `Preprocess.resize` instead."""
    return interpolate(pixels[None], (height, width), mode="bilinear", antialias=True)[0]


def channels_first(images: Array) -> Tensor:
    """Return an (N, H, W, C) array as an (N, C, H, W) tensor, without a copy."""
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def to_pil(pixels: Tensor) -> Image.Image:
    """Return uint8 `pixels` of shape (C, H, W) as a Pillow image. C must be 1 or 3."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def from_pil(image: Image.Image) -> Tensor:
    """Return a Pillow image in mode L or RGB as a uint8 tensor of shape (C, H, W)."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def encode(pixels: Tensor, kind: str, **options: int) -> bytes:
    """Return `pixels` as the bytes of an image file. `kind` and `options` go to Pillow's `save`."""
    content = io.BytesIO()
    to_pil(pixels).save(content, kind, **options)
    return content.getvalue()
