"""Turns a second model's features into its doubt about the guarded model's answer.

The second model needs no labels, and need not know the guarded model's classes. A linear head, fitted on the
clean images, maps its embedding to the guarded model's answers.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import ClassVar, Self

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, one_hot

from toposentry.detectors.saving import Saveable

# The ridge penalty, in units of the features' total variance.
_RIDGE = 1.0
# The statistics of each pair of classes are averaged with those of all pairs, which count as this many
# images.
_PRIOR_IMAGES = 20
_MIN_SPREAD = 1e-3
_MIN_LOGIT = -1e4


@dataclass(frozen=True)
class Comparison:
    """What the two models say of N images.

    Attributes:
        classes: The guarded model's class indices, of shape (N,).
        margins: A multi-label guarded model's logits, of shape (N, labels). A label is on from 0 up.
        embeddings: The guarded model's unit embeddings, of shape (N, d).
        features: The second model's unit embeddings, of shape (N, e).
        scores: The second model's own logits for the guarded model's classes, of shape (N, classes). It has
            no columns if the second model has other classes.
    """

    classes: Tensor
    margins: Tensor
    embeddings: Tensor
    features: Tensor
    scores: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        """Return the comparison of some of the images."""
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))


class Opinion(Saveable, ABC):
    """One way to compare the second model with the guarded one.

    Args:
        outputs: The number of the guarded model's classes or labels.
        protected: The indices of the protected classes. Only a move out of them is then doubted.

    Attributes:
        compares: What is compared, as a word for the summary of a fit.
    """

    compares: ClassVar[str]

    def __init__(self, outputs: int, protected: tuple[int, ...] = ()) -> None:
        self.outputs, self.protected = outputs, protected

    def fit(self, clean: Comparison) -> Self:
        """Learn from clean images, starting afresh."""
        return self

    @abstractmethod
    def doubt(self, seen: Comparison) -> Tensor:
        """Return how strongly the second model disputes each image's answer. It is differentiable."""

    @abstractmethod
    def agreement(self, seen: Comparison) -> Tensor:
        """Return each image's agreement, where 1 is full and 0 is none."""


class _Head(Opinion, ABC):
    """An opinion from ridge regression on the second model's embedding."""

    def _fit_head(self, clean: Comparison, targets: Tensor) -> Tensor:
        """Fit the head to the (N, outputs) `targets`, and return each row's estimate from the other rows."""
        features, targets = clean.features.double(), targets.double()
        centre, mean = features.mean(dim=0), targets.mean(dim=0)
        centred = features - centre
        covariance = centred.T @ centred
        penalty = _RIDGE * covariance.trace().clamp(min=1e-12) / len(centred)
        solved = torch.linalg.solve(covariance + penalty * torch.eye(len(covariance)), centred.T)
        weights = solved @ (targets - mean)
        self.weights, self.bias = weights.float(), (mean - centre @ weights).float()
        leverages = (centred * solved.T).sum(dim=1, keepdim=True) + 1 / len(centred)
        held_out: Tensor = targets - (targets - mean - centred @ weights) / (1 - leverages).clamp(min=1e-6)
        return held_out.float()

    def _estimate(self, seen: Comparison) -> Tensor:
        return torch.addmm(self.bias, seen.features.float(), self.weights)


class ClassOpinion(Opinion, ABC):
    """Doubts a class by how far another class leads it in the second model's votes."""

    compares = "classes"

    @abstractmethod
    def votes(self, seen: Comparison) -> Tensor:
        """Return the second model's (N, classes) scores."""

    def doubt(self, seen: Comparison) -> Tensor:
        votes = self.votes(seen)
        leads = self._scaled(votes - votes.gather(1, seen.classes[:, None]), seen.classes)
        return self._best_lead(leads, seen.classes)

    def _best_lead(self, leads: Tensor, classes: Tensor) -> Tensor:
        """Return the highest of the (N, classes) `leads`, among the classes that an image may have left."""
        return leads.scatter(1, classes[:, None], _MIN_LOGIT)[:, list(self.protected) or slice(None)].amax(
            dim=1
        )

    def agreement(self, seen: Comparison) -> Tensor:
        return (self.votes(seen).argmax(dim=1) == seen.classes).float()

    def rival(self, seen: Comparison) -> Tensor:
        """Return the class that the second model favours among those that the guarded model did not give."""
        return self.votes(seen).scatter(1, seen.classes[:, None], -torch.inf).argmax(dim=1)

    def _scaled(self, leads: Tensor, classes: Tensor) -> Tensor:
        """Return the (N, classes) `leads` over the predicted `classes`, in units that suit each pair."""
        return leads


class OwnScores(ClassOpinion):
    """Uses the second model's own logits, if it has the guarded model's classes. This needs no head."""

    def votes(self, seen: Comparison) -> Tensor:
        return seen.scores.float()


class ClassHead(_Head, ClassOpinion):
    """Predicts the guarded model's class, and weighs a dispute by what is usual for that pair of classes.

    The second model may often confuse cats with dogs, and never with ships. Each lead is therefore divided by
    its standard deviation among the clean images of the predicted class. A head also gives a rare class
    few votes, so the doubt of such a class is lowered towards that of the others.
    """

    def fit(self, clean: Comparison) -> Self:
        members = one_hot(clean.classes, self.outputs).float()
        votes = self._fit_head(clean, members)
        leads = votes - votes.gather(1, clean.classes[:, None])
        rivals, counts = leads[members == 0], members.sum(dim=0)[:, None] + _PRIOR_IMAGES
        means = (members.T @ leads + _PRIOR_IMAGES * rivals.mean()) / counts
        squares = members.T @ (leads - means[clean.classes]).square() + _PRIOR_IMAGES * rivals.var()
        self.spreads = (squares / counts).sqrt().clamp(min=_MIN_SPREAD)
        doubts, sizes = (
            self._best_lead(leads / self.spreads[clean.classes], clean.classes),
            members.sum(dim=0),
        )
        # An image in the only protected class has no rival, and so no doubt.
        centred = (doubts - doubts[doubts > _MIN_LOGIT].mean()) * (doubts > _MIN_LOGIT)
        excesses = members.T @ centred.nan_to_num() / sizes.clamp(min=1)
        self.offsets = (1 - sizes / sizes[sizes > 0].mean()).clamp(min=0) * excesses.clamp(min=0)
        return self

    def doubt(self, seen: Comparison) -> Tensor:
        return super().doubt(seen) - self.offsets[seen.classes]

    def votes(self, seen: Comparison) -> Tensor:
        return self._estimate(seen)

    def _scaled(self, leads: Tensor, classes: Tensor) -> Tensor:
        return leads / self.spreads[classes]


class LabelHead(_Head):
    """Predicts whether each label of a multi-label model is on, and doubts the most disputed label."""

    compares = "labels"

    def fit(self, clean: Comparison) -> Self:
        self._fit_head(clean, _signs(clean))
        return self

    def doubt(self, seen: Comparison) -> Tensor:
        # With protected labels, only one that is now off can have been attacked.
        is_safe = (seen.margins >= 0) & bool(self.protected)
        return (-_signs(seen) * self._estimate(seen)).masked_fill(is_safe, -1).amax(dim=1)

    def agreement(self, seen: Comparison) -> Tensor:
        return (_signs(seen) * self._estimate(seen) > 0).all(dim=1).float()


class EmbeddingHead(_Head):
    """Predicts the guarded model's whole embedding, and doubts one that points in another direction.

    Directions are taken from the clean images' mean embedding.
    """

    compares = "embeddings"

    def fit(self, clean: Comparison) -> Self:
        self.centre = clean.embeddings.mean(dim=0)
        centred = clean.embeddings - self.centre
        self.variance = max(float(centred.square().sum(dim=1).mean()), 1e-12)
        self._fit_head(clean, centred)
        return self

    def doubt(self, seen: Comparison) -> Tensor:
        return -cosine_similarity(seen.embeddings - self.centre, self._estimate(seen))

    def agreement(self, seen: Comparison) -> Tensor:
        return 1 - (seen.embeddings - self.centre - self._estimate(seen)).square().sum(dim=1) / self.variance


OPINIONS = {kind.__name__: kind for kind in (OwnScores, ClassHead, LabelHead, EmbeddingHead)}


def _signs(seen: Comparison) -> Tensor:
    return torch.where(seen.margins >= 0, 1.0, -1.0)
