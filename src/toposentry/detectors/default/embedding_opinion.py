"""Takes evidence from a second estimate of the embedding, which is fitted on the pixels of small images."""

import torch
from torch import Tensor

from toposentry.detectors.default.evidence import Observations
from toposentry.detectors.default.second_opinion import MIN_SKILL, SecondOpinion
from toposentry.detectors.views import is_small
from toposentry.models import Model
from toposentry.stats.machines import ridge_regression


class EmbeddingOpinion(SecondOpinion):
    """Measures how far an image's embedding is from the one that its pixels suggest.

    It is the second opinion for a model without classes: the same regression, fitted to the embeddings.
    """

    name = "embedding_opinion"

    def suits(self, model: Model) -> bool:
        return is_small(model.preprocess.size) and model.recipe.task == "embedding"

    def fit(self, reference: Observations) -> Tensor | None:
        features, targets = self._choose_features(reference), reference.centred[:, 0]
        dual_weights, held_out = ridge_regression((features @ features.T).numpy(), targets.numpy())
        self.weights = (features.T @ torch.from_numpy(dual_weights)).float().numpy()
        errors = targets - torch.from_numpy(held_out)
        is_useful = errors.square().sum() < (1 - MIN_SKILL) * targets.square().sum()
        return errors.square().sum(dim=1).sqrt() if is_useful else None

    def score(self, observed: Observations) -> Tensor:
        distances: Tensor = (observed.centred[:, 0] - self._predict(observed)).norm(dim=1)
        return distances
