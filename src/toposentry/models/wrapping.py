"""Wrapping a user's own model as a `Model`."""

import operator

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from toposentry.compute.hardware import choose_precision
from toposentry.errors import ToposentryError, first_line
from toposentry.models.backends.layers import find_layers
from toposentry.models.backends.protocol import Backend
from toposentry.models.backends.pytorch import first_weight
from toposentry.models.labels import Labels, read_labels
from toposentry.models.model import Model
from toposentry.models.outputs import OutputFormat, OutputProbe, Outputs, is_headless, unknown_outputs
from toposentry.models.preprocess import Interpolation, Preprocess, ResizeMode
from toposentry.models.recipe import Layers, ModelRecipe, ModelSource
from toposentry.models.settling import Stated, settle
from toposentry.models.thresholds import Threshold


def wrap(
    module: nn.Module | Backend,
    *,
    size: int | tuple[int, int],
    mean: ArrayLike,
    std: ArrayLike,
    outputs: Outputs | None = None,
    output: str | int | None = None,
    threshold: Threshold | None = None,
    embedding: str | None = None,
    hidden: str | None = None,
    labels: Labels | None = None,
    interpolation: Interpolation = "bilinear",
    resize_mode: ResizeMode = "crop",
    crop_fraction: float = 1.0,
    precision: str = "auto",
) -> Model:
    """Wrap a model that takes normalised images of shape (N, C, H, W).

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
        outputs: What the module returns. `"logits"` and `"probabilities"` mean that it chooses one class.
            `"multi-label"` means a logit or a sigmoid for each label, and `"embedding"` a vector of features.
        output: The key or index of that output, if the module returns several tensors.
        threshold: The probability from which your service takes a label to be on, for a multi-label model or
            a single sigmoid. Give one number, one per label, or a mapping from some labels. The default is
            0.5. For an embedding model it is the cosine similarity below which `attack` has succeeded, by
            default 0.8.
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
    stated = Stated(
        None if labels is None else read_labels(labels), outputs, output, threshold, embedding, hidden
    )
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
    if isinstance(module, Backend):
        return _from_backend(module, source, preprocess, stated)
    return wrap_network(module, source, preprocess, stated, precision)


def wrap_network(
    network: nn.Module, source: ModelSource, preprocess: Preprocess, stated: Stated, precision: str
) -> Model:
    """Run `network` on two test images to find its output and its layers, and return it as a `Model`."""
    weight = first_weight(network)
    inputs = preprocess.normalise(preprocess.probe_images()).to(weight)
    try:
        probe = OutputProbe(network, inputs)
    except Exception as error:
        raise ToposentryError(
            f"the model failed on images of shape {tuple(inputs.shape[1:])} ({first_line(error)}); "
            "check size, and give mean and std one value per channel"
        ) from error
    found = probe.output_format(stated.outputs, stated.output, len(stated.labels or ()), source)
    # The output of a classifier checkpoint is no embedding, so there the input of its head is taken.
    is_output = found.kind == "embedding" and (source.kind == "code" or is_headless(network))
    layers = find_layers(network, inputs, stated.embedding or ("" if is_output else None), stated.hidden)
    recipe = ModelRecipe(source, preprocess, layers, (), None, choose_precision(precision, weight.device))
    return settle(Model(network, recipe), found, stated)


def _from_backend(backend: Backend, source: ModelSource, preprocess: Preprocess, stated: Stated) -> Model:
    """Wrap a backend. Its layers cannot be inspected, so `outputs` must say what it returns."""
    if stated.outputs is None:
        raise unknown_outputs(f"the outputs of {source.name}")
    recipe = ModelRecipe(source, preprocess, Layers("", ""), (), None, "float32")
    return settle(Model(backend, recipe), OutputFormat(stated.outputs), stated)
