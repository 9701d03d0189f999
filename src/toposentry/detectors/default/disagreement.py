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
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats, Integers, add_prefix, strip_prefix
from toposentry.detectors.default.opinions import (
    OPINIONS,
    ClassHead,
    Comparison,
    EmbeddingHead,
    LabelHead,
    Opinion,
    OwnScores,
)
from toposentry.models import Model, ModelRecipe
from toposentry.models.second import second_features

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
# The sum gains this many of its standard deviations for each unit of rarity above the median's.
_WEIGHT, _MEDIAN_RARITY = 0.8, math.log(2)
# The guarded model makes its own mistakes with little confidence, so a disputed answer adds this many
# standard deviations more for each multiple of the usual confidence, up to the second number of multiples.
_CONFIDENCE_WEIGHT, _MAX_CONFIDENCE = 0.7, 3.0
# This fraction of the false positive rate for `attacked` goes to the doubt alone. A classifier gives it the
# second fraction if the agreement is below the third number.
_SHARE, _WEAK_SHARE, _FULL_SHARE_AGREEMENT = 0.5, 0.25, 0.8
# Rarity is interpolated between the doubts that these fractions of clean images exceed.
_KNOTS = (0.99, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001, 0.0005, 0.0002)
_MIN_ABOVE_KNOT = 3
# A doubt above all the clean ones adds at most this much rarity.
_MAX_EXTRA_RARITY = 1.0
# The two scores are put on one scale where this fraction of clean images exceeds them, and five times as
# many.
_MATCHED_RATE = 0.02
_SAVED = "agreement", "moments", "unit", "usual_confidence", "line"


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
    own, wanted = ([name.replace("_", " ").casefold() for name in one.labels] for one in (second, guarded))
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


@dataclass(frozen=True)
class Disagreement:
    """The fitted test of the second model.

    A doubt's *rarity* is minus the logarithm of the fraction of clean images with a higher doubt.

    Attributes:
        opinion: What gives each image's doubt.
        agreement: The mean agreement on clean images that the opinion was fitted without.
        moments: The mean and the standard deviation of those images' doubts.
        knots: Increasing doubts in the first row, and their rarities in the second.
        unit: The standard deviation of the sum of the other evidence, or 0 if the doubt adds nothing to it.
        usual_confidence: The guarded model's mean confidence on the clean images that are disputed.
        line: The offset and the slope that turn a rarity into the score of the doubt alone.
    """

    name: ClassVar[str] = "disagreement"
    opinion: Opinion
    agreement: float
    moments: tuple[float, float]
    knots: Floats = field(repr=False)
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
        """Fit the opinion that suits the models best.

        Args:
            guarded: The guarded model's recipe.
            protected: The indices of the protected classes.
            clean: What the models say of the clean images, with their copies.
            scenes: The number of each image's scene. Near copies have the same number.
            rows: The images to learn from, one per scene.

        Returns:
            The test, and each clean image's doubt under a fit that left its scene out.
        """
        training, folds = torch.from_numpy(rows[:_MAX_TRAINING]), torch.from_numpy(scenes % _FOLDS)

        def held_out(opinion: Opinion) -> tuple[float, Opinion, Tensor]:
            doubts, agreements = torch.empty(2, len(folds))
            for fold in folds.unique():
                fitted, seen = (
                    copy(opinion).fit(clean[training[folds[training] != fold]]),
                    clean[folds == fold],
                )
                doubts[folds == fold], agreements[folds == fold] = fitted.doubt(seen), fitted.agreement(seen)
            return max(0.0, float(agreements[rows].mean())), opinion, doubts

        found = map(held_out, _candidates(guarded, protected, clean, len(training)))
        best = max(found, key=lambda result: result[0], default=None)
        if best is None or not _is_skilled(best[1], best[0], clean.classes[rows]):
            best = held_out(EmbeddingHead(0))
        agreement, opinion, doubts = best
        own = doubts[rows].double().numpy()
        # An image in a protected class has no rival there, and so has no doubt to speak of.
        own = own[own > own.min()] if protected and own.max() > own.min() else own
        moments = float(own.mean()), max(float(own.std()), 1e-6)
        return cls(opinion.fit(clean[training]), agreement, moments, _knots(own)), doubts

    def matched_to(self, sums: Floats, doubts: Tensor, confidences: Tensor, *, is_classifier: bool) -> Self:
        """Return the test with its scale set by clean images.

        Args:
            sums: Their sums of the other evidence.
            doubts: Their doubts, from fits that left them out.
            confidences: What `confidences_of` gave for them.
            is_classifier: Whether the guarded model has classes or labels.
        """
        is_good = self.opinion.compares != "embeddings" and self.agreement >= GOOD_AGREEMENT
        usual = float(torch.cat([confidences[doubts > 0], confidences.mean()[None]]).mean())
        weighted = replace(self, unit=float(sums.std()) * is_good, usual_confidence=max(usual, 1e-6))
        share = (
            _SHARE
            if not is_classifier or (is_good and self.agreement >= _FULL_SHARE_AGREEMENT)
            else _WEAK_SHARE
        )
        rates = np.array([5, 1]) * min(0.1, max(_MATCHED_RATE, _MIN_ABOVE_KNOT / len(sums)))
        low, high = np.quantile(sums + weighted.addition(doubts, confidences).numpy(), 1 - rates)
        slope = max(high - low, 1e-3) / math.log(5)
        offset = high + slope * math.log(rates[1] * share / (1 - share))
        return replace(weighted, line=(float(offset), float(slope)))

    def standardised(self, doubts: Tensor) -> Tensor:
        """Return `doubts` in standard deviations from the clean images' mean."""
        return (doubts.double() - self.moments[0]) / self.moments[1]

    def addition(self, doubts: Tensor, confidences: Tensor) -> Tensor:
        """Return what `doubts` add to the sum of the other evidence. It is never negative."""
        rarity = (self._rarity(doubts) - _MEDIAN_RARITY).clamp(min=0)
        confidence = (confidences / self.usual_confidence).clamp(0, _MAX_CONFIDENCE) * (doubts > 0)
        return self.unit * (_WEIGHT * rarity + _CONFIDENCE_WEIGHT * confidence)

    def score(self, doubts: Tensor) -> Tensor:
        """Return the score of `doubts` alone, on the scale of the sum."""
        return self.line[0] + self.line[1] * self._rarity(doubts)

    def doubt_at(self, score: float) -> float:
        """Return the doubt that gets `score` by itself, or the highest clean doubt if that is lower."""
        return float(np.interp((score - self.line[0]) / self.line[1], self.knots[1], self.knots[0]))

    def _rarity(self, doubts: Tensor) -> Tensor:
        # The guarded model's own mistakes make the highest clean doubts, and an attack's are hardly higher.
        # Rarity therefore levels off past them.
        values = doubts.detach().double().numpy()
        beyond = np.tanh(np.maximum(values - self.knots[0, -1], 0) / self.moments[1])
        return torch.from_numpy(np.interp(values, *self.knots) + _MAX_EXTRA_RARITY * beyond)

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """Describe the test as settings that JSON can hold, and named arrays."""
        settings, arrays = self.opinion.state()
        own = {name: getattr(self, name) for name in _SAVED}
        named = {"knots": self.knots, **add_prefix("opinion", arrays)}
        return {**own, "kind": type(self.opinion).__name__, "opinion": settings}, named

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        """Rebuild the test from the result of `state`."""
        opinion = OPINIONS[settings["kind"]].restore(settings["opinion"], strip_prefix("opinion", arrays))
        own = {name: settings[name] for name in _SAVED}
        return cls(opinion=opinion, knots=arrays["knots"], **own)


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


def _knots(doubts: Floats) -> Floats:
    """Return a few quantiles of the clean `doubts` in one row, and their rarities in another."""
    rates = [rate for rate in _KNOTS if rate * len(doubts) >= _MIN_ABOVE_KNOT]
    values = np.append(np.quantile(doubts, 1 - np.array(rates)), doubts.max())
    # Equal doubts get the lowest of their rarities.
    values, first = np.unique(values, return_index=True)
    knots = np.array([values, -np.log([*rates, 1 / (len(doubts) + 1)])[first]])
    # If the highest doubts are equal, one that is just above them is as rare as any can be.
    return np.column_stack([knots, [values[-1] + 1e-3, math.log(len(doubts) + 1)]])
