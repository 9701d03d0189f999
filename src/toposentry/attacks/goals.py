"""What it means to fool each kind of model, in the one form that all attacks work on.

A goal turns a model's results into a row of scores per image, and marks some of them as the image's own. An
attack has succeeded once another score is the highest.

- For a classifier, the scores are its logits, and the image's own are those of its predicted class.
- For a multi-label model, the first score is 0 and stands for no change. Each label then has a score, which
  turns positive when that label crosses its threshold.
- For an embedding model, the first score is 0 too. The second turns positive when the cosine similarity to
  the original embedding falls below the model's threshold.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from toposentry.models import Features, Model
from toposentry.models.recipe import Task

# A cosine similarity is multiplied by this, to make it about as large as a logit.
_SIMILARITY_SCALE = 10.0
# The similarity to an image's own embedding has no gradient at that image, so the embedding is moved this
# far.
_NUDGE = 1e-3
_OUT_OF_REACH = -1e3


@dataclass(frozen=True)
class Goal:
    """The change that counts as a successful attack on each of n images.

    Attributes:
        task: The kind of model.
        groups: A number for each score. Scores with the same number count as one class, as two classes with
            the same name do, or all the protected classes.
        own_group: The (n,) group of each image's own scores.
        is_eligible: Whether each image can be attacked. With protected classes, it must be in one of them.
        start: What the scores are measured from, with one row per image. For a multi-label model it is 1 for
            a label that may be turned off, -1 for one that may be turned on, and otherwise 0. For an
            embedding model it is the original embedding. A classifier needs no values.
        similarity: The cosine similarity below which an embedding has moved away.
    """

    task: Task
    groups: Tensor
    own_group: Tensor
    is_eligible: Tensor
    start: Tensor
    similarity: float = 0.0

    @classmethod
    def of(cls, model: Model, original: Features, protect: Sequence[int] = ()) -> Self:
        """Return the goal for images whose results are `original`. `protect` holds class indices."""
        task, logits = model.recipe.task, original.logits.detach()
        first = logits.new_zeros(len(logits), dtype=torch.int64)
        is_watched = logits.new_tensor([not protect or i in protect for i in range(logits.shape[1])]).bool()
        if task == "embedding":
            nudge = torch.randn(original.embedding.shape[1], generator=torch.Generator().manual_seed(0))
            start = original.embedding.detach() + _NUDGE * normalize(nudge, dim=0).to(logits.device)
            groups = torch.arange(2, device=logits.device)
            return cls(task, groups, first, first == 0, start, model.recipe.thresholds[0])
        if task == "multi-label":
            start = torch.where(logits >= 0, 1.0, 0.0 if protect else -1.0) * is_watched
            groups = torch.arange(1 + logits.shape[1], device=logits.device)
            return cls(task, groups, first, start.any(dim=1), start)
        names = [None if index in protect else label for index, label in enumerate(model.labels)]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
        groups, predicted = first.new_tensor([numbers[name] for name in names]), logits.argmax(dim=1)
        return cls(task, groups, groups[predicted], is_watched[predicted], logits[:, :0])

    def __getitem__(self, rows: slice | list[int]) -> Self:
        """Return the goal for some of the images."""
        parts = {name: getattr(self, name)[rows] for name in ("own_group", "is_eligible", "start")}
        return replace(self, **parts)

    @property
    def own(self) -> Tensor:
        """The (n, scores) mask of each image's own scores."""
        return self.groups == self.own_group[:, None]

    def scores(self, features: Features) -> Tensor:
        """Return the (n, scores) scores of the images whose results are `features`."""
        if self.task == "single-label":
            return features.logits
        if self.task == "multi-label":
            return pad(torch.where(self.start == 0, _OUT_OF_REACH, -self.start * features.logits), (1, 0))
        similarity = (features.embedding * self.start).sum(dim=1, keepdim=True)
        return pad(_SIMILARITY_SCALE * (self.similarity - similarity), (1, 0))

    def lead(self, features: Features) -> Tensor:
        """Return each image's highest own score minus its highest other one. It is negative on success."""
        return lead_of(self.scores(features), self.own)

    def is_reached(self, features: Features) -> Tensor:
        """Return a mask of the images on which the attack has succeeded."""
        return self.is_eligible & (self.groups[self.scores(features).argmax(dim=1)] != self.own_group)

    def random_target(self, generator: torch.Generator) -> Tensor:
        """Return an (n, scores) mask with one score for each image, drawn from those that it can reach."""
        is_barred = self.own | pad(self.start == 0, (1, 0)) if self.task == "multi-label" else self.own
        draws = torch.rand(is_barred.shape, generator=generator).to(is_barred.device)
        return one_hot(draws.masked_fill(is_barred, -1).argmax(dim=1), len(self.groups)).bool()


def lead_of(scores: Tensor, marked: Tensor) -> Tensor:
    """Return each image's highest `marked` score minus its highest other one."""
    inside, outside = _split(scores, marked)
    return inside.amax(dim=1) - outside.amax(dim=1)


def log_odds(scores: Tensor, marked: Tensor) -> Tensor:
    """Return the log-odds of the `marked` scores, for each image.

    Unlike the cross-entropy, this does not saturate when the model is confident.
    """
    inside, outside = _split(scores, marked)
    return inside.logsumexp(dim=1) - outside.logsumexp(dim=1)


def _split(scores: Tensor, marked: Tensor) -> tuple[Tensor, Tensor]:
    """Return the marked scores and the others, each with minus infinity in place of the rest."""
    return scores.masked_fill(~marked, -torch.inf), scores.masked_fill(marked.clone(), -torch.inf)
