"""A user's own classifier."""

import operator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from toposentry.errors import ToposentryError, first_line
from toposentry.models.hardware import choose_precision
from toposentry.models.labels import Labels, read_labels
from toposentry.models.layers import find_layers
from toposentry.models.model import Model, first_weight, probe_images
from toposentry.models.outputs import Outputs, Trial, check_outputs_kind
from toposentry.models.preprocess import Interpolation, Preprocess, ResizeMode
from toposentry.models.recipe import ModelRecipe, Source


def wrap(
    module: nn.Module,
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
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ToposentryError(f"cannot read the layers of a {type(module).__name__}; give a torch.nn.Module")
    try:
        sides = [operator.index(side) for side in np.ravel(size)]
        means, stds = ([float(value) for value in np.ravel(values)] for values in (mean, std))
    except (TypeError, ValueError) as error:
        raise ToposentryError("give whole numbers for size, and numbers for mean and std") from error
    if len(sides) not in (1, 2):
        raise ToposentryError(f"size is {size}; give one side, or height and width")
    convolution = next((layer for layer in module.modules() if isinstance(layer, nn.Conv2d)), None)
    if len(means) == len(stds) == 1 and convolution is not None and convolution.in_channels == 3:
        means, stds = means * 3, stds * 3
    preprocess = Preprocess(
        (sides[0], sides[-1]),
        tuple(means),
        tuple(stds),
        interpolation,
        resize_mode,
        crop_fraction,
    )
    source = Source("code", type(module).__name__)
    names = None if labels is None else read_labels(labels)
    return classifier(module, source, preprocess, names, embedding, hidden, precision, outputs, output)


def classifier(
    network: nn.Module,
    source: Source,
    preprocess: Preprocess,
    labels: tuple[str, ...] | None,
    embedding: str | None,
    hidden: str | None,
    precision: str,
    outputs: Outputs | None,
    output: str | int | None,
) -> Model:
    """Run `network` on a probe to learn its classes and layers. Classes without labels go by number."""
    weight, probe = first_weight(network), probe_images(preprocess)
    inputs = preprocess.normalise(probe).to(weight)
    try:
        trial = Trial(network, inputs)
    except Exception as error:
        raise ToposentryError(
            f"the model failed on images of shape {tuple(inputs.shape[1:])} ({first_line(error)}); "
            "check size, and give mean and std one value a channel"
        ) from error
    reading = trial.reading(outputs, output, labels=len(labels or ()), is_checkpoint=source.kind != "code")
    classes = reading.classes
    if labels is not None and len(labels) != classes:
        raise ToposentryError(
            f"got {len(labels)} labels for a model with {classes} classes; give one a class, in its order"
        )
    recipe = ModelRecipe(
        source,
        preprocess,
        find_layers(network, inputs, embedding, hidden),
        labels or tuple(map(str, range(classes))),
        None,
        choose_precision(precision, weight.device),
        reading.probabilities,
        output=reading.output,
        is_settled=True,
    )
    model = Model(network, recipe)
    with torch.no_grad():
        model(probe)  # A layer that was named wrongly fails here, rather than at the first real image.
    return model
