"""A user's own classifier."""

import operator
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from toposentry.compute.hardware import choose_precision
from toposentry.errors import ToposentryError, first_line
from toposentry.models.backends.layers import find_layers
from toposentry.models.backends.protocol import Backend, PassRequest
from toposentry.models.backends.pytorch import first_weight
from toposentry.models.labels import Labels, read_labels
from toposentry.models.model import Model
from toposentry.models.outputs import (
    OutputProbe,
    Outputs,
    check_outputs_kind,
    check_probabilities,
    refuse_unsupported,
)
from toposentry.models.preprocess import Interpolation, Preprocess, ResizeMode
from toposentry.models.recipe import Layers, ModelRecipe, ModelSource

Names = tuple[str, ...] | None


def wrap(
    module: nn.Module | Backend,
    *,
    size: int | tuple[int, int],
    mean: ArrayLike,
    std: ArrayLike,
    outputs: Outputs | None = None,
    output: str | int | None = None,
    embedding: str | None = None,
    hidden: str | None = None,
    labels: Labels | None = None,
    interpolation: Interpolation = "bilinear",
    resize_mode: ResizeMode = "crop",
    crop_fraction: float = 1.0,
    precision: str = "auto",
) -> Model:
    """Wrap a classifier that takes normalised (N, C, H, W) images. It stays on its device, unchanged.

    `size` is one side or (height, width). `mean` and `std` apply to pixels in [0, 1], with one value a
    channel; a module that takes such pixels as they are has mean 0 and std 1. `embedding` and `hidden` are
    names from `module.named_modules()`, found automatically if left out.

    `outputs` says whether the module returns "logits" or "probabilities". If it returns several tensors,
    `output` is the key or index of the one with the classes' scores. Leave both out for an ordinary
    classifier: the module is refused wherever one of them is needed.
    """
    check_outputs_kind(outputs)
    if not isinstance(module, nn.Module | Backend) or isinstance(module, torch.jit.ScriptModule):
        raise ToposentryError(f"cannot read the layers of a {type(module).__name__}; give a torch.nn.Module")
    try:
        sides = [operator.index(side) for side in np.ravel(size)]
        means, stds = ([float(value) for value in np.ravel(values)] for values in (mean, std))
    except (TypeError, ValueError) as error:
        raise ToposentryError("give whole numbers for size, and numbers for mean and std") from error
    if len(sides) not in (1, 2):
        raise ToposentryError(f"size is {size}; give one side, or height and width")
    layers = module.modules() if isinstance(module, nn.Module) else ()
    convolution = next((layer for layer in layers if isinstance(layer, nn.Conv2d)), None)
    if len(means) == len(stds) == 1 and convolution is not None and convolution.in_channels == 3:
        means, stds = means * 3, stds * 3
    preprocess = Preprocess(
        (sides[0], sides[-1]), tuple(means), tuple(stds), interpolation, resize_mode, crop_fraction
    )
    source = ModelSource("code", type(module).__name__)
    names = None if labels is None else read_labels(labels)
    if isinstance(module, Backend):
        return _from_backend(module, source, preprocess, names, outputs)
    return classifier(module, source, preprocess, names, embedding, hidden, precision, outputs, output)


def classifier(
    network: nn.Module,
    source: ModelSource,
    preprocess: Preprocess,
    labels: Names,
    embedding: str | None,
    hidden: str | None,
    precision: str,
    outputs: Outputs | None,
    output: str | int | None,
) -> Model:
    """Run `network` on a probe to learn its classes and layers. Classes without labels go by number."""
    weight = first_weight(network)
    inputs = preprocess.normalise(preprocess.probe_images()).to(weight)
    try:
        probe = OutputProbe(network, inputs)
    except Exception as error:
        raise ToposentryError(
            f"the model failed on images of shape {tuple(inputs.shape[1:])} ({first_line(error)}); "
            "check size, and give mean and std one value per channel"
        ) from error
    found = probe.output_format(
        outputs, output, labels=len(labels or ()), is_checkpoint=source.kind != "code"
    )
    layers, chosen = (
        find_layers(network, inputs, embedding, hidden),
        choose_precision(precision, weight.device),
    )
    recipe = ModelRecipe(
        source, preprocess, layers, (), None, chosen, found.probabilities, output=found.output
    )
    return _with_labels(Model(network, recipe), labels)


def _from_backend(
    backend: Backend, source: ModelSource, preprocess: Preprocess, labels: Names, outputs: Outputs | None
) -> Model:
    """A backend's layers cannot be inspected, so the meaning of its output must be stated."""
    if outputs is None:
        raise ToposentryError(
            f"cannot tell what {source.name} returns; give outputs='logits' or 'probabilities'"
        )
    refuse_unsupported(outputs, is_stated=True)
    recipe = ModelRecipe(source, preprocess, Layers("", ""), (), None, "float32", outputs == "probabilities")
    if recipe.probabilities:
        check_probabilities(backend.run(preprocess.probe_images(), PassRequest(recipe))["output"])
    return _with_labels(Model(backend, recipe), labels)


@torch.no_grad()
def _with_labels(model: Model, labels: Names) -> Model:
    """This runs the model, so a layer that was named wrongly fails here and not at the first real image."""
    classes = model(model.preprocess.probe_images()).logits.shape[1]
    if labels is not None and len(labels) != classes:
        raise ToposentryError(
            f"got {len(labels)} labels for a model with {classes} classes; give one per class, in its order"
        )
    labels = labels or tuple(map(str, range(classes)))
    return Model(model.backend, replace(model.recipe, labels=labels, is_settled=True))
