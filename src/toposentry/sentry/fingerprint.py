"""Telling whether a model is the one that a sentry was fitted on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from toposentry.arrays import Floats
from toposentry.compute.hardware import device_kind
from toposentry.errors import ToposentryError, first_line
from toposentry.models import Model, ModelRecipe
from toposentry.models.labels import check_guessed_labels
from toposentry.models.outputs import check_guessed_reading

# Far above what devices differ by in float32, and far below what another activation function changes.
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Fingerprint:
    """The weights' digest, and the features of two fixed images, which also depend on the model's code.

    `device` is the kind that the fit ran on.
    """

    recipe: ModelRecipe
    weights: str
    probe: Floats
    device: str

    @classmethod
    def of(cls, model: Model) -> Self:
        model.backend.clear_caches()
        probe = _probe(model)
        if np.abs(_probe(model) - probe).max() > _TOLERANCE:
            raise ToposentryError(
                "the model gives other outputs each time; make its dropout or noise depend on self.training"
            )
        return cls(model.recipe, model.backend.weights_digest(), probe, device_kind(model.device))

    def default_device(self) -> str:
        if self.recipe.precision == "float32":
            return "auto"
        return "cpu" if self.device in ("x86", "cpu") else "auto"

    def check_device(self, model: Model) -> None:
        """Scores shift with the rounding, which only in float32 is too fine to matter."""
        if self.recipe.precision != "float32" and (found := device_kind(model.device)) != self.device:
            raise ToposentryError(
                f"this sentry was fitted in {self.recipe.precision} on {self.device}, and would not keep its "
                f"false-alarm rate on {found}; fit again here, or with --precision float32 for any device"
            )

    def verify(self, model: Model) -> None:
        self.check_device(model)
        model.backend.clear_caches()
        if difference := self._difference(model):
            raise ToposentryError(
                f"this is another model than the fitted one ({self.recipe.source.name}): {difference}; "
                "give the same model, or fit again"
            )
        if model.recipe.is_settled:
            return
        if model.class_vectors is not None:
            check_guessed_labels(model.labels)
            return
        with model.torch_backend.exclusive_eval_mode():
            check_guessed_reading(model.network, model.probe_inputs(), model.recipe)

    def _difference(self, model: Model) -> str | None:
        if model.backend.weights_digest() != self.weights:
            return "its weights differ"
        # A classifier's labels only name its outputs, so one given without any takes the saved names.
        unnamed = tuple(map(str, range(len(self.recipe.labels)))) in (model.labels, self.recipe.labels)
        unnamed &= self.recipe.template is None
        for field in ("preprocess", "layers", "template", *(() if unnamed else ("labels",))):
            if getattr(model.recipe, field) != getattr(self.recipe, field):
                return f"it differs in its {field.replace('preprocess', 'preprocessing')}"
        if model.recipe.probabilities != self.recipe.probabilities:
            return "one has its outputs read as probabilities, and the other as logits"
        try:
            probe = _probe(model)
        except Exception as error:
            return f"it fails on the saved preprocessing ({first_line(error)})"
        if probe.shape != self.probe.shape or not np.abs(probe - self.probe).max() <= _TOLERANCE:
            return "the same weights give other outputs"
        return None


@torch.no_grad()
def _probe(model: Model) -> Floats:
    exact = Model(model.backend, replace(model.recipe, precision="float32"), model.class_vectors)
    features = exact(model.preprocess.probe_images())
    parts = (part.nan_to_num(0, 0, 0) for part in (features.logits, features.embedding, features.hidden))
    return (
        torch.cat([part / (part.abs().max() + 1e-12) for part in parts if part.numel()], dim=1).cpu().numpy()
    )
