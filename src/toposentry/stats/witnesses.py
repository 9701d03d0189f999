"""Two-sample tests on a few learnt features of each point.

They are the mean embedding (ME), smooth characteristic function (SCF) and classifier (C2ST) tests.
"""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from toposentry.stats.mmd import gaussian, median_distance, squared_distances
from toposentry.stats.permutation import TwoSampleTest, permutation_test
from toposentry.stats.training import Parameters, maximise

_TEST_LOCATIONS = 5
_HIDDEN_UNITS = 32
# Features lie within [-1, 1]. This ridge is added to the diagonal of their covariance. With a smaller one,
# training overfits to directions in which the few training points happen not to vary, and the test loses
# power.
_RIDGE = 0.1


class Witness(ABC):
    """A learnt function of a point whose mean differs between two distributions.

    It learns its parameters from one pair of samples, and must then be tested on another pair.
    """

    @torch.inference_mode(False)
    def learn(self, x: Tensor, y: Tensor, seed: int) -> Parameters:
        """Return parameters that tell two (n, d) samples apart.

        The points are first centred and scaled to a median distance of 1. The parameters include that
        scaling.
        """
        pooled = torch.cat([x, y])
        unit = pooled.new_tensor([median_distance(squared_distances(pooled))])
        scaling = {"centre": pooled.mean(dim=0), "unit": unit}
        points = _standardise(pooled, scaling)
        start = self._initial_parameters(points, torch.Generator().manual_seed(seed))

        def objective(parameters: Parameters) -> Tensor:
            return self._objective(*self._features(points, parameters).chunk(2))

        return scaling | maximise(objective, start, rate=0.01)

    def test(
        self, x: Tensor, y: Tensor, parameters: Parameters, *, permutations: int, seed: int
    ) -> TwoSampleTest:
        """Run a permutation test of (n, d) `x` against (m, d) `y`, with the `parameters` from `learn`."""
        features = self._features(_standardise(torch.cat([x, y]), parameters), parameters).double()
        size = len(features)

        def statistic(orders: Tensor) -> Tensor:
            return self._statistics(features, orders[:, : len(x)], orders[:, len(x) :])

        return permutation_test(statistic, size, permutations=permutations, seed=seed, rounding=1e-12)

    @abstractmethod
    def _initial_parameters(self, points: Tensor, generator: torch.Generator) -> Parameters: ...

    @abstractmethod
    def _features(self, points: Tensor, parameters: Parameters) -> Tensor: ...

    def _objective(self, first: Tensor, second: Tensor) -> Tensor:
        return hotelling((first - second).double())

    def _statistics(self, features: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """Return the statistic for k splits of `features` into (k, n) `first` and (k, m) `second` rows.

        The rows of the two samples are paired, so the extra rows of the larger sample are left out.
        """
        pairs = min(first.shape[1], second.shape[1])
        return hotelling(features[first[:, :pairs]] - features[second[:, :pairs]])


class MeanEmbedding(Witness):
    """The mean embedding (ME) test (Jitkrittum et al., 2016).

    Its features are a Gaussian kernel at five learnt locations.
    """

    def _initial_parameters(self, points: Tensor, generator: torch.Generator) -> Parameters:
        # The locations are sampled from a Gaussian fitted to the points. A location on one of the points
        # would make that point's feature an outlier.
        mixtures = torch.randn(_TEST_LOCATIONS, len(points), generator=generator) / math.sqrt(len(points))
        return {"locations": mixtures @ points, "log_bandwidth": torch.zeros(1)}

    def _features(self, points: Tensor, parameters: Parameters) -> Tensor:
        locations = parameters["locations"]
        squared = points.square().sum(1, keepdim=True) + locations.square().sum(1) - 2 * points @ locations.T
        return gaussian(squared, parameters["log_bandwidth"].exp())


class SmoothCharacteristic(Witness):
    """The SCF test, which compares smoothed characteristic functions (Chwialkowski et al., 2015).

    Its features are a sine and a cosine at five learnt frequencies, under a Gaussian envelope.
    """

    def _initial_parameters(self, points: Tensor, generator: torch.Generator) -> Parameters:
        frequencies = torch.randn(_TEST_LOCATIONS, points.shape[1], generator=generator)
        return {"frequencies": frequencies, "log_bandwidth": torch.zeros(1)}

    def _features(self, points: Tensor, parameters: Parameters) -> Tensor:
        bandwidth = parameters["log_bandwidth"].exp()
        angles = points @ parameters["frequencies"].T / bandwidth
        envelope = gaussian(points.square().sum(1, keepdim=True), bandwidth)
        return envelope * torch.cat([angles.sin(), angles.cos()], dim=1)


class Classifier(Witness):
    """The C2ST test, which compares the samples' mean logits under a network with one hidden layer."""

    def _initial_parameters(self, points: Tensor, generator: torch.Generator) -> Parameters:
        first = torch.randn(points.shape[1], _HIDDEN_UNITS, generator=generator) / math.sqrt(points.shape[1])
        second = torch.randn(_HIDDEN_UNITS, generator=generator) / math.sqrt(_HIDDEN_UNITS)
        return {"first": first, "bias": torch.zeros(_HIDDEN_UNITS), "second": second}

    def _features(self, points: Tensor, parameters: Parameters) -> Tensor:
        return (points @ parameters["first"] + parameters["bias"]).relu() @ parameters["second"]

    def _objective(self, first: Tensor, second: Tensor) -> Tensor:
        labels = torch.cat([torch.zeros_like(first), torch.ones_like(second)])
        return -binary_cross_entropy_with_logits(torch.cat([first, second]), labels)

    def _statistics(self, features: Tensor, first: Tensor, second: Tensor) -> Tensor:
        return features[second].mean(dim=1) - features[first].mean(dim=1)


def hotelling(differences: Tensor) -> Tensor:
    """Return Hotelling's statistic `n * mean' (cov + ridge)^-1 mean` of (..., n, features) `differences`."""
    count, width = differences.shape[-2:]
    mean = differences.mean(dim=-2, keepdim=True)
    centred = differences - mean
    covariance = centred.mT @ centred / (count - 1) + _RIDGE * torch.eye(width, dtype=differences.dtype)
    statistic: Tensor = count * (mean @ torch.linalg.solve(covariance, mean.mT))[..., 0, 0]
    return statistic


def _standardise(points: Tensor, scaling: Parameters) -> Tensor:
    return (points - scaling["centre"]) / scaling["unit"]
