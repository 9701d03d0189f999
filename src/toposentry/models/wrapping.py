"""Wrapping a user's own classifier as a `Model`."""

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
from toposentry.models.outputs import OutputProbe, Outputs, check_outputs_kind, check_probabilities
from toposentry.models.preprocess import Interpolation, Preprocess, ResizeMode
from toposentry.models.recipe import Layers, ModelRecipe, ModelSource

ClassNames = tuple[str, ...] | None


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
    """Wrap a classifier that takes normalised images of shape (N, C, H, W).

    The module stays on its device, and is not changed. For an ordinary classifier, leave out `outputs` and
    `output`. If one of them is needed, the error says so.

    Args:
        module: A `torch.nn.Module`, or a `Backend` for any other kind of model. A backend needs `outputs`,
            and does not use `output`, `embedding`, `hidden` or `precision`.
        size: The input size, as one side or as (height, width).
        mean: The mean that is subtracted from pixels in [0, 1], with one value per channel. Give 0 if the
            module takes such pixels as they are.
        std: The standard deviation that they are then divided by, with one value per channel. Give 1 if the
            module takes such pixels as they are.
        outputs: Whether the module returns `"logits"` or `"probabilities"`.
        output: The key or index of the class scores, if the module returns several tensors.
        embedding: The layer that gives the embedding, by its name in `module.named_modules()`. The default is
            the input of the last Linear or Conv2d layer.
        hidden: The layer whose pooled activations are returned as `Features.hidden`. The default is a third
            of the way into the network.
        labels: The class names, as a list, a mapping, or the path of a text, JSON or CSV file. By default the
            classes are named by their indices.
        interpolation: The filter that resizes images, `"bilinear"` or `"bicubic"`.
        resize_mode: `"crop"` keeps an image's aspect ratio and crops its centre. `"squash"` stretches it.
        crop_fraction: The fraction of each resized side that the centre crop keeps, such as 0.875.
        precision: `"float32"`, `"bfloat16"`, or `"auto"` for bfloat16 only where the hardware supports it.

    Returns:
        The wrapped model, which takes images of any size as uint8 or as floats in [0, 1].

    Example:
        >>> network = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
        >>> model = wrap(network, size=8, mean=0.5, std=0.25, labels=["cat", "dog"])
        >>> model(torch.rand(5, 1, 20, 30)).logits.shape
        torch.Size([5, 2])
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
    return wrap_classifier(module, source, preprocess, names, embedding, hidden, precision, outputs, output)


def wrap_classifier(
    network: nn.Module,
    source: ModelSource,
    preprocess: Preprocess,
    labels: ClassNames,
    embedding: str | None,
    hidden: str | None,
    precision: str,
    outputs: Outputs | None,
    output: str | int | None,
) -> Model:
    """Run `network` on two test images to find its class scores and layers, and return it as a `Model`."""
    weight = first_weight(network)
    inputs = preprocess.normalise(preprocess.probe_images()).to(weight)
    try:
        probe = OutputProbe(network, inputs)
    except Exception as error:
        raise ToposentryError(
            f"the model failed on images of shape {tuple(inputs.shape[1:])} ({first_line(error)}); "
            "check size, and give mean and std one value per channel"
        ) from error
    key, are_probabilities = probe.output_format(outputs, output, len(labels or ()), source)
    layers = find_layers(network, inputs, embedding, hidden)
    chosen = choose_precision(precision, weight.device)
    recipe = ModelRecipe(source, preprocess, layers, (), None, chosen, are_probabilities, output=key)
    return _with_labels(Model(network, recipe), labels)


def _from_backend(
    backend: Backend, source: ModelSource, preprocess: Preprocess, labels: ClassNames, outputs: Outputs | None
) -> Model:
    """Wrap a backend. Its layers cannot be inspected, so `outputs` must say what it returns."""
    if outputs is None:
        raise ToposentryError(
            f"cannot tell what {source.name} returns; give outputs='logits' or 'probabilities'"
        )
    recipe = ModelRecipe(source, preprocess, Layers("", ""), (), None, "float32", outputs == "probabilities")
    if recipe.probabilities:
        check_probabilities(backend.run(preprocess.probe_images(), PassRequest(recipe))["output"])
    return _with_labels(Model(backend, recipe), labels)


@torch.no_grad()
def _with_labels(model: Model, labels: ClassNames) -> Model:
    """Return `model` with one name per class, using the indices if `labels` is None.

    This runs the model, so a wrong layer name fails here and not at the first real image.
    """
    classes = model(model.preprocess.probe_images()).logits.shape[1]
    if labels is not None and len(labels) != classes:
        raise ToposentryError(
            f"got {len(labels)} labels for a model with {classes} classes; give one per class, in its order"
        )
    labels = labels or tuple(map(str, range(classes)))
    return Model(model.backend, replace(model.recipe, labels=labels, is_settled=True))
