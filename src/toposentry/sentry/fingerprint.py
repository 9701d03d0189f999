"""Tells whether a model is the one that a sentry was fitted on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from toposentry.arrays import Floats
from toposentry.compute.hardware import device_kind
from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike
from toposentry.models import Model, ModelRecipe
from toposentry.models.labels import check_guessed_labels
from toposentry.models.loaders.restoring import restore_model
from toposentry.models.outputs import check_guessed_reading
from toposentry.models.wrapping import Wrappable

# In float32, devices differ by far less than this. Another activation function changes features by far more.
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Fingerprint:
    """Identifies a model by its settings, its weights and its outputs.

    Attributes:
        recipe: How the model was loaded, and how it preprocesses images.
        weights: The SHA-256 digest of its weights, or "" for a callable, whose weights cannot be read.
        probe: Its features for a few fixed test images. Unlike the digest, these depend on the model's code.
        device: The kind of device that the fit ran on.
    """

    recipe: ModelRecipe
    weights: str
    probe: Floats
    device: str

    @classmethod
    def of(cls, model: Model) -> Self:
        """Take the fingerprint of `model`, and refuse a model whose outputs vary from run to run."""
        model.backend.clear_caches()
        weights = model.backend.weights_digest()
        probe = _probe(model, has_digest=bool(weights))
        if np.abs(_probe(model, has_digest=bool(weights)) - probe).max() > _TOLERANCE:
            raise ToposentryError(
                "the model gives other outputs each time; make its dropout or noise depend on self.training"
            )
        return cls(model.recipe, weights, probe, device_kind(model.device))

    @property
    def _arithmetic(self) -> str:
        """The coarsest number format that the model uses."""
        return (
            "int8" if self.recipe.int8_views and self.recipe.precision == "float32" else self.recipe.precision
        )

    @property
    def stays_on_cpu(self) -> bool:
        """Whether the model was fitted on a CPU, with rounding that a GPU would not repeat."""
        return self._arithmetic != "float32" and self.device in ("x86", "cpu")

    def check_device(self, model: Model) -> None:
        """Raise an error if `model` runs in bfloat16 or int8, on another kind of device than at the fit.

        Devices round differently, which shifts the scores. Only in float32 is that shift too small to matter.
        """
        if self._arithmetic != "float32" and (found := device_kind(model.device)) != self.device:
            raise ToposentryError(
                f"this sentry was fitted in {self._arithmetic} on {self.device}, and would not keep its "
                f"false-alarm rate on {found}; fit again here, or with --precision float32 for any device"
            )

    def restore(
        self,
        class_vectors: Floats | None,
        given: Model | Wrappable | PathLike | None,
        device: str | torch.device,
        argument: str = "model",
    ) -> Model:
        """Load this fingerprint's model, or take the `given` one, and verify it. See `restore_model`."""
        vectors = None if class_vectors is None else torch.tensor(class_vectors)
        self.verify(found := restore_model(self.recipe, vectors, given, device, argument))
        return Model(found.backend, self.recipe, vectors)

    def verify(self, model: Model) -> None:
        """Raise an error unless the sentry was fitted on `model`, and its device gives the same scores."""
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
        """Return a phrase that says how `model` differs from this fingerprint, or None if it does not."""
        if model.backend.weights_digest() != self.weights:
            return "its weights differ"
        # A classifier's class names do not affect its outputs, so they are compared only if both have them.
        unnamed = tuple(map(str, range(len(self.recipe.labels)))) in (model.labels, self.recipe.labels)
        unnamed &= self.recipe.template is None
        for field in ("preprocess", "task", "layers", "template", *(() if unnamed else ("labels",))):
            if getattr(model.recipe, field) != getattr(self.recipe, field):
                return f"it differs in its {field.replace('preprocess', 'preprocessing')}"
        if self.recipe.task != "embedding" and model.recipe.thresholds != self.recipe.thresholds:
            return "it differs in its thresholds"
        if model.recipe.probabilities != self.recipe.probabilities:
            return "one has its outputs read as probabilities, and the other as logits"
        try:
            probe = _probe(model, has_digest=bool(self.weights))
        except Exception as error:
            return f"it fails on the saved preprocessing ({first_line(error)})"
        if probe.shape != self.probe.shape or not np.abs(probe - self.probe).max() <= _TOLERANCE:
            return "the same weights give other outputs" if self.weights else "it gives other outputs"
        return None


@torch.no_grad()
def _probe(model: Model, *, has_digest: bool) -> Floats:
    """Return the model's float32 logits, embedding and hidden features for two fixed test images.

    Each of the three is divided by its largest absolute value. A model without a digest of its weights is
    known by these values alone, so it gets 16 images.
    """
    exact = Model(model.backend, replace(model.recipe, precision="float32"), model.class_vectors)
    images = model.preprocess.probe_images()
    if not has_digest:
        images = torch.cat([images, 1 - images])
        images = torch.cat([images, images.flip(2, 3) ** 4])
        images = torch.cat([images, 0.5 + 0.5 * torch.sin(30 * images)])
    features = exact(images)
    parts = (part.nan_to_num(0, 0, 0) for part in (features.logits, features.embedding, features.hidden))
    scaled = [part / (part.abs().max() + 1e-12) for part in parts if part.numel()]
    return torch.cat(scaled, dim=1).cpu().numpy()
