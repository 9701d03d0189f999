"""Loads a sentry's second model, and records which one the sentry was fitted with."""

from dataclasses import dataclass
from typing import Self

import torch

from toposentry.arrays import Floats
from toposentry.detectors import DefaultDetector, Detector
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.models.loaders.second_models import SecondModel, is_public, load_second_model
from toposentry.results import SecondModelSummary
from toposentry.sentry.fingerprint import Fingerprint


def second_model_for(detector: Detector, given: SecondModel, guarded: Model) -> Model | None:
    """Load the second model for a new `detector`. Only the default detector can have one."""
    if isinstance(detector, DefaultDetector):
        return load_second_model(given, guarded)
    refuse_second_model(given)
    return None


def refuse_second_model(given: SecondModel) -> None:
    """Raise an error if the user named a second model, for a detector that would not use it."""
    if given not in (None, "none", "default"):
        raise ToposentryError("only the default detector uses a second model; leave one of them out")


def second_summary(detector: Detector) -> SecondModelSummary | None:
    """Say how well a fitted detector's second model agrees with the guarded model, if it has one."""
    if not isinstance(detector, DefaultDetector) or not (detector.second_model and detector.disagreement):
        return None
    second, test = detector.second_model, detector.disagreement
    cleared = 0.0 if detector.gate is None else 1 - detector.gate.open_share
    return SecondModelSummary(
        second.recipe.source.name, is_public(second), test.opinion.compares, test.agreement, cleared
    )


@dataclass(frozen=True)
class SecondRecord:
    """What identifies a second model, with its prompt embeddings if it is a zero-shot model."""

    fingerprint: Fingerprint
    class_vectors: Floats | None

    @classmethod
    def of(cls, second: Model, guarded: Fingerprint) -> Self:
        """Take the record of `second`, and refuse it if it is the guarded model itself."""
        own = Fingerprint.of(second)
        if own.weights and own.weights == guarded.weights:
            raise ToposentryError(
                "the second model has the guarded model's weights, so every attack would fool both; give "
                "another model"
            )
        return cls(own, None if second.class_vectors is None else second.class_vectors.cpu().numpy())

    def restore(self, given: SecondModel, device: torch.device) -> Model:
        """Load the recorded model, or check that the `given` one is the same."""
        if isinstance(given, str) and given.lower() == "none":
            raise ToposentryError(
                "this sentry's thresholds depend on its second model, so that cannot be turned off; fit "
                "again with --second-model none"
            )
        try:
            return self.fingerprint.restore(self.class_vectors, given, device, "second_model")
        except ToposentryError as error:
            raise ToposentryError(f"cannot use the second model: {error}") from error
