"""Harmless changes to uint8 N x H x W x C images, which a detector of attacks should let pass."""

from collections.abc import Callable

import numpy as np
import torch
from PIL import ImageFilter

from toposentry.arrays import Array
from toposentry.detectors.views import recompress
from toposentry.images.convert import channels_first, from_pil, to_pil


def noisy(images: Array, levels: int, seed: int) -> Array:
    """Every value moved by `levels`, up or down: as far as an attack of that budget may move it."""
    random, moved = np.random.default_rng(seed), np.empty_like(images)
    for image, target in zip(images, moved, strict=True):
        target[:] = (image + random.choice([-levels, levels], image.shape)).clip(0, 255)
    return moved


def recompressed(images: Array, quality: int) -> Array:
    return _each(lambda image: recompress(image, quality), images)


def blurred(images: Array, radius: float) -> Array:
    return _each(lambda image: from_pil(to_pil(image).filter(ImageFilter.GaussianBlur(radius))), images)


def _each(change: Callable[[torch.Tensor], torch.Tensor], images: Array) -> Array:
    changed = [change(image) for image in channels_first(images)]
    return torch.stack(changed).permute(0, 2, 3, 1).numpy()
