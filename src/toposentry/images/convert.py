"""Between the forms of checked pixels: uint8 levels, floats in [0, 1], and PIL."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

from toposentry.arrays import Array


def to_unit_range(pixels: Tensor) -> Tensor:
    return pixels if pixels.is_floating_point() else pixels / 255


def to_levels(pixels: Tensor) -> Tensor:
    return (pixels * 255).round().to(torch.uint8) if pixels.is_floating_point() else pixels


def rescale(pixels: Tensor, height: int, width: int) -> Tensor:
    """One (C, H, W) image at another size, for views and thumbnails. Models have their own resize."""
    return interpolate(pixels[None], (height, width), mode="bilinear", antialias=True)[0]


def channels_first(images: Array) -> Tensor:
    """An N x H x W x C array as an (N, C, H, W) tensor, without a copy."""
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def to_pil(pixels: Tensor) -> Image.Image:
    """`pixels` is uint8 (C, H, W), with C of 1 or 3."""
    return Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy())


def from_pil(image: Image.Image) -> Tensor:
    """`image` is in mode L or RGB."""
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def encode(pixels: Tensor, kind: str, **options: int) -> bytes:
    """The content of an image file, with Pillow's format names and options."""
    content = io.BytesIO()
    to_pil(pixels).save(content, kind, **options)
    return content.getvalue()
