"""Holds the base class of the detectors that fit a kernel classifier to distances between images.

These are the graph detectors, LID and Mahalanobis, as in Goibert et al., *Detecting by Dissecting*. Each
turns an image into a description, which is one row of numbers, and defines a distance between descriptions.
The kernel is exp(-distance / scale).
"""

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

# Such a function returns the distances from m descriptions to n fixed ones, with shape (m, n). Given None, it
# returns the (n, n) distances among the fixed ones.
DistanceFunction = Callable[[Floats | None], Floats]


class KernelDetector(ImageDetector):
    """Fits a one-class SVM to the clean images or, given attacked examples, a two-class SVM.

    Both also flag harmless noise, so the score is for the verdict `altered`.

    Attributes:
        chunk_size: The number of images whose distances are computed at once, which bounds the memory.
        width: The one-class kernel's scale, as a multiple of the median distance.
    """

    reference_every = 2
    max_reference = 1_000
    is_trainable = True
    chunk_size = 256
    # A wide kernel would call a blend of two classes clean.
    width = 0.1
    _machine: KernelMachine
    _support: Floats

    def _learn(self, reference: Arrays) -> Floats:
        """Learn whatever `_describe` needs, and return the reference images' descriptions.

        If descriptions depend on the reference images, each of those must be described with itself left out,
        as a new image would be.
        """
        return self._describe(reference)

    @abstractmethod
    def _describe(self, measured: Arrays) -> Floats:
        """Return each image's description, from the arrays that `measure` gave."""

    def _distances_to(self, fixed: Floats) -> DistanceFunction:
        """Return a function that gives the distances to the `fixed` descriptions."""
        return squared_distances_to(fixed)

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        described, predictions = self._learn(reference), reference["predictions"][:, 0]
        if attacked is not None:
            attacked = take(attacked, slice(self.max_reference))
            described = np.concatenate([described, self._describe(attacked)])
            predictions = np.concatenate([predictions, attacked["predictions"][:, 0]])
        is_attacked = np.arange(len(described)) >= len(reference["predictions"])
        self._machine = self._train(self._distances_to(described)(None), predictions, is_attacked)
        self._support = described[self._machine.support]
        vars(self).pop("_distances_to_support", None)
        return self

    def _train(self, distances: Floats, predictions: Integers, is_attacked: Mask) -> KernelMachine:
        """Fit the kernel machine on the (n, n) `distances` among the training images."""
        return two_class(distances, is_attacked) if is_attacked.any() else one_class(distances, self.width)

    def score(self, measured: Arrays) -> Scores:
        return Scores(altered=self._scores(self._describe(measured), measured))

    def _scores(self, described: Floats, measured: Arrays) -> Floats:
        distances = np.concatenate([self._distances_to_support(chunk) for chunk in self._chunks(described)])
        return self._machine(distances, measured["predictions"][:, 0])

    def _chunks(self, rows: Floats) -> list[Floats]:
        return np.split(rows, range(self.chunk_size, len(rows), self.chunk_size))

    @cached_property
    def _distances_to_support(self) -> DistanceFunction:
        return self._distances_to(self._support)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {"support": self._support, **add_prefix("machine", self._machine.arrays())}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = cls(**settings)
        detector._support = arrays["support"]
        detector._machine = KernelMachine.restore(strip_prefix("machine", arrays))
        return detector


def squared_distances_to(fixed: Floats) -> DistanceFunction:
    """Return a function that gives squared Euclidean distances to `fixed`. They make the kernel Gaussian."""
    distances = Distances(points := torch.from_numpy(fixed))
    return lambda rows: (
        distances.pairwise() if rows is None else distances.squared(torch.from_numpy(rows).to(points))
    )
