"""How a model's logits become its prediction: one class, a set of labels, or none for an embedding model.

Every method takes logits of shape (..., classes). A multi-label model's logits are measured from each label's
threshold, so a label is on if its logit is at least 0. An embedding model has logits of shape (..., 0).
"""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from toposentry.models.recipe import ModelRecipe

NO_LABEL = "no label"
# A decision in bfloat16 is trusted if its margin is at least `_MIN_MARGIN` logits, and also at least
# `_MIN_RELATIVE_MARGIN` times the largest absolute logit.
_MIN_MARGIN, _MIN_RELATIVE_MARGIN = 0.3, 0.012


@dataclass(frozen=True)
class DecisionRule(ABC):
    """A rule that turns logits into predictions. `labels` has one name per logit."""

    labels: tuple[str, ...]

    @abstractmethod
    def names(self, logits: Tensor) -> list[str]:
        """Return the prediction for each row of (N, classes) `logits`, as text."""

    @abstractmethod
    def indices(self, logits: Tensor) -> Tensor:
        """Return one integer per row, which is the same for rows that have the same prediction."""

    @abstractmethod
    def margins(self, logits: Tensor) -> Tensor:
        """Return the number of logits by which each row is away from another prediction."""

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return a probability for each logit."""
        return logits.sigmoid()

    def close_calls(self, logits: Tensor) -> Tensor:
        """Return a mask of the rows of bfloat16 `logits` whose prediction could change in float32."""
        size = logits.nan_to_num(0, 0, 0).abs().amax(dim=-1) if logits.shape[-1] else logits.sum(dim=-1)
        return self.margins(logits) < (_MIN_RELATIVE_MARGIN * size).clamp(min=_MIN_MARGIN)


class TopClass(DecisionRule):
    """The prediction is the class with the highest logit."""

    def names(self, logits: Tensor) -> list[str]:
        return [self.labels[index] for index in self.indices(logits).tolist()]

    def indices(self, logits: Tensor) -> Tensor:
        return logits.argmax(dim=-1)

    def margins(self, logits: Tensor) -> Tensor:
        best = logits.topk(min(2, logits.shape[-1])).values
        return best[..., 0] - best[..., -1]

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=-1)


class LabelSet(DecisionRule):
    """The prediction is every label that reaches its threshold."""

    def names(self, logits: Tensor) -> list[str]:
        return [", ".join(compress(self.labels, row)) or NO_LABEL for row in (logits >= 0).tolist()]

    def indices(self, logits: Tensor) -> Tensor:
        # Each label has a fixed pseudo-random code, and a set has the sum of its labels' codes.
        codes = [zlib.crc32(str(index).encode()) for index in range(logits.shape[-1])]
        return ((logits >= 0) * torch.tensor(codes, device=logits.device)).sum(dim=-1)

    def margins(self, logits: Tensor) -> Tensor:
        return logits.abs().amin(dim=-1)


class NoPrediction(DecisionRule):
    """An embedding model predicts nothing, so all images have the same, empty prediction."""

    def names(self, logits: Tensor) -> list[str]:
        return [""] * len(logits)

    def indices(self, logits: Tensor) -> Tensor:
        return logits.new_zeros(logits.shape[:-1], dtype=torch.int64)

    def margins(self, logits: Tensor) -> Tensor:
        return logits.new_full(logits.shape[:-1], torch.inf)


def decision_rule(recipe: ModelRecipe) -> DecisionRule:
    """Return the rule for a model with this recipe."""
    if recipe.task == "embedding":
        return NoPrediction(())
    return LabelSet(recipe.labels) if recipe.task == "multi-label" else TopClass(recipe.labels)
