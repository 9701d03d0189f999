"""Tests whether a second model disputes the guarded model's answer.

An attacker who has the guarded model's gradients can push any evidence from that model below zero. In a plain
sum, that would pay for the second model's doubt. The doubt is therefore a test of its own, with a share of
the false positive rate: the score for `attacked` is the higher of two scores.

- The first is the sum of the other evidence, to which the doubt can only add.
- The second is the doubt alone, on a scale where clean images reach a high score about as often.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, Floats, Integers, add_prefix, strip_prefix
from toposentry.detectors.default.opinions import (
    OPINIONS,
    ClassHead,
    ClassOpinion,
    Comparison,
    EmbeddingHead,
    LabelHead,
    Opinion,
    OwnScores,
)
from toposentry.detectors.default.tally import Tally
from toposentry.models import Model, ModelRecipe
from toposentry.models.labels import plain_name
from toposentry.models.second import second_features
from toposentry.stats.rarity import RarityScale, share_line

FEATURES, SCORES = "second_features", "second_scores"
# From this agreement on, the second model's doubt also adds to the other evidence. Below it, that only adds
# noise.
GOOD_AGREEMENT = 0.6
# Whole embeddings tell more than classes, unless the agreement on those is this fraction of the way from
# always naming the commonest class to always being right.
_MIN_SKILL = 0.4
_FOLDS, _MAX_TRAINING = 10, 5_000
# A head needs about this many clean images for each class.
_MIN_IMAGES_PER_CLASS = 2
# The sum gains this many of its standard deviations for each unit of a doubt's rarity above the median's.
_WEIGHT, _MEDIAN_RARITY = 0.3, math.log(2)
# The guarded model makes its own mistakes with little confidence, so a disputed answer adds this many
# standard deviations more for each multiple of the usual confidence, up to the second number of multiples.
_CONFIDENCE_WEIGHT, _MAX_CONFIDENCE = 0.55, 3.0
# This fraction of the false positive rate for `attacked` goes to the doubt alone. A classifier gives it the
# second fraction if the agreement is below the third number.
_SHARE, _WEAK_SHARE, _FULL_SHARE_AGREEMENT = 0.5, 0.25, 0.8
# The two scores are put on one scale where this fraction of clean images exceeds them.
_MATCHED_RATE = 0.02


def measure_second(second: Model, guarded: ModelRecipe, crops: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the second model's embeddings of (C, H, W) `crops`, and its logits for the `guarded` classes."""
    features = second_features(second, crops)
    scores = features.logits[:, _shared_classes(second.recipe, guarded)].clamp(min=-1e4)
    return {FEATURES: features.embedding.cpu(), SCORES: scores.cpu()}


def _shared_classes(second: ModelRecipe, guarded: ModelRecipe) -> list[int]:
    """Return the second model's index for each guarded class, or none if it has other classes.

    Classes are matched by name, and otherwise by position. The agreement on clean images shows a wrong match.
    """
    if not second.task == guarded.task == "single-label":
        return []
    own, wanted = (list(map(plain_name, one.labels)) for one in (second, guarded))
    positions = {name: index for index, name in enumerate(own)}
    if own != wanted and positions.keys() >= set(wanted):
        return [positions[name] for name in wanted]
    return list(range(len(own))) if len(own) == len(wanted) else []


def comparison_of(measured: Mapping[str, Tensor]) -> Comparison:
    """Pick what the two models say of each image out of the default detector's measurements."""
    embeddings = measured["embeddings"][:, 0]
    margins = measured["margins"][:, 0] if "margins" in measured else embeddings[:, :0]
    return Comparison(
        measured["predictions"][:, 0], margins, embeddings, measured[FEATURES], measured[SCORES]
    )


def confidences_of(measured: Mapping[str, Tensor]) -> Tensor:
    """Return by how many logits each image's class leads the next, or zeros for a model without one class."""
    if "logs" not in measured:
        return torch.zeros(len(measured["predictions"]), dtype=torch.float64)
    logs = measured["logs"][:, 0].detach()
    return logs[:, 0] - logs[:, 1:].amax(dim=1)


class _CrossValidated(NamedTuple):
    """A fitted opinion, with its agreement and its doubts on clean images that were left out in turn."""

    agreement: float
    opinion: Opinion
    doubts: Tensor


@dataclass(frozen=True)
class Disagreement:
    """The fitted test of the second model.

    Each image has two doubts. The first is about the guarded model's answer, and the second is about its
    whole embedding. Tensors of doubts have the shape (N, 2).

    Attributes:
        opinions: What gives each of the two doubts.
        scales: How rare each doubt is among clean images that its opinion was fitted without.
        agreement: The first opinion's mean agreement on those images.
        unit: The standard deviation of the sum of the other evidence, or 0 if the doubts add nothing to it.
        usual_confidence: The guarded model's mean confidence on the clean images that are disputed.
        line: The offset and the slope that turn the first doubt's rarity into its score.
    """

    name: ClassVar[str] = "disagreement"
    opinions: tuple[Opinion, ...]
    scales: tuple[RarityScale, ...]
    agreement: float
    unit: float = 0.0
    usual_confidence: float = 1.0
    line: tuple[float, float] = (0.0, 1.0)

    @classmethod
    def fit(
        cls,
        guarded: ModelRecipe,
        protected: tuple[int, ...],
        clean: Comparison,
        scenes: Integers,
        rows: Integers,
    ) -> tuple[Self, Tensor]:
        """Fit the opinions that suit the models best.

        Args:
            guarded: The guarded model's recipe.
            protected: The indices of the protected classes.
            clean: What the models say of the clean images, with their copies.
            scenes: The number of each image's scene. Near copies have the same number.
            rows: The images to learn from, one per scene.

        Returns:
            The test, and each clean image's doubts under a fit that left its scene out.
        """
        training, folds = torch.from_numpy(rows[:_MAX_TRAINING]), torch.from_numpy(scenes % _FOLDS)

        def cross_validated(opinion: Opinion) -> _CrossValidated:
            doubts, agreements = torch.empty(2, len(folds))
            for fold in folds.unique():
                fitted = copy(opinion).fit(clean[training[folds[training] != fold]])
                seen = clean[is_left_out := folds == fold]
                doubts[is_left_out], agreements[is_left_out] = fitted.doubt(seen), fitted.agreement(seen)
            agreement = max(0.0, float(agreements[rows].mean()))
            return _CrossValidated(agreement, opinion.fit(clean[training]), doubts)

        whole = cross_validated(EmbeddingHead(0))
        found = map(cross_validated, _candidates(guarded, protected, clean, len(training)))
        best = max(found, key=lambda result: result.agreement, default=whole)
        best = best if _is_skilled(best.opinion, best.agreement, clean.classes[rows]) else whole
        doubts = torch.stack([best.doubts, whole.doubts], dim=1)
        first, second = doubts[rows].T.double().numpy()
        # An image in a protected class has no rival there, and so has no doubt to speak of.
        first = first[first > first.min()] if protected and first.max() > first.min() else first
        scales = RarityScale.of(first), RarityScale.of(second)
        return cls((best.opinion, whole.opinion), scales, best.agreement), doubts

    def matched_to(self, sums: Floats, doubts: Tensor, confidences: Tensor, *, is_classifier: bool) -> Self:
        """Return the test with its scale set by clean images.

        Args:
            sums: Their sums of the other evidence.
            doubts: Their doubts, from fits that left them out.
            confidences: What `confidences_of` gave for them.
            is_classifier: Whether the guarded model has classes or labels.
        """
        is_good = self.opinion.compares != "embeddings" and self.agreement >= GOOD_AGREEMENT
        usual = float(torch.cat([confidences[doubts[:, 0] > 0], confidences.mean()[None]]).mean())
        weighted = replace(self, unit=float(sums.std()) * is_good, usual_confidence=max(usual, 1e-6))
        has_full_share = not is_classifier or (is_good and self.agreement >= _FULL_SHARE_AGREEMENT)
        share = _SHARE if has_full_share else _WEAK_SHARE
        others = sums + weighted.addition(doubts, confidences).numpy()
        return replace(weighted, line=share_line(others, _MATCHED_RATE, share))

    @property
    def opinion(self) -> Opinion:
        """The opinion on the guarded model's answer."""
        return self.opinions[0]

    def doubts(self, seen: Comparison) -> Tensor:
        """Return the two doubts of each image, with their gradients."""
        return torch.stack([opinion.doubt(seen) for opinion in self.opinions], dim=1)

    def doubts_in(self, measured: Mapping[str, Tensor]) -> Tensor:
        """Return the doubts of measured images. The clean images of a fit bring theirs with them."""
        return measured[self.name] if self.name in measured else self.doubts(comparison_of(measured))

    def add_to(self, tally: Tally, measured: Mapping[str, Tensor], doubts: Tensor) -> None:
        """Raise the scores for `attacked` by the `doubts`, and recover the second model's answer."""
        added, alone = self.addition(doubts, confidences_of(measured)), self.score(doubts)
        summed = tally.scores["attacked"] + added
        tally.scores["attacked"] = torch.maximum(summed, alone)
        tally.blame("attacked", (added > tally.heaviest) | (alone > summed), "disputed")
        if isinstance(opinion := self.opinion, ClassOpinion) and tally.recovered is not None:
            seen = comparison_of(measured)
            tally.recovered = np.where(opinion.agreement(seen) == 0, opinion.rival(seen), tally.recovered)

    def standardised(self, doubts: Tensor, index: int = 0) -> Tensor:
        """Return the (N,) `doubts` of the opinion at `index`, in standard deviations from the clean mean."""
        scale = self.scales[index]
        return (doubts.double() - scale.mean) / scale.spread

    def addition(self, doubts: Tensor, confidences: Tensor) -> Tensor:
        """Return what `doubts` add to the sum of the other evidence. It is never negative."""
        confidence = (confidences / self.usual_confidence).clamp(0, _MAX_CONFIDENCE) * (doubts[:, 0] > 0)
        excesses = (self._rarities(doubts) - _MEDIAN_RARITY).clamp(min=0)
        return self.unit * (_WEIGHT * excesses.sum(dim=1) + _CONFIDENCE_WEIGHT * confidence)

    def score(self, doubts: Tensor) -> Tensor:
        """Return the score of the first doubt alone, on the scale of the sum."""
        return self.line[0] + self.line[1] * self._rarities(doubts)[:, 0]

    def limit(self, score: float) -> float:
        """Return the standardised first doubt that gets `score` by itself, up to the highest clean one."""
        scale = self.scales[0]
        return (scale.value_at((score - self.line[0]) / self.line[1]) - scale.mean) / scale.spread

    def _rarities(self, doubts: Tensor) -> Tensor:
        pairs = zip(self.scales, doubts.detach().double().T.numpy(), strict=True)
        return torch.from_numpy(np.column_stack([scale.rarities(values) for scale, values in pairs]))

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """Describe the test as settings that JSON can hold, and named arrays."""
        opinions, arrays = [], dict[str, Array]()
        for index, opinion in enumerate(self.opinions):
            settings, own = opinion.state()
            opinions.append([type(opinion).__name__, settings])
            arrays |= add_prefix(str(index), own)
        return vars(self) | {"opinions": opinions, "scales": list(map(asdict, self.scales))}, arrays

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        """Rebuild the test from the result of `state`."""
        opinions = tuple(
            OPINIONS[kind].restore(own, strip_prefix(str(index), arrays))
            for index, (kind, own) in enumerate(settings["opinions"])
        )
        scales = tuple(RarityScale(**scale) for scale in settings["scales"])
        return replace(cls(**settings), opinions=opinions, scales=scales)


def _candidates(
    guarded: ModelRecipe, protected: tuple[int, ...], clean: Comparison, count: int
) -> Iterator[Opinion]:
    """Yield the opinions on classes or labels that could suit the models, given `count` clean images."""
    outputs = len(guarded.labels)
    if guarded.task == "multi-label":
        yield LabelHead(outputs, protected)
    if clean.scores.shape[1]:
        yield OwnScores(outputs, protected)
    if guarded.task == "single-label" and count >= _MIN_IMAGES_PER_CLASS * outputs:
        yield ClassHead(outputs, protected)


def _is_skilled(opinion: Opinion, agreement: float, classes: Tensor) -> bool:
    """Return whether an `opinion` with this `agreement` on the predicted `classes` is worth keeping."""
    # A head can agree often just by naming the commonest class, which a model's own scores do not know.
    commonest = float(classes.unique(return_counts=True)[1].max()) / len(classes)
    chance = commonest if isinstance(opinion, ClassHead) else 0.0
    return opinion.compares != "classes" or agreement > chance + _MIN_SKILL * (1 - chance)
