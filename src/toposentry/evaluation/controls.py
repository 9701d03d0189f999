"""Harmless changes to one uint8 (C, H, W) image, which a detector of attacks should not flag."""

import numpy as np
import torch
from PIL import ImageFilter
from torch import Tensor

from toposentry.arrays import Integers
from toposentry.images.convert import from_pil, to_pil


def noisy(image: Tensor, levels: int, random: np.random.Generator) -> Tensor:
    """Move every value up or down at random by `levels`/255, as far as an attack with that `eps` may."""
    moves = random.choice([-levels, levels], image.permute(1, 2, 0).shape)
    return (image + torch.from_numpy(moves).permute(2, 0, 1)).clamp(0, 255).to(torch.uint8)


def noise_like(image: Tensor, moves: Integers, random: np.random.Generator) -> Tensor:
    """Add noise that is as large in every norm as an attack that moved `moves[k]` values by k levels.

    A move that would leave the range goes the other way, so that black images get as much noise as grey ones.
    """
    start = image.numpy().astype(np.int16)
    steps = random.choice(len(moves), start.shape, p=moves / moves.sum())
    steps *= random.choice([-1, 1], start.shape)
    steps = np.where((start + steps < 0) | (start + steps > 255), -steps, steps)
    return torch.from_numpy((start + steps).clip(0, 255).astype(np.uint8))


def blurred(image: Tensor, radius: float) -> Tensor:
    """Apply a Gaussian blur of `radius` pixels."""
    return from_pil(to_pil(image).filter(ImageFilter.GaussianBlur(radius)))


def brightened(image: Tensor, factor: float) -> Tensor:
    """Multiply every value by `factor`, and clip at white."""
    return (image * factor).round().clamp(max=255).to(torch.uint8)
