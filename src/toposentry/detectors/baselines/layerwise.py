"""Implements the LID and Mahalanobis detectors, which each compute one statistic per layer.

They are the baselines in Goibert et al., *Detecting by Dissecting*. LID is local intrinsic dimensionality.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, Integers, add_prefix, strip_prefix
from toposentry.detectors.baselines.kernel import KernelDetector, squared_distances_to
from toposentry.detectors.protocol import Scores, prediction_arrays
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.stats.whitening import Whitening, held_out

_NEIGHBOURS = 20
_MIN_IN_CLASS = 5
_TINY = 1e-12
# Such a function maps one layer's (N, d) activations to each image's statistic.
LayerStatistic = Callable[[Floats], Floats]


class LayerwiseDetector(KernelDetector):
    """Describes an image by one standardised statistic per layer, and scores that with an SVM.

    Args:
        layers: The names of the modules whose outputs are read. The default is up to six, spread from the
            start of the network to its end.
    """

    _learnt: list[Arrays]
    _moments: Floats

    def __init__(self, *, layers: Sequence[str] | None = None) -> None:
        self.layers = list(dict.fromkeys([layers] if isinstance(layers, str) else layers or ()))

    def prepare(self, model: Model, seed: int) -> None:
        self.layers = self.layers or list(model.stages())
        if not self.layers:
            raise ToposentryError("found no Linear or Conv2d layer; name the layers to read")

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        features = model(pixels, self.layers)
        taps = {name: values.cpu().numpy() for name, values in zip(self.layers, features.taps, strict=True)}
        return {**prediction_arrays(model, features.logits), **add_prefix("layer", taps)}

    @abstractmethod
    def _learn_layer(self, activations: Floats, predictions: Integers) -> tuple[Arrays, Floats]:
        """Return what to keep of the clean images, and the statistic that each would have as a new image."""

    @abstractmethod
    def _measure_of(self, learnt: Arrays) -> LayerStatistic:
        """Return the function that computes a layer's statistic, from what `_learn_layer` kept."""

    @cached_property
    def _layer_statistics(self) -> list[LayerStatistic]:
        return [self._measure_of(learnt) for learnt in self._learnt]

    def _learn(self, reference: Arrays) -> Floats:
        predictions, layers = reference["predictions"][:, 0], strip_prefix("layer", reference).values()
        learnt, statistics = zip(*(self._learn_layer(layer, predictions) for layer in layers), strict=True)
        self._learnt, logged = list(learnt), np.log1p(statistics).T
        vars(self).pop("_layer_statistics", None)
        self._moments = np.stack([logged.mean(axis=0), np.maximum(logged.std(axis=0), 1e-3)])
        return self._standardise(logged)

    def _describe(self, measured: Arrays) -> Floats:
        pairs = zip(self._layer_statistics, strip_prefix("layer", measured).values(), strict=True)
        return self._standardise(np.log1p([statistic(values) for statistic, values in pairs]).T)

    def _standardise(self, logged: Floats) -> Floats:
        return np.ascontiguousarray((logged - self._moments[0]) / self._moments[1], np.float64)

    def score(self, measured: Arrays) -> Scores:
        described = self._describe(measured)
        evidence = {f"layer {name}": values for name, values in zip(self.layers, described.T, strict=True)}
        return Scores(altered=self._scores(described, measured), evidence=evidence)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {**super().state()[1], "moments": self._moments}
        for number, learnt in enumerate(self._learnt):
            arrays |= add_prefix(str(number), learnt)
        return {"layers": self.layers}, arrays

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = super().restore(settings, arrays)
        detector._moments = arrays["moments"]
        detector._learnt = [strip_prefix(str(number), arrays) for number in range(len(detector.layers))]
        return detector


class LID(LayerwiseDetector):
    """Estimates the local intrinsic dimensionality at each layer (Ma et al., 2018).

    The estimate is -1 / mean(log(r_i / r_k)), where r_1 to r_k are the distances to the k nearest clean
    images.
    """

    def _learn_layer(self, activations: Floats, predictions: Integers) -> tuple[Arrays, Floats]:
        squared = squared_distances_to(activations)(None)
        np.fill_diagonal(squared, np.inf)
        return {"reference": activations}, _intrinsic_dimension(squared)

    def _measure_of(self, learnt: Arrays) -> LayerStatistic:
        distances = squared_distances_to(learnt["reference"])
        return lambda activations: _intrinsic_dimension(distances(activations))


class Mahalanobis(LayerwiseDetector):
    """Computes the Mahalanobis distance to the nearest class mean at each layer (Lee et al., 2018).

    All classes share one covariance, which is shrunk towards a multiple of the identity. The classes are the
    model's own predictions, and those with fewer than five reference images are merged into one.
    """

    def _learn_layer(self, activations: Floats, predictions: Integers) -> tuple[Arrays, Floats]:
        def learn(rows: Integers) -> Arrays:
            _, classes, counts = np.unique(predictions[rows], return_inverse=True, return_counts=True)
            classes[counts[classes] < _MIN_IN_CLASS] = -1
            labels, classes = np.unique(classes, return_inverse=True)
            means = np.stack([activations[rows][classes == k].mean(axis=0) for k in range(len(labels))])
            return {"means": means, **asdict(Whitening.fit(activations[rows] - means[classes]))}

        count = len(activations)
        distances = held_out(lambda rows, others: self._measure_of(learn(rows))(activations[others]), count)
        return learn(np.arange(count)), distances

    def _measure_of(self, learnt: Arrays) -> LayerStatistic:
        whiten = Whitening(learnt["axes"], learnt["gains"])
        distances = squared_distances_to(whiten(learnt["means"]).numpy())
        return lambda activations: np.sqrt(distances(whiten(activations).numpy()).min(axis=1))


def _intrinsic_dimension(squared: Floats) -> Floats:
    """Return each image's LID, from its row of `squared` distances to the clean images."""
    count = min(_NEIGHBOURS, squared.shape[1] - 1)
    nearest = np.partition(squared, count - 1, axis=1)[:, :count].astype(np.float64) + _TINY
    mean_log = np.log(nearest / nearest[:, -1:]).mean(axis=1) / 2
    dimension: Floats = -1 / np.minimum(mean_log, -_TINY)
    return dimension
