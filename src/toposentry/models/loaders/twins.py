"""Loading the differentiable copy of a model, which the user names without describing it again."""

import torch

from toposentry.compute.hardware import choose_device
from toposentry.models.loaders.loading import build_source, load_model, parse_source
from toposentry.models.model import Model
from toposentry.models.wrapping import wrap


def load_twin(name: str, model: Model, device: str | torch.device) -> Model:
    """Load the model `name`. Whatever it does not declare itself, such as its normalisation, is `model`'s."""
    task, source, preprocess = model.recipe.task, parse_source(name, None), model.preprocess
    outputs, labels = None if task == "single-label" else task, model.labels or None
    if source.kind not in ("code", "file"):
        return load_model(name, default_labels=labels, outputs=outputs, device=device)
    if isinstance(built := build_source(source, choose_device(device)), Model):
        return built
    return wrap(
        built, size=preprocess.size, mean=preprocess.mean, std=preprocess.std, outputs=outputs, labels=labels
    )
