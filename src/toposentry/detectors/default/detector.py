"""Defines the default detector, which is a list of kinds of evidence and a rule that combines them.

A kind of evidence is one number per image that may reveal an attack, such as how far the model's confidence
drops when the image is cropped or compressed.
"""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Integers, add_prefix, strip_prefix, take
from toposentry.detectors.default.colour_noise import ColourNoise
from toposentry.detectors.default.confidence_drop import ConfidenceDrop
from toposentry.detectors.default.disagreement import (
    FEATURES,
    SCORES,
    Disagreement,
    comparison_of,
    confidences_of,
)
from toposentry.detectors.default.embedding_opinion import EmbeddingOpinion
from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.default.label_drop import LabelDrop
from toposentry.detectors.default.label_flip import LabelFlip
from toposentry.detectors.default.novelty import Novelty
from toposentry.detectors.default.opinions import ClassOpinion
from toposentry.detectors.default.own_test import OwnTest
from toposentry.detectors.default.pasted_region import PastedRegion
from toposentry.detectors.default.plain_ground import PlainAllowance, PlainGround
from toposentry.detectors.default.prediction_change import PredictionChange
from toposentry.detectors.default.recovery import earlier_class, earlier_labels, with_answers
from toposentry.detectors.default.second_opinion import SecondOpinion
from toposentry.detectors.default.stability import Stability
from toposentry.detectors.default.view_agreement import ViewAgreement
from toposentry.detectors.default.view_insertion import ViewInsertion
from toposentry.detectors.log_probabilities import candidate_classes, narrow_classes
from toposentry.detectors.protocol import Detector, ImageDetector, Scores
from toposentry.detectors.views import (
    View,
    check_views,
    default_views,
    view_distances,
    view_features,
    with_views,
)
from toposentry.errors import ToposentryError
from toposentry.models import Features, Model

# A view flips a prediction if the model gives it another class than the image. `fit` drops a view whose rate
# of flips on clean images exceeds the lowest view's rate by this much, plus a margin for sampling noise.
_MAX_EXTRA_FLIPS = 0.1
_MIN_SPREAD = 1e-3
_OF_EACH_PASS = "predictions", "embeddings", "logs", "margins"
# With protected classes, this is the lowest score, and that of every image which is still in those classes.
_PROTECTED_SCORE = -10.0
_MAX_MARGIN = 1e4
# A scan adds this measurement. It marks a picture that was hidden in a larger one, and that changes the
# model's answer. Such a picture may be an ordinary photograph, so it gets a fixed score far above clean ones.
RESCALED, _RESCALED_SCORE = "rescaled", 100.0
# The rule is turned off if it applies to more than this fraction of the clean images that a fit keeps.
_MAX_RESCALED_SHARE = 0.005
Tensors = Mapping[str, Tensor]


class DefaultDetector(ImageDetector):
    """Compares an image with its views, which are harmless variations of it, and with the clean images.

    Each kind of evidence is standardised: it is converted to standard deviations from the clean images' mean.
    The score for `attacked` is the sum of those values, each times its `weight`. The score for `altered` is
    the largest of the values after each is multiplied by its `altered_sign`, leaving out kinds whose sign is
    0.

    With a second model, an image is also `attacked` if that model strongly disputes the guarded model's
    answer. The same goes for evidence that has a test of its own, such as that for a pasted region.

    Args:
        views: The views to try. `fit` drops those that change too many predictions on clean images. By
            default they are a crop, a shrunk copy and a JPEG, with four more for inputs of at most 64 pixels
            a side.

    Attributes:
        candidates: The kinds of evidence to try. To add a kind, extend this tuple in a subclass.
        evidence: The candidates that are in use, because they suit the model and the clean images.
        views: The views that are in use.
        protected: The indices of the protected classes.
        second_model: The second model, which `Sentry` sets, or None.
        disagreement: The fitted test of the second model, or None.
        own_tests: The fitted tests of the evidence that has an `own_share`, by name.
        allowance: The fitted rule for small objects on a plain ground, or None.
        flags_rescaled: Whether a picture that is hidden in a large image makes that image `attacked`. A fit
            without screening turns this off if the clean images often look like that.

    Example:
        >>> [kind.name for kind in DefaultDetector.candidates if kind.altered_sign]
        ['view_insertion', 'colour_noise', 'novelty', 'stability']
    """

    candidates: Sequence[Evidence] = (
        # An attacker who optimises against the views tends to overshoot, so a very low value is unusual too.
        ViewInsertion(weight=1.0, altered_sign=-1),
        PredictionChange(weight=0.6),
        ConfidenceDrop(weight=0.6),
        LabelDrop(weight=1.0),
        LabelFlip(weight=1.0),
        ViewAgreement(weight=2.0),
        SecondOpinion(weight=1.25),
        EmbeddingOpinion(weight=1.25),
        PastedRegion(own_share=0.05),
        PlainGround(),
        ColourNoise(altered_sign=1),
        Novelty(altered_sign=1),
        Stability(altered_sign=1),
    )
    protected: tuple[int, ...] = ()
    second_model: Model | None = None
    disagreement: Disagreement | None = None
    own_tests: Mapping[str, OwnTest] = MappingProxyType({})
    allowance: PlainAllowance | None = None
    flags_rescaled = True
    has_light_tail = True
    reading_margins = (2.0, 2.0)
    # `novelty` cannot tell a palette's rounding and dithering from any other noise.
    storage_margins = MappingProxyType({"palette": (1.0, 7.5), "deep grey": (0.0, 3.0)})
    _offsets: Tensor
    _view_weights: Tensor
    _moments: Tensor

    def __init__(self, *, views: Sequence[View] | None = None) -> None:
        self._chosen_views = None if views is None else check_views(views)

    def protect(self, classes: Sequence[int]) -> None:
        """Look only for images that were pushed out of some classes. Call this before `prepare`.

        Args:
            classes: The indices of those classes. Without any, every change of the prediction counts.
        """
        self.protected = tuple(classes)

    def prepare(self, model: Model, seed: int) -> None:
        names = [
            *_OF_EACH_PASS,
            "recovered",
            "on",
            RESCALED,
            FEATURES,
            SCORES,
            Disagreement.name,
            *(kind.name for kind in self.candidates),
        ]
        if len(set(names)) < len(names):
            raise ToposentryError(
                f"the name '{max(names, key=names.count)}' is taken; give each Evidence its own"
            )
        self._recipe = model.recipe
        suitable = (kind for kind in self.candidates if kind.suits(model))
        self._suitable = self.evidence = [kind.for_model(model, self.protected) for kind in suitable]
        self._offer(self._chosen_views or default_views(model))

    def _offer(self, views: tuple[View, ...]) -> None:
        """Set the views that `fit` may choose from, and use all of them until it does."""
        self._offered = views
        self._keep_views(range(len(views)))

    def _keep_views(self, indices: Sequence[int]) -> None:
        """Use only the offered views with these indices."""
        self.views = tuple(self._offered[index] for index in indices)
        self._columns = [0, *(1 + index for index in indices)]
        self.passes = len(self._columns) + sum(kind.passes for kind in self.evidence)

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        measured = self.measure_tensors(model, pixels, model(pixels), seeds)
        return {name: values.numpy() for name, values in measured.items()}

    def measure_tensors(
        self,
        model: Model,
        pixels: Tensor,
        features: Features,
        seeds: Sequence[bytes],
        views: Features | None = None,
    ) -> Tensors:
        """Do the work of `measure` in tensors that keep their gradients, for an attacker to optimise.

        Args:
            model: The model to guard.
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1].
            features: The result of `model(pixels)`.
            seeds: A secret seed for each image.
            views: The results of the images' views, with each image's views in consecutive rows. By default
                the views are made and run here.

        Returns:
            Named tensors on the CPU, with one row per image.
        """
        views = views or view_features(model, self.views, pixels, seeds)
        logits = with_views(features.logits, views.logits)
        extras = {kind.name: kind.measure(model, pixels, features, seeds) for kind in self.evidence}
        return {
            "predictions": model.rule.indices(logits),
            "embeddings": with_views(features.embedding, views.embedding),
            **self._decisions(model, logits),
            **{name: values.cpu() for name, values in extras.items() if values is not None},
        }

    def _decisions(self, model: Model, logits: Tensor) -> Tensors:
        """Return what the evidence and the results need of the (N, passes, classes) `logits`."""
        protected = list(self.protected)
        if model.recipe.task == "embedding":
            return {}
        if model.recipe.task == "multi-label":
            margins, is_on = logits[:, :, protected or slice(None)], logits[:, 0] >= 0
            return {"margins": margins, "recovered": earlier_labels(logits), "on": is_on}
        measured = {"logs": candidate_classes(logits), "recovered": earlier_class(logits)}
        if protected:
            others = logits.index_fill(2, torch.tensor(protected), -torch.inf)
            margins = logits[:, :, protected].amax(dim=2, keepdim=True) - others.amax(dim=2, keepdim=True)
            measured["margins"] = margins.clamp(-_MAX_MARGIN, _MAX_MARGIN)
        return measured

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        if self.protected and (reference["margins"][:, 0] >= 0).all():
            raise ToposentryError(
                "the clean images are nearly all in the protected classes, so every other image would be "
                "flagged; fit on images like your traffic, of all classes"
            )
        self.flags_rescaled, self.own_tests, self.allowance = True, {}, None
        self.disagreement, predictions = None, reference["predictions"]
        flips, count = (predictions[:, 1:] != predictions[:, :1]).sum(axis=0), len(predictions)
        max_flips = flips.min() + _MAX_EXTRA_FLIPS * count + math.sqrt(count)
        self._keep_views(np.flatnonzero(flips <= max_flips).tolist())
        measured = self._tensors(reference)
        # A view moves all embeddings in much the same direction, which says nothing about any one image.
        self._offsets = measured["embeddings"].double().mean(dim=0)
        weights = 1 / (view_distances(measured["embeddings"] - self._offsets).mean(dim=0) + _MIN_SPREAD)
        self._view_weights = weights / weights.sum()

        observed = self._observations(measured)
        fitted = {kind: kind.fit(observed) for kind in deepcopy(self._suitable)}
        self.evidence = [kind for kind, scores in fitted.items() if scores is not None]
        raw = torch.stack([scores.double() for scores in fitted.values() if scores is not None])
        spreads = raw.std(dim=1).clamp(min=raw.new_tensor([kind.min_spread for kind in self.evidence]))
        self._moments = torch.stack([raw.mean(dim=1), spreads], dim=1)
        return self

    def cross_fit(
        self, clean: Arrays, scenes: Integers, reference: Integers, calibration: Integers
    ) -> Arrays:
        rows = np.concatenate([reference, calibration])
        clean = self._without_rescaled(clean, scenes, rows)
        if self.second_model is not None:
            clean = self._with_doubts(clean, scenes, rows, calibration)
        self.own_tests, self.allowance, measured = {}, None, take(clean, calibration)
        scores, tensors = self.score(measured), self._tensors(measured)
        is_tested = self._is_tested(tensors).numpy()
        self.own_tests = {
            kind.name: OwnTest.matched(
                scores.evidence[kind.name][is_tested], -mean / spread, scores.main[is_tested], kind.own_share
            )
            for kind, (mean, spread) in zip(self.evidence, self._moments.tolist(), strict=True)
            if kind.own_share
        }
        if PlainGround.name in scores.evidence and scores.altered is not None:
            self.allowance = PlainAllowance.fit(tensors[PlainGround.name], scores, is_tested)
        # The scores have changed, which a new dict tells the caller.
        return dict(clean)

    def _with_doubts(self, clean: Arrays, scenes: Integers, rows: Integers, calibration: Integers) -> Arrays:
        """Fit the second model's test on `rows`, and add doubts from fits that left each scene out."""
        seen = comparison_of(self._tensors(clean))
        test, doubts = Disagreement.fit(self._recipe, self.protected, seen, scenes, rows)
        measured = self._tensors(take(clean, calibration))
        sums = self.attacked_score(self.standardised_evidence(measured))
        is_tested = self._is_tested(measured)
        self.disagreement = test.matched_to(
            sums[is_tested].numpy(),
            doubts[calibration][is_tested],
            confidences_of(measured)[is_tested],
            is_classifier=self._recipe.task != "embedding",
        )
        return {**clean, Disagreement.name: doubts.numpy()}

    def _without_rescaled(self, clean: Arrays, scenes: Integers, rows: Integers) -> Arrays:
        """Keep the fixed score for hidden pictures out of the calibration, where it would hide attacks."""
        if RESCALED not in clean or not clean[RESCALED].any():
            return clean
        self.flags_rescaled = bool(
            np.isin(scenes[rows], scenes[clean[RESCALED]]).mean() <= _MAX_RESCALED_SHARE
        )
        return {**clean, RESCALED: np.zeros_like(clean[RESCALED])}

    def score(self, measured: Arrays) -> Scores:
        tensors = self._tensors(measured)
        evidence = dict(self.standardised_evidence(tensors))
        scores, recovered = {"attacked": self.attacked_score(evidence)}, measured.get("recovered")
        weighted = torch.stack([kind.weight * evidence[kind.name] for kind in self.evidence])
        heaviest, kinds = weighted.max(dim=0)
        reasons = {"attacked": [self.evidence[index].reason for index in kinds.tolist()]}
        if words := [kind.altered_reason for kind in self.evidence if kind.altered_sign]:
            scores["altered"], strongest = self.altered_evidence(evidence).max(dim=0)
            reasons["altered"] = [words[index] for index in strongest.tolist()]
        if (test := self.disagreement) is not None:
            seen = comparison_of(tensors)
            # The clean images of a fit bring their doubts from `cross_fit`.
            doubts = tensors[test.name] if test.name in tensors else test.doubts(seen)
            evidence[test.name] = test.standardised(doubts[:, 0])
            added, alone = test.addition(doubts, confidences_of(tensors)), test.score(doubts)
            is_disputed = ((added > heaviest) | (alone > scores["attacked"] + added)).numpy()
            scores["attacked"] = torch.maximum(scores["attacked"] + added, alone)
            reasons["attacked"] = np.where(is_disputed, "disputed", reasons["attacked"]).tolist()
            if isinstance(test.opinion, ClassOpinion):
                has_rival = (test.opinion.agreement(seen) == 0).numpy()
                recovered = np.where(has_rival, test.opinion.rival(seen).numpy(), measured["recovered"])
        scores["attacked"] = self.with_own_tests(scores["attacked"], evidence)
        regions = np.full((len(heaviest), 4), np.nan)
        for kind in (kind for kind in self.evidence if kind.name in self.own_tests):
            is_telling = self.own_tests[kind.name].is_telling(evidence[kind.name]).numpy()
            if (located := kind.locate(self._observations(tensors))) is not None:
                is_telling &= located.is_local.numpy()
                regions[is_telling] = located.boxes.numpy()[is_telling]
                recovered = with_answers(recovered, located.answers.numpy(), is_telling, measured.get("on"))
            reasons["attacked"] = np.where(is_telling, kind.reason, reasons["attacked"]).tolist()
        if self.allowance is not None:
            before = scores["attacked"], scores["altered"]
            scores["attacked"], scores["altered"] = self.allowance.moved(tensors[PlainGround.name], *before)
            is_moved = (scores["altered"] > before[1]).numpy()
            reasons["altered"] = np.where(is_moved, Novelty.altered_reason, reasons["altered"]).tolist()
        if self.protected:
            is_inside = self._is_inside(tensors)
            for values in scores.values():
                values.clamp_(min=_PROTECTED_SCORE).masked_fill_(is_inside, _PROTECTED_SCORE)
        if self.flags_rescaled and (is_rescaled := tensors.get(RESCALED)) is not None:
            scores["attacked"] = scores["attacked"].masked_fill(is_rescaled, _RESCALED_SCORE)
            reasons["attacked"] = np.where(is_rescaled, RESCALED, reasons["attacked"]).tolist()
            regions[is_rescaled.numpy()] = np.nan
        return Scores(
            attacked=scores["attacked"].numpy(),
            altered=scores["altered"].numpy() if words else None,
            evidence={name: values.numpy() for name, values in evidence.items()},
            clouds=(tensors["embeddings"] - self._offsets).numpy(),
            reasons=reasons,
            recovered=recovered,
            regions=regions,
        )

    def with_own_tests(self, scores: Tensor, evidence: Tensors) -> Tensor:
        """Raise the scores for `attacked` wherever one kind of evidence alone gives a higher one.

        Args:
            scores: The scores so far, of shape (N,).
            evidence: What `standardised_evidence` gave for the same images.

        Returns:
            The new scores.
        """
        for name, test in self.own_tests.items():
            scores = test.raised(scores, evidence[name])
        return scores

    def _is_tested(self, measured: Tensors) -> Tensor:
        """Return a mask of the clean images that set a test's scale, which are those that it could flag."""
        is_inside = self._is_inside(measured)
        return ~is_inside | is_inside.all()

    def _is_inside(self, measured: Tensors) -> Tensor:
        """Return a mask of the images that are still in the protected classes."""
        if not self.protected:
            return torch.zeros(len(measured["predictions"]), dtype=torch.bool)
        return (measured["margins"][:, 0] >= 0).all(dim=1)

    def standardised_evidence(self, measured: Tensors) -> Tensors:
        """Score each kind of evidence, in standard deviations from the clean images' mean.

        Args:
            measured: What `measure_tensors` gave for N images.

        Returns:
            A tensor of shape (N,) under each kind's name.
        """
        observed = self._observations(measured)
        pairs = zip(self.evidence, self._moments.tolist(), strict=True)
        return {kind.name: (kind.score(observed).double() - mean) / spread for kind, (mean, spread) in pairs}

    def attacked_score(self, evidence: Tensors) -> Tensor:
        """Combine the evidence into the score for `attacked`.

        Args:
            evidence: What `standardised_evidence` gave for N images.

        Returns:
            The weighted sum, of shape (N,).
        """
        return torch.stack([kind.weight * evidence[kind.name] for kind in self.evidence]).sum(dim=0)

    def altered_evidence(self, evidence: Tensors) -> Tensor:
        """Collect the evidence for `altered`, with signs such that higher is more suspicious.

        Args:
            evidence: What `standardised_evidence` gave for N images.

        Returns:
            A tensor of shape (kinds, N). An image's score for `altered` is the maximum of its column.
        """
        signed = torch.stack([kind.altered_sign * evidence[kind.name] for kind in self.evidence])
        return signed[[bool(kind.altered_sign) for kind in self.evidence]]

    def _tensors(self, measured: Arrays) -> Tensors:
        """Return the measurements as tensors, leaving out the views that `fit` has since dropped."""
        tensors = {name: torch.tensor(values) for name, values in measured.items()}
        if tensors["predictions"].shape[1] > len(self._columns):
            for name in tensors.keys() & _OF_EACH_PASS:
                tensors[name] = tensors[name][:, self._columns]
        return tensors

    def _observations(self, measured: Tensors) -> Observations:
        embeddings = measured["embeddings"]
        nothing = embeddings[:, :, :0].double()
        margins = measured.get("margins", nothing).double()
        return Observations(
            predictions=measured["predictions"],
            embeddings=embeddings,
            centred=embeddings - self._offsets,
            log_probabilities=narrow_classes(measured["logs"]) if "logs" in measured else nothing,
            view_weights=self._view_weights,
            measured=measured,
            margins=margins,
            is_watched=(margins[:, 0] < 0) | (not self.protected),
        )

    def state(self) -> tuple[dict[str, Any], Arrays]:
        learnt = {"offsets": self._offsets, "view_weights": self._view_weights, "moments": self._moments}
        kinds, arrays = {}, {name: values.numpy() for name, values in learnt.items()}
        for kind in self.evidence:
            kinds[kind.name], own = kind.state()
            arrays |= add_prefix(kind.name, own)
        settings: dict[str, Any] = {"views": list(map(asdict, self.views)), "evidence": kinds}
        settings |= {"protected": self.protected, "flags_rescaled": self.flags_rescaled}
        settings["allowance"] = self.allowance and asdict(self.allowance)
        settings["own_tests"] = {name: asdict(test) for name, test in self.own_tests.items()}
        if (test := self.disagreement) is not None:
            settings[test.name], own = test.state()
            arrays |= add_prefix(test.name, own)
        return settings, arrays

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector, known = cls.__new__(cls), {kind.name: kind for kind in cls.candidates}
        detector._chosen_views = check_views(settings["views"])
        detector.protect(settings["protected"])
        detector.flags_rescaled = settings["flags_rescaled"]
        detector.evidence = [
            known[name].restore(own, strip_prefix(name, arrays)) for name, own in settings["evidence"].items()
        ]
        detector._offer(detector._chosen_views)
        detector.own_tests = {name: OwnTest(**own) for name, own in settings["own_tests"].items()}
        detector.allowance = settings["allowance"] and PlainAllowance(**settings["allowance"])
        detector._offsets, detector._view_weights, detector._moments = (
            torch.tensor(arrays[name]) for name in ("offsets", "view_weights", "moments")
        )
        if (name := Disagreement.name) in settings:
            detector.disagreement = Disagreement.restore(settings[name], strip_prefix(name, arrays))
        return detector


def second_model_of(detector: Detector) -> Model | None:
    """Return a detector's second model, or None if it has none."""
    return detector.second_model if isinstance(detector, DefaultDetector) else None
