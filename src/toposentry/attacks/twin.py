"""Lends gradients to a model that has none, such as an ONNX file, from a differentiable copy of it."""

from dataclasses import replace

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.models import Features, Model, PassRequest
from toposentry.models.model import require_model

# A twin's embeddings of the test images must have at least this cosine similarity to the model's own.
_MIN_SIMILARITY = 0.8


class TwinnedModel(Model):
    """A model whose results are its own, and whose gradients are those of its `twin`.

    An attack therefore steps along the twin's gradient, but stops and judges its success by the real model.
    """

    def __init__(self, model: Model, twin: Model) -> None:
        super().__init__(model.backend, model.recipe, model.class_vectors)
        self.twin = twin

    @property
    def has_gradients(self) -> bool:
        return True

    def _features(self, pixels: Tensor, request: PassRequest) -> Features:
        if not (pixels.requires_grad and torch.is_grad_enabled()):
            return super()._features(pixels, request)
        with torch.no_grad():
            real = super()._features(pixels.detach(), request)
        smooth, parts = self.twin(pixels), {}
        for name in ("logits", "embedding", "hidden"):
            values, lent = getattr(real, name), getattr(smooth, name).to(self.device)
            parts[name] = (
                values + (lent - lent.detach()).nan_to_num() if lent.shape == values.shape else values
            )
        return replace(real, **parts)


@torch.no_grad()
def with_twin(model: Model, twin: Model | None) -> Model:
    """Return `model` with the gradients of `twin`, if the two give the same kind of output."""
    if twin is None:
        return model
    require_model(twin)
    if not twin.has_gradients:
        raise ToposentryError("the twin gives no gradient either; name the PyTorch model that was exported")
    own, other = model.recipe.output_summary, twin.recipe.output_summary
    if own != other:
        raise ToposentryError(f"the model gives {own}, and its twin {other}; name a copy of the same model")
    if set(model.labels) == set(twin.labels) and model.labels != twin.labels:
        raise ToposentryError(
            "the twin has the model's labels in another order; name a copy of the same model"
        )
    if model.recipe.task == "embedding":
        first, second = (one(model.preprocess.probe_images()).embedding.cpu() for one in (model, twin))
        if first.shape != second.shape or (first * second).sum(dim=1).mean() < _MIN_SIMILARITY:
            raise ToposentryError(
                "the twin gives other embeddings than the model; name a copy of the same model"
            )
    return TwinnedModel(model, twin)
