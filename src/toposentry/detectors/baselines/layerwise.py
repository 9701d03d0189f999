"""LID and Mahalanobis, which give a number a layer. They are the baselines of Goibert et al."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, Integers, add_prefix, strip_prefix
from toposentry.detectors.baselines.kernel import KernelDetector, euclidean
from toposentry.detectors.protocol import Scores, predicted
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.stats.whitening import Whitening, held_out

_NEIGHBOURS = 20
_MIN_IN_CLASS = 5
_TINY = 1e-12
Measure = Callable[[Floats], Floats]


class LayerwiseDetector(KernelDetector):
    """`layers` names modules whose outputs are read. The default is up to six, from start to end."""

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
        return {**predicted(features.logits), **add_prefix("layer", taps)}

    @abstractmethod
    def _learn_layer(self, activations: Floats, predictions: Integers) -> tuple[Arrays, Floats]:
        """What to keep of the clean images, and the number that each would have as a new one."""

    @abstractmethod
    def _measure_of(self, learnt: Arrays) -> Measure: ...

    @cached_property
    def _measures(self) -> list[Measure]:
        return [self._measure_of(learnt) for learnt in self._learnt]

    def _learn(self, reference: Arrays) -> Floats:
        predictions = reference["predictions"][:, 0]
        found = [
            self._learn_layer(values, predictions) for values in strip_prefix("layer", reference).values()
        ]
        self._learnt, numbers = [learnt for learnt, _ in found], np.log1p([own for _, own in found]).T
        vars(self).pop("_measures", None)
        self._moments = np.stack([numbers.mean(axis=0), np.maximum(numbers.std(axis=0), 1e-3)])
        return self._standard(numbers)

    def _describe(self, measured: Arrays) -> Floats:
        pairs = zip(self._measures, strip_prefix("layer", measured).values(), strict=True)
        return self._standard(np.log1p([measure(values) for measure, values in pairs]).T)

    def _standard(self, numbers: Floats) -> Floats:
        return np.ascontiguousarray((numbers - self._moments[0]) / self._moments[1], np.float64)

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
    """Local intrinsic dimensionality (Ma et al., 2018): -1 / mean(log(r_i / r_k)) over k clean neighbours."""

    def _learn_layer(self, activations: Floats, predictions: Integers) -> tuple[Arrays, Floats]:
        squared = euclidean(activations)(None)
        np.fill_diagonal(squared, np.inf)
        return {"reference": activations}, _dimension(squared)

    def _measure_of(self, learnt: Arrays) -> Measure:
        ruler = euclidean(learnt["reference"])
        return lambda activations: _dimension(ruler(activations))


class Mahalanobis(LayerwiseDetector):
    """The least distance to a class's mean under one shared, shrunk covariance (Lee et al., 2018).

    Classes are the model's own predictions, and those with fewer than five reference images count as one.
    """

    def _learn_layer(self, activations: Floats, predictions: Integers) -> tuple[Arrays, Floats]:
        def learn(rows: Integers) -> Arrays:
            _, classes, counts = np.unique(predictions[rows], return_inverse=True, return_counts=True)
            classes = np.unique(np.where(counts[classes] < _MIN_IN_CLASS, -1, classes), return_inverse=True)[
                1
            ]
            means = np.stack(
                [activations[rows][classes == name].mean(axis=0) for name in range(classes.max() + 1)]
            )
            return {"means": means, **asdict(Whitening.fit(activations[rows] - means[classes]))}

        own = held_out(
            lambda rows, others: self._measure_of(learn(rows))(activations[others]), len(activations)
        )
        return learn(np.arange(len(activations))), own

    def _measure_of(self, learnt: Arrays) -> Measure:
        whiten = Whitening(learnt["axes"], learnt["gains"])
        ruler = euclidean(whiten(learnt["means"]).numpy())
        return lambda activations: np.sqrt(ruler(whiten(activations).numpy()).min(axis=1))


def _dimension(squared: Floats) -> Floats:
    count = min(_NEIGHBOURS, squared.shape[1] - 1)
    nearest = np.partition(squared, count - 1, axis=1)[:, :count].astype(np.float64) + _TINY
    mean_log = np.log(nearest / nearest[:, -1:]).mean(axis=1) / 2
    dimension: Floats = -1 / np.minimum(mean_log, -_TINY)
    return dimension
