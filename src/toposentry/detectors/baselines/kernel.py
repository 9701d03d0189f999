"""What the detectors of Goibert et al. share: a kernel machine on distances between images' descriptions."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from toposentry.arrays import Arrays, Floats, Integers, Mask, add_prefix, strip_prefix, take
from toposentry.detectors.protocol import ImageDetector, Scores
from toposentry.stats.machines import KernelMachine, one_class, two_class
from toposentry.topology.distances import Distances

# The distances from (m, ...) descriptions to some fixed ones or, given None, among those.
DistanceFunction = Callable[[Floats | None], Floats]


class KernelDetector(ImageDetector):
    """A one-class SVM on clean images or, given attacked examples, an SVC. Both also flag harmless noise."""

    reference_every = 2
    max_reference = 1_000
    is_trainable = True
    chunk_size = 256
    # The one-class kernel's scale, over the median distance. A wide one finds a blend of classes clean.
    width = 0.1
    _machine: KernelMachine
    _support: Floats

    @abstractmethod
    def _learn(self, reference: Arrays) -> Floats:
        """Fit `_describe`, and give the descriptions that the reference images would have as new ones."""

    @abstractmethod
    def _describe(self, measured: Arrays) -> Floats: ...

    def _distances_to(self, fixed: Floats) -> DistanceFunction:
        return euclidean(fixed)

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        described, predictions = self._learn(reference), reference["predictions"][:, 0]
        if attacked is not None:
            attacked = take(attacked, slice(self.max_reference))
            described = np.concatenate([described, self._describe(attacked)])
            predictions = np.concatenate([predictions, attacked["predictions"][:, 0]])
        is_attacked = np.arange(len(described)) >= len(reference["predictions"])
        self._machine = self._train(self._distances_to(described)(None), predictions, is_attacked)
        self._support = described[self._machine.support]
        vars(self).pop("_to_support", None)
        return self

    def _train(self, distances: Floats, predictions: Integers, is_attacked: Mask) -> KernelMachine:
        return two_class(distances, is_attacked) if is_attacked.any() else one_class(distances, self.width)

    def score(self, measured: Arrays) -> Scores:
        return Scores(altered=self._scores(self._describe(measured), measured))

    def _scores(self, described: Floats, measured: Arrays) -> Floats:
        parts = np.split(described, range(self.chunk_size, len(described), self.chunk_size))
        return self._machine(
            np.concatenate(list(map(self._to_support, parts))), measured["predictions"][:, 0]
        )

    @cached_property
    def _to_support(self) -> DistanceFunction:
        return self._distances_to(self._support)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {"support": self._support, **add_prefix("machine", self._machine.arrays())}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = cls(**settings)
        detector._support, detector._machine = (
            arrays["support"],
            KernelMachine.restore(strip_prefix("machine", arrays)),
        )
        return detector


def euclidean(fixed: Floats) -> DistanceFunction:
    """Squared distances, which make the kernel a Gaussian."""
    distances = Distances(points := torch.from_numpy(fixed))
    return lambda rows: (
        distances.pairwise() if rows is None else distances.squared(torch.from_numpy(rows).to(points))
    )
