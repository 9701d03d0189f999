"""Two-sample tests on a few learnt features of each point: ME, SCF and the classifier test.

A witness learns its parameters from two samples, and is then tested on others.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from toposentry.stats.mmd import gaussian, median_distance, squared_distances
from toposentry.stats.permutation import TwoSampleTest, permutation_test
from toposentry.stats.training import Parameters, maximise

_PLACES = 5
_HIDDEN_UNITS = 32
# Features lie within [-1, 1]. With a smaller ridge, training chases directions in which its few pairs happen
# not to vary, and the test loses power.
_RIDGE = 0.1


class Witness(ABC):
    @torch.inference_mode(False)
    def learn(self, x: Tensor, y: Tensor, seed: int) -> Parameters:
        """From two (n, d) samples. The points are centred, and scaled to a median distance of 1."""
        pooled = torch.cat([x, y])
        frame = {
            "centre": pooled.mean(dim=0),
            "unit": pooled.new_tensor([median_distance(squared_distances(pooled))]),
        }
        points = _standardise(pooled, frame)
        start = self._start(points, torch.Generator().manual_seed(seed))
        learnt = maximise(
            lambda now: self._objective(*self._features(points, now).chunk(2)), start, rate=0.01
        )
        return frame | learnt

    def test(
        self, x: Tensor, y: Tensor, parameters: Parameters, *, permutations: int, seed: int
    ) -> TwoSampleTest:
        features = self._features(_standardise(torch.cat([x, y]), parameters), parameters).double()
        return permutation_test(
            lambda orders: self._statistics(features, orders[:, : len(x)], orders[:, len(x) :]),
            len(features),
            permutations=permutations,
            seed=seed,
            rounding=1e-12,
        )

    @abstractmethod
    def _start(self, points: Tensor, generator: torch.Generator) -> Parameters: ...

    @abstractmethod
    def _features(self, points: Tensor, parameters: Parameters) -> Tensor: ...

    def _objective(self, first: Tensor, second: Tensor) -> Tensor:
        return hotelling((first - second).double())

    def _statistics(self, features: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """For (k, n) and (k, m) rows of `features`. The larger sample's surplus has no partner."""
        pairs = min(first.shape[1], second.shape[1])
        return hotelling(features[first[:, :pairs]] - features[second[:, :pairs]])


class MeanEmbedding(Witness):
    """A Gaussian kernel at five locations (Jitkrittum et al., 2016)."""

    def _start(self, points: Tensor, generator: torch.Generator) -> Parameters:
        # Draws from the Gaussian that fits the points. At a point itself the kernel would be an outlier.
        mixtures = torch.randn(_PLACES, len(points), generator=generator) / math.sqrt(len(points))
        return {"locations": mixtures @ points, "log_bandwidth": torch.zeros(1)}

    def _features(self, points: Tensor, parameters: Parameters) -> Tensor:
        locations = parameters["locations"]
        squared = points.square().sum(1, keepdim=True) + locations.square().sum(1) - 2 * points @ locations.T
        return gaussian(squared, parameters["log_bandwidth"].exp())


class SmoothCharacteristic(Witness):
    """A sine and a cosine at five frequencies, under a Gaussian envelope (Chwialkowski et al., 2015)."""

    def _start(self, points: Tensor, generator: torch.Generator) -> Parameters:
        frequencies = torch.randn(_PLACES, points.shape[1], generator=generator)
        return {"frequencies": frequencies, "log_bandwidth": torch.zeros(1)}

    def _features(self, points: Tensor, parameters: Parameters) -> Tensor:
        bandwidth = parameters["log_bandwidth"].exp()
        angles = points @ parameters["frequencies"].T / bandwidth
        envelope = gaussian(points.square().sum(1, keepdim=True), bandwidth)
        return envelope * torch.cat([angles.sin(), angles.cos()], dim=1)


class Classifier(Witness):
    """The difference between the samples' mean logits under a network of one hidden layer (C2ST)."""

    def _start(self, points: Tensor, generator: torch.Generator) -> Parameters:
        return {
            "first": torch.randn(points.shape[1], _HIDDEN_UNITS, generator=generator)
            / math.sqrt(points.shape[1]),
            "bias": torch.zeros(_HIDDEN_UNITS),
            "second": torch.randn(_HIDDEN_UNITS, generator=generator) / math.sqrt(_HIDDEN_UNITS),
        }

    def _features(self, points: Tensor, parameters: Parameters) -> Tensor:
        return (points @ parameters["first"] + parameters["bias"]).relu() @ parameters["second"]

    def _objective(self, first: Tensor, second: Tensor) -> Tensor:
        labels = torch.cat([torch.zeros_like(first), torch.ones_like(second)])
        return -binary_cross_entropy_with_logits(torch.cat([first, second]), labels)

    def _statistics(self, features: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return features[second].mean(dim=1) - features[first].mean(dim=1)


def hotelling(differences: Tensor) -> Tensor:
    """n * mean' (cov + ridge)^-1 mean, over the n rows of (..., n, features) paired differences."""
    count, width = differences.shape[-2:]
    mean = differences.mean(dim=-2, keepdim=True)
    centred = differences - mean
    covariance = centred.mT @ centred / (count - 1) + _RIDGE * torch.eye(width, dtype=differences.dtype)
    statistic: Tensor = count * (mean @ torch.linalg.solve(covariance, mean.mT))[..., 0, 0]
    return statistic


def _standardise(points: Tensor, frame: Parameters) -> Tensor:
    return (points - frame["centre"]) / frame["unit"]
