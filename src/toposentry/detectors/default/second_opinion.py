"""Takes evidence from a second classifier, which is fitted on the pixels of small images.

An attack on the guarded model seldom fools this classifier too.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.views import is_small
from toposentry.images.convert import to_unit_range
from toposentry.models import Features, Model
from toposentry.stats.machines import doubt, opinion_scale, ridge
from toposentry.topology.distances import Distances

_MAX_VECTOR_SIZE = 1_024
_FREQUENCIES = 2_048
# A classifier's skill is 0 if it agrees with the model as often as naming the commonest class would, and 1 if
# it always agrees. Below this skill, the evidence is not used.
MIN_SKILL = 0.6


class SecondOpinion(Evidence):
    """Measures by how much a second classifier prefers another class to the one that the model predicts.

    The classifier is ridge regression under a Gaussian kernel, fitted to the model's own predictions. It
    works in random Fourier features (Rahimi and Recht, 2007), and so keeps no image.
    """

    name = "second_opinion"
    stage = "first"
    reason = "disputed"

    def suits(self, model: Model) -> bool:
        return is_small(model.preprocess.size) and bool(model.labels)

    def measure(self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]) -> Tensor:
        """Return each image, shrunk to a vector of about a thousand values at most."""
        side = math.ceil(math.sqrt(pixels[0].numel() / _MAX_VECTOR_SIZE))
        return avg_pool2d(to_unit_range(pixels), side, ceil_mode=True).flatten(1)

    def fit(self, reference: Observations) -> Tensor | None:
        features, predictions = self._choose_features(reference), reference.predictions[:, 0].numpy()
        kernel = (features @ features.T).numpy()
        self.classes, dual_weights, doubts = ridge(kernel, predictions, np.zeros(len(kernel), bool))
        self.weights = (features.T @ torch.from_numpy(dual_weights)).float().numpy()
        commonest = np.unique_counts(predictions).counts.max() / len(predictions)
        is_useful = np.mean(doubts < 0) - commonest > MIN_SKILL * (1 - commonest)
        return torch.from_numpy(doubts) if is_useful else None

    def score(self, observed: Observations) -> Tensor:
        return doubt(self._predict(observed), self.classes == observed.predictions[:, :1].numpy())

    def _choose_features(self, reference: Observations) -> Tensor:
        """Choose the Fourier features' frequencies and scale, and return the reference images' features."""
        vectors = reference.measured[self.name]
        # Each frequency is a vector of random signs, which are saved as one bit each.
        is_positive = np.random.default_rng(0).random((_FREQUENCIES, vectors.shape[1])) < 0.5
        self.signs = np.packbits(is_positive, axis=1)
        self.scale = opinion_scale(Distances(vectors).pairwise())
        return self._fourier_features(vectors).double()

    def _predict(self, observed: Observations) -> Tensor:
        return self._fourier_features(observed.measured[self.name]) @ torch.from_numpy(self.weights)

    def _fourier_features(self, vectors: Tensor) -> Tensor:
        phases = vectors.float() @ self._frequencies[:, : vectors.shape[1]].T
        return torch.cat([phases.cos(), phases.sin()], dim=1) / math.sqrt(len(self.signs))

    @cached_property
    def _frequencies(self) -> Tensor:
        with torch.inference_mode(False):
            signs = torch.from_numpy(np.unpackbits(self.signs, axis=1)).float() * 2 - 1
            return signs * math.sqrt(2 / self.scale.item())
