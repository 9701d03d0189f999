"""Wrapping a user's own model as a `Model`."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.export import ExportedProgram

from toposentry.compute.hardware import choose_precision
from toposentry.errors import ToposentryError
from toposentry.models.backends.batching import probe_failure
from toposentry.models.backends.callables import CallableBackend
from toposentry.models.backends.exported.backend import GraphBackend, GraphTrial
from toposentry.models.backends.exported.graph import Graph
from toposentry.models.backends.exported.pt2_graph import is_program, program_graph
from toposentry.models.backends.exported.structure import Structure
from toposentry.models.backends.layers import find_layers
from toposentry.models.backends.protocol import Backend
from toposentry.models.backends.pytorch import first_weight
from toposentry.models.labels import Labels, read_labels
from toposentry.models.model import Model
from toposentry.models.outputs import OutputFormat, OutputProbe, Outputs, is_headless, unknown_outputs
from toposentry.models.preprocess import Interpolation, Preprocess, ResizeMode
from toposentry.models.quantising import with_precision_choice
from toposentry.models.recipe import Layers, ModelRecipe, ModelSource
from toposentry.models.settling import Stated, settle
from toposentry.models.thresholds import Threshold

# These are the things that `wrap` takes as a model.
Wrappable = nn.Module | ExportedProgram | Callable[[Tensor], Any] | Backend | Graph


def wrap(
    module: Wrappable,
    *,
    size: int | tuple[int, int] | None = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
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
        module: A `torch.nn.Module`, a `torch.export` program, any other callable, or a `Backend`. A callable
            gets a float32 tensor on the CPU, which `np.asarray` accepts. It returns a tensor, an array or a
            list, or several in a tuple or a dict. A backend needs `outputs`, and does not use `output`,
            `embedding` or `hidden`.
        size: The input size, as one side or as (height, width). Only an exported program may leave it out.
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
            the input of the last Linear or Conv2d layer. For a callable it is a key or index of the result.
        hidden: The layer whose pooled activations are returned as `Features.hidden`. The default is a third
            of the way into the network. For a callable it is a key or index of the result.
        labels: The class names, as a list, a mapping, or the path of a text, JSON or CSV file. By default the
            classes are named by their indices.
        interpolation: The filter that resizes images, `"bilinear"` or `"bicubic"`.
        resize_mode: `"crop"` keeps an image's aspect ratio and crops its centre. `"squash"` stretches it.
        crop_fraction: The fraction of each resized side that the centre crop keeps, such as 0.875.
        precision: `"float32"`, `"bfloat16"`, or `"auto"` for bfloat16 only where the hardware supports it.
            On an x86 processor, `"auto"` also lets `Model.embed_views` run in int8. Only a `torch.nn.Module`
            uses this argument. Any other model computes in its own dtypes.

    Returns:
        The wrapped model, which takes images of any size as uint8 or as floats in [0, 1].

    Example:
        >>> network = nn.Sequential(nn.Flatten(), nn.Linear(64, 2))
        >>> model = wrap(network, size=8, mean=0.5, std=0.25, labels=["cat", "dog"])
        >>> model(torch.rand(5, 1, 20, 30)).logits.shape
        torch.Size([5, 2])
    """
    names = None if labels is None else read_labels(labels, allow_one=outputs == "multi-label")
    stated = Stated(names, outputs, output, threshold, embedding, hidden)
    network = as_runnable(module)
    source = ModelSource("code", getattr(module, "__name__", type(module).__name__))
    sides, means, stds = _read_inputs(network, size, mean, std)
    preprocess = Preprocess((sides[0], sides[-1]), means, stds, interpolation, resize_mode, crop_fraction)
    if isinstance(network, nn.Module):
        return with_precision_choice(wrap_network(network, source, preprocess, stated, precision), precision)
    choose_precision(precision, torch.device("cpu"))
    if isinstance(network, Backend):
        if outputs is None:
            raise unknown_outputs(f"the outputs of {source.name}")
        backend, layers, found = network, Layers("", ""), OutputFormat(outputs)
    elif isinstance(network, Graph):
        backend, layers, found = _inspect_graph(network, source, preprocess, stated)
    else:
        layers = Layers(*("" if key is None else str(key) for key in (embedding, hidden)))
        backend = CallableBackend(network, inputs := _probe_inputs(preprocess), layers)
        found = backend.output_probe(inputs).output_format(outputs, output, len(stated.labels or ()), source)
    model = Model(backend, ModelRecipe(source, preprocess, layers, (), None, "float32"))
    return with_precision_choice(settle(model, found, stated), precision)


def as_runnable(
    model: object, device: torch.device | None = None
) -> Callable[[Tensor], Any] | Backend | Graph:
    """Return `model`, or its graph on `device` if it is an exported program. Refuse what is no model."""
    if is_program(model):
        return program_graph(model, device)
    if isinstance(model, Model):
        raise ToposentryError("this model is wrapped already; use it as it is")
    if isinstance(model, Backend | Graph) or (callable(model) and not isinstance(model, type)):
        return model
    if type(model).__name__ == "InferenceSession":
        raise ToposentryError(
            "cannot read the graph of an InferenceSession; give the .onnx file's path to load_model, or wrap "
            "lambda images: session.run(None, {INPUT_NAME: images.numpy()})"
        )
    raise ToposentryError(
        f"cannot use a {type(model).__name__} as the model; give a torch.nn.Module, an exported program or a "
        "function, or give a name or a path to load_model"
    )


def backend_for(
    network: Callable[[Tensor], Any] | Backend | Graph, recipe: ModelRecipe
) -> Backend | nn.Module:
    """Return what runs `network` with the preprocessing and the layers of a saved `recipe`."""
    if isinstance(network, nn.Module | Backend):
        return network
    if isinstance(network, Graph):
        return GraphBackend(_try_graph(network, recipe.preprocess), recipe.layers)
    return CallableBackend(network, _probe_inputs(recipe.preprocess), recipe.layers)


def declared_size(network: object) -> tuple[int, int] | None:
    """Return the input height and width that an exported graph declares, or None if there are none."""
    height, width = network.input.size if isinstance(network, Graph) else (None, None)
    return (height, width) if height and width else None


def _read_inputs(
    network: object, size: int | tuple[int, int] | None, mean: ArrayLike | None, std: ArrayLike | None
) -> tuple[list[int], tuple[float, ...], tuple[float, ...]]:
    """Return the sides, the means and the standard deviations, completed by what `network` declares."""
    channels = None
    if isinstance(network, Graph):
        size, channels = declared_size(network) if size is None else size, network.input.channels
        if network.input.dtype == torch.uint8 and mean is None and std is None:
            mean, std = 0, 1
    elif isinstance(network, nn.Module):
        convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        channels = next((layer.in_channels for layer in convolutions), None)
    if size is None or mean is None or std is None:
        missing = [name for name, value in {"size": size, "mean": mean, "std": std}.items() if value is None]
        flags, arguments = (", ".join(map(form.format, missing)) for form in ("--{}", "{}="))
        raise ToposentryError(
            f"the model's preprocessing cannot be guessed; give {flags}, or {arguments} in Python"
        )
    try:
        sides = [operator.index(side) for side in np.ravel(size)]
        means, stds = ([float(value) for value in np.ravel(values)] for values in (mean, std))
    except (TypeError, ValueError) as error:
        raise ToposentryError("give whole numbers for size, and numbers for mean and std") from error
    if len(sides) not in (1, 2):
        raise ToposentryError(f"size is {size}; give one side, or height and width")
    repeats = 3 if len(means) == len(stds) == 1 and channels == 3 else 1
    return sides, tuple(means) * repeats, tuple(stds) * repeats


def wrap_network(
    network: nn.Module, source: ModelSource, preprocess: Preprocess, stated: Stated, precision: str
) -> Model:
    """Run `network` on two test images to find its output and its layers, and return it as a `Model`."""
    weight = first_weight(network)
    inputs = _probe_inputs(preprocess).to(weight)
    try:
        probe = OutputProbe(network, inputs)
    except Exception as error:
        raise probe_failure(inputs, error) from error
    found = probe.output_format(stated.outputs, stated.output, len(stated.labels or ()), source)
    # The output of a classifier checkpoint is no embedding, so there the input of its head is taken.
    is_output = found.kind == "embedding" and (source.kind == "code" or is_headless(network))
    layers = find_layers(network, inputs, stated.embedding or ("" if is_output else None), stated.hidden)
    recipe = ModelRecipe(source, preprocess, layers, (), None, choose_precision(precision, weight.device))
    return settle(Model(network, recipe), found, stated)


def _inspect_graph(
    graph: Graph, source: ModelSource, preprocess: Preprocess, stated: Stated
) -> tuple[Backend, Layers, OutputFormat]:
    """Run an exported graph on two test images, to find its output and its layers."""
    trial = _try_graph(graph, preprocess)
    found = trial.output_probe().output_format(
        stated.outputs, stated.output, len(stated.labels or ()), source
    )
    structure = Structure(graph, graph.outputs[found.name or ""])
    embedding = stated.embedding or ("" if found.kind == "embedding" else structure.embedding())
    layers = Layers(
        embedding, stated.hidden or structure.hidden(), trial.first_with_tokens(structure.token_candidates())
    )
    return GraphBackend(trial, layers), layers, found


def _try_graph(graph: Graph, preprocess: Preprocess) -> GraphTrial:
    graph.input.check(preprocess)
    return GraphTrial(graph, _probe_inputs(preprocess))


def _probe_inputs(preprocess: Preprocess) -> Tensor:
    return preprocess.normalise(preprocess.probe_images())
