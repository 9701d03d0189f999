"""Defines the default detector, which is a list of kinds of evidence and a rule that combines them.

A kind of evidence is one number per image that may reveal an attack, such as how far the model's confidence
drops when the image is cropped or compressed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Integers, add_prefix, strip_prefix, take
from toposentry.detectors.default.close_call import CloseCall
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
from toposentry.detectors.default.evidence import Evidence
from toposentry.detectors.default.gate import CLEARED, DOUBTS, TAIL_SHARE, Gate
from toposentry.detectors.default.label_drop import LabelDrop
from toposentry.detectors.default.label_flip import LabelFlip
from toposentry.detectors.default.novelty import Novelty
from toposentry.detectors.default.own_test import OwnTest
from toposentry.detectors.default.passes import OF_EACH_IMAGE, OF_EACH_PASS, Tensors
from toposentry.detectors.default.pasted_region import PastedRegion
from toposentry.detectors.default.plain_ground import PlainAllowance, PlainGround
from toposentry.detectors.default.prediction_change import PredictionChange
from toposentry.detectors.default.recovery import with_answers
from toposentry.detectors.default.rescaled import RESCALED, flag_rescaled, is_rare
from toposentry.detectors.default.salience import Salience
from toposentry.detectors.default.second_opinion import SecondOpinion
from toposentry.detectors.default.stability import Stability
from toposentry.detectors.default.tally import Tally
from toposentry.detectors.default.view_agreement import ViewAgreement
from toposentry.detectors.default.view_insertion import ViewInsertion
from toposentry.detectors.default.weighing import WeighingDetector
from toposentry.detectors.protocol import Detector, Scores
from toposentry.detectors.views import (
    View,
    is_small,
)
from toposentry.errors import ToposentryError
from toposentry.models import Model

# With protected classes, this is the lowest score, and that of every image which is still in those classes.
_PROTECTED_SCORE = -10.0
_RESERVED_NAMES = (
    *OF_EACH_PASS,
    *OF_EACH_IMAGE,
    *DOUBTS,
    RESCALED,
    CLEARED,
    FEATURES,
    SCORES,
    Disagreement.name,
)


class DefaultDetector(WeighingDetector):
    """Compares an image with its views, which are harmless variations of it, and with the clean images.

    Each kind of evidence is standardised: it is converted to standard deviations from the clean images' mean.
    The score for `attacked` is the sum of those values, each times its `weight`. The score for `altered` is
    the largest of the values after each is multiplied by its `altered_sign`, leaving out kinds whose sign is
    0.

    With a second model, an image is also `attacked` if that model strongly disputes the guarded model's
    answer. The same goes for evidence that has a test of its own, such as that for a pasted region.

    A classifier with a second model that often agrees also gets a gate. The views then run only on images
    that the first two passes cannot clear.

    Args:
        views: The views to try. `fit` drops those that change too many predictions on clean images. By
            default they are a crop, a shrunk copy and a JPEG, with four more for inputs of at most 64 pixels
            a side.
        cascade: Whether a fit may add that gate. Without it, every image gets every pass.

    Attributes:
        candidates: The kinds of evidence to try. To add a kind, extend this tuple in a subclass.
        evidence: The candidates that are in use, because they suit the model and the clean images.
        views: The views that are in use.
        protected: The indices of the protected classes.
        second_model: The second model, which `Sentry` sets, or None.
        disagreement: The fitted test of the second model, or None.
        own_tests: The fitted tests of the evidence that has an `own_share`, by name.
        allowance: The fitted rule for small objects on a plain ground, or None.
        gate: The fitted gate, or None if every image gets every pass.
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
        CloseCall(gate_share=0.02),
        Salience(gate_share=0.03),
        ColourNoise(altered_sign=1, gate_share=0.015),
        Novelty(altered_sign=1, gate_share=0.025),
        Stability(altered_sign=1),
    )
    second_model: Model | None = None
    disagreement: Disagreement | None = None
    own_tests: Mapping[str, OwnTest] = MappingProxyType({})
    allowance: PlainAllowance | None = None
    gate: Gate | None = None
    cascade = flags_rescaled = True
    has_light_tail = True
    reading_margins = (2.0, 2.0)
    # `novelty` cannot tell a palette's rounding and dithering from any other noise.
    storage_margins = MappingProxyType({"palette": (1.0, 7.5), "deep grey": (0.0, 3.0)})

    def __init__(self, *, views: Sequence[View] | None = None, cascade: bool = True) -> None:
        super().__init__(views=views)
        self.cascade = cascade

    @property
    def tail_share(self) -> float:
        """The fraction of the clean images' highest scores to which the tail is fitted."""
        return TAIL_SHARE if self.gate else super().tail_share

    def prepare(self, model: Model, seed: int) -> None:
        names = [*_RESERVED_NAMES, *(kind.name for kind in self.candidates)]
        if len(set(names)) < len(names):
            raise ToposentryError(
                f"the name '{max(names, key=names.count)}' is taken; give each Evidence its own"
            )
        self.gate = None
        super().prepare(model, seed)

    @torch.no_grad()
    def measure_through_gate(
        self, model: Model, pixels: Tensor, seeds: Sequence[bytes], second: Arrays
    ) -> Arrays:
        """Do the work of `measure`, but skip the costly passes of each image that the gate clears.

        Args:
            model: The model to guard.
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1].
            seeds: A secret seed for each image.
            second: The second model's measurements of them.

        Returns:
            Arrays with one row per image, which `score` treats exactly as it would the full measurements.
        """
        if self.gate is None:
            return self.measure(model, pixels, seeds)
        first = self.measure_first_stage(model, pixels, features := model(pixels), seeds)
        measured = {name: values.numpy().copy() for name, values in first.items()}
        measured |= self.gate.placeholders(len(pixels))
        if not all(np.isfinite(values).all() for values in (measured | dict(second)).values()):
            # The caller reports an image with a NaN as unscored. Until then, nothing in its batch is cleared.
            return {**self.measure(model, pixels, seeds), CLEARED: np.zeros(len(pixels), bool)}
        is_cleared = self._is_cleared(self._tensors(measured | dict(second)))
        if len(rows := torch.nonzero(~is_cleared).flatten()):
            examined = self.measure_tensors(model, pixels[rows], features[rows], [seeds[row] for row in rows])
            for name, values in examined.items():
                measured[name][rows.numpy()] = values.numpy()
        return measured | {CLEARED: is_cleared.numpy()}

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        if self.protected and (reference["margins"][:, 0] >= 0).all():
            raise ToposentryError(
                "the clean images are nearly all in the protected classes, so every other image would be "
                "flagged; fit on images like your traffic, of all classes"
            )
        self.flags_rescaled, self.own_tests, self.allowance, self.gate = True, {}, None, None
        self.disagreement = None
        return super().fit(reference)

    def cross_fit(
        self, clean: Arrays, scenes: Integers, reference: Integers, calibration: Integers
    ) -> Arrays:
        rows = np.concatenate([reference, calibration])
        if RESCALED in clean:
            # The fixed score of a hidden picture stays out of the calibration, where it would hide attacks.
            self.flags_rescaled = is_rare(clean[RESCALED], scenes, rows)
            clean = {**clean, RESCALED: np.zeros_like(clean[RESCALED])}
        if self.second_model is not None:
            clean = self._with_doubts(clean, scenes, rows, calibration)
        self.own_tests, self.allowance, self.gate, measured = {}, None, None, take(clean, calibration)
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
        self.gate = self._fit_gate(self._tensors(take(measured, is_tested)))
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

    def _fit_gate(self, clean: Tensors) -> Gate | None:
        """Return the gate for these clean images, or None if every image should get every pass."""
        test = self.disagreement
        if not self.cascade or test is None or not test.unit or self._recipe.task != "single-label":
            return None
        # The views of a small input cost little beside the second model, and a subclass's code may need them.
        methods = "measure", "measure_tensors", "standardised_evidence", "score"
        is_needed = any(getattr(type(self), name) is not getattr(DefaultDetector, name) for name in methods)
        is_needed |= any(kind.stage == "always" for kind in self.evidence)
        if is_needed or is_small(self._recipe.preprocess.size):
            return None
        gated = [kind.name for kind in self.evidence if kind.stage == "gated"]
        layouts = {
            name: (clean[name].numpy().dtype.name, clean[name].shape[1:]) for name in gated if name in clean
        }
        shares = {kind.name: kind.gate_share for kind in self.evidence if kind.gate_share}
        return Gate.fit(self._signals(clean), shares, test.agreement, layouts)

    def _signals(self, measured: Tensors) -> Tensors:
        """Return the standardised evidence and doubts that the gate reads."""
        assert self.disagreement is not None
        doubts = self.disagreement.doubts_in(measured)
        signals = {name: self.disagreement.standardised(doubts[:, at], at) for at, name in enumerate(DOUBTS)}
        return {**self.first_stage_evidence(measured), **signals}

    def _is_cleared(self, measured: Tensors) -> Tensor:
        """Return a mask of the images whose costly evidence does not count."""
        if self.gate is None:
            return torch.zeros(len(measured["predictions"]), dtype=torch.bool)
        if CLEARED in measured:
            return measured[CLEARED]
        return self.gate.clears(self._signals(measured)) | self._is_inside(measured)

    def score(self, measured: Arrays) -> Scores:
        tensors = self._tensors(measured)
        is_cleared = self._is_cleared(tensors)
        evidence = dict(
            (self.first_stage_evidence if is_cleared.all() else self.standardised_evidence)(tensors)
        )
        gated = [kind.name for kind in self.evidence if kind.stage == "gated"]
        evidence |= {name: evidence[name].masked_fill(is_cleared, 0) for name in gated}
        tally = self._sum_up(evidence, measured.get("recovered"))
        evidence |= {name: evidence[name].masked_fill(is_cleared, torch.nan) for name in gated}
        if (test := self.disagreement) is not None:
            test.add_to(tally, tensors, doubts := test.doubts_in(tensors))
            evidence[test.name] = test.standardised(doubts[:, 0])
        self._add_own_tests(tally, tensors, evidence)
        if self.allowance is not None:
            self.allowance.move(tally, tensors[PlainGround.name])
        if self.protected:
            tally.lower(self._is_inside(tensors), _PROTECTED_SCORE)
        if self.flags_rescaled and RESCALED in tensors:
            flag_rescaled(tally, tensors[RESCALED])
        return Scores(
            **{verdict: scores.numpy() for verdict, scores in tally.scores.items()},
            evidence={name: values.numpy() for name, values in evidence.items()},
            clouds=(tensors["embeddings"] - self._offsets)
            .masked_fill(is_cleared[:, None, None], torch.nan)
            .numpy(),
            reasons={verdict: words.tolist() for verdict, words in tally.reasons.items()},
            recovered=tally.recovered,
            regions=tally.regions,
        )

    def _add_own_tests(self, tally: Tally, measured: Tensors, evidence: Tensors) -> None:
        """Apply the tests of single kinds of evidence. Evidence that is NaN was skipped, and has no say."""
        tally.scores["attacked"] = self.with_own_tests(tally.scores["attacked"], evidence)
        for kind in (kind for kind in self.evidence if kind.name in self.own_tests):
            is_telling = self.own_tests[kind.name].is_telling(evidence[kind.name])
            if is_telling.any() and (located := kind.locate(self._observations(measured))) is not None:
                rows = (is_telling := is_telling & located.is_local).numpy()
                is_on = measured["on"].numpy() if "on" in measured else None
                tally.regions[rows] = located.boxes.numpy()[rows]
                tally.recovered = with_answers(tally.recovered, located.answers.numpy(), rows, is_on)
            tally.blame("attacked", is_telling, kind.reason)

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

    def state(self) -> tuple[dict[str, Any], Arrays]:
        settings, arrays = super().state()
        settings["flags_rescaled"] = self.flags_rescaled
        settings["allowance"] = self.allowance and asdict(self.allowance)
        settings["gate"] = self.gate and asdict(self.gate)
        settings["own_tests"] = {name: asdict(test) for name, test in self.own_tests.items()}
        if (test := self.disagreement) is not None:
            settings[test.name], own = test.state()
            arrays = {**arrays, **add_prefix(test.name, own)}
        return settings, arrays

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = super().restore(settings, arrays)
        detector.flags_rescaled = settings["flags_rescaled"]
        detector.allowance = settings["allowance"] and PlainAllowance(**settings["allowance"])
        detector.gate = settings["gate"] and Gate(**settings["gate"])
        detector.own_tests = {name: OwnTest(**own) for name, own in settings["own_tests"].items()}
        if (name := Disagreement.name) in settings:
            detector.disagreement = Disagreement.restore(settings[name], strip_prefix(name, arrays))
        return detector


def second_model_of(detector: Detector) -> Model | None:
    """Return a detector's second model, or None if it has none."""
    return detector.second_model if isinstance(detector, DefaultDetector) else None
