"""A second classifier, on the pixels of small images, which an attack on the model seldom moves."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from toposentry.arrays import Array, Floats, Integers
from toposentry.stats.machines import doubt, opinion_scale, ridge
from toposentry.topology.distances import Distances

_MOST_VALUES = 1_024
_FREQUENCIES = 2_048
# The share of the way from always naming the commonest class to always agreeing with the model.
_LEAST_SKILL = 0.6


def outline(pixels: Tensor) -> Tensor:
    """(N, C, H, W) floats as vectors of about a thousand values at most."""
    side = math.ceil(math.sqrt(pixels[0].numel() / _MOST_VALUES))
    return avg_pool2d(pixels, side, ceil_mode=True).flatten(1)


@dataclass(frozen=True)
class PixelOpinion:
    """Ridge regression under a Gaussian kernel, in random Fourier features (Rahimi and Recht, 2007).

    In that form it keeps no image. `signs` are the frequencies, packed a bit a value.
    """

    signs: Array
    scale: Floats
    weights: Floats
    classes: Integers

    @classmethod
    def fit(cls, outlines: Tensor, predictions: Integers) -> tuple[Self, Floats] | None:
        """Also gives each image's doubt in a fit without it. None if pixels say too little of the class."""
        signs = np.packbits(np.random.default_rng(0).random((_FREQUENCIES, outlines.shape[1])) < 0.5, axis=1)
        scale = opinion_scale(Distances(outlines).pairwise())
        waves = _waves(outlines, _frequencies(signs, scale)).double()
        classes, weights, doubts = ridge((waves @ waves.T).numpy(), predictions, np.zeros(len(waves), bool))
        commonest = np.bincount(predictions).max() / len(predictions)
        if np.mean(doubts < 0) - commonest <= _LEAST_SKILL * (1 - commonest):
            return None
        return cls(signs, scale, (waves.T @ torch.from_numpy(weights)).float().numpy(), classes), doubts

    def __call__(self, outlines: Tensor, predictions: Integers) -> Tensor:
        frequencies, weights = self._tensors
        return doubt(_waves(outlines, frequencies) @ weights, self.classes == predictions[:, None])

    @cached_property
    def _tensors(self) -> tuple[Tensor, Tensor]:
        with torch.inference_mode(False):
            return _frequencies(self.signs, self.scale), torch.tensor(self.weights)


def _frequencies(signs: Array, scale: Floats) -> Tensor:
    return (torch.from_numpy(np.unpackbits(signs, axis=1)).float() * 2 - 1) * math.sqrt(2 / scale.item())


def _waves(outlines: Tensor, frequencies: Tensor) -> Tensor:
    phases = outlines.float() @ frequencies[:, : outlines.shape[1]].T
    return torch.cat([phases.cos(), phases.sin()], dim=1) / math.sqrt(len(frequencies))
