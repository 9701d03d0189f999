"""Loading a model from a Hugging Face id, a folder, an exported file or the name of a function."""

import importlib
import os
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import torch
from torch import nn

from toposentry.compute.hardware import choose_device, choose_precision
from toposentry.errors import ToposentryError
from toposentry.files import PathLike
from toposentry.importing import import_named
from toposentry.models.backends.exported.files import SUFFIXES, open_graph
from toposentry.models.backends.layers import find_layers
from toposentry.models.backends.pytorch import TorchBackend, first_weight
from toposentry.models.backends.sharing import shallow_copy
from toposentry.models.labels import Labels, read_labels
from toposentry.models.loaders.checkpoints import Checkpoint, Library, find_checkpoint
from toposentry.models.model import Model
from toposentry.models.outputs import OutputFormat, Outputs
from toposentry.models.quantising import with_precision_choice
from toposentry.models.recipe import ModelRecipe, ModelSource
from toposentry.models.settling import Stated, settle
from toposentry.models.thresholds import Threshold
from toposentry.models.wrapping import (
    Wrappable,
    as_runnable,
    wrap,
    wrap_network,
)

DEFAULT_TEMPLATE = "a photo of a {}"
_FUNCTION_NAME = re.compile(r"[\w.]+:\w+")


def load_model(
    name: PathLike,
    *,
    labels: Labels | None = None,
    default_labels: Labels | None = None,
    template: str | None = None,
    revision: str | None = None,
    device: str | torch.device = "auto",
    precision: str = "auto",
    outputs: Outputs | None = None,
    output: str | int | None = None,
    threshold: Threshold | None = None,
    embedding: str | None = None,
    hidden: str | None = None,
    **preprocessing: Any,
) -> Model:
    """Load an open_clip, timm or transformers checkpoint or an exported file, or build a model by a function.

    An option that does not apply to the loaded model, such as `template` for a classifier, is an error. Code
    in a checkpoint or an exported file is never run.

    Args:
        name: A Hugging Face id such as `timm/resnet18.a1_in1k`, a checkpoint's folder, an `.onnx` or `.pt2`
            file, or `package.module:function`. The function takes no arguments, and returns a `Model` or
            anything that `wrap` takes.
        labels: The class names, as a list, a mapping, or the path of a text, JSON or CSV file. A zero-shot
            model such as CLIP classifies by them, and without them gives only its embedding. For a classifier
            they replace its own names.
        default_labels: The class names for a zero-shot model that is given no `labels`. Other models ignore
            them.
        template: A zero-shot model's prompt, in which each class name replaces `{}`. The default is `"a photo
            of a {}"`.
        revision: The branch, tag or commit of a model on the Hub.
        device: A PyTorch device, or `"auto"` for CUDA if it is available. With `"auto"`, a `Model` that a
            function returns stays on its device. An ONNX file runs on the CPU.
        precision: `"float32"`, `"bfloat16"`, or `"auto"` for bfloat16 only where the hardware supports it. On
            an x86 processor, `"auto"` also lets `Model.embed_views` run in int8.
        outputs: What the model returns, as for `wrap`. With `"embedding"`, a classifier checkpoint gives the
            input of its head.
        output: The key or index of that output, if the model returns several tensors.
        threshold: The thresholds of a multi-label model, as for `wrap`.
        embedding: The name of the layer that gives a classifier's embedding, as for `wrap`.
        hidden: The name of the layer that gives the hidden features, as for `wrap`.
        **preprocessing: The preprocessing arguments of `wrap`, for an exported file or a function that
            returns no `Model`. `mean` and `std` are then required, and so is `size` unless the file declares
            it.

    Returns:
        The model, with its preprocessing and labels.

    Example:
        >>> model = load_model("toposentry.demo.digits:trained_model")
        >>> model(torch.rand(5, 1, 32, 32)).logits.shape
        torch.Size([5, 10])
    """
    names = None if labels is None else read_labels(labels, allow_one=outputs == "multi-label")
    stated = Stated(names, outputs, output, threshold, embedding, hidden)
    source, target = parse_source(name, revision), choose_device(device)
    choose_precision(precision, target)
    if source.kind in ("code", "file"):
        what = "a model made by a function" if source.kind == "code" else "an exported model"
        _refuse_options(what, template=template, revision=revision)
        built, options = build_source(source, target), vars(stated) | preprocessing
        if isinstance(built, Model):
            _refuse_options("a model that is already wrapped", **options)
            built = model_to_device(built, device)
        else:
            built = wrap(built, precision=precision, **options)
        recipe = replace(built.recipe, source=source)
        if precision != "auto" and isinstance(built.backend, TorchBackend):
            recipe = replace(recipe, precision=choose_precision(precision, target))
        if source.kind == "file":
            _check_file_options(built, device, precision)
        model = Model(built.backend, recipe, built.class_vectors)
        return model if precision == "auto" else with_precision_choice(model, precision)

    _refuse_options("a checkpoint, which brings its own preprocessing", **preprocessing)
    checkpoint = find_checkpoint(source)
    if checkpoint.is_zero_shot:
        _refuse_options("a zero-shot model", embedding=embedding, output=output)
        if names is None and default_labels and outputs != "embedding":
            stated = replace(stated, labels=read_labels(default_labels))
        model = _load_zero_shot(checkpoint, stated, template, target, precision)
    else:
        _refuse_options("a classifier", template=template)
        network = load_network(checkpoint, target)
        preprocess, own_names = library_loader(checkpoint.library).describe(checkpoint, network)
        if names is None and outputs != "embedding":
            stated = replace(stated, labels=own_names)
        model = wrap_network(network, checkpoint.source, preprocess, stated, precision)
    return with_precision_choice(model, precision)


def _check_file_options(model: Model, device: str | torch.device, precision: str) -> None:
    """Raise an error if the user asked for a device or a precision that an exported `model` cannot follow."""
    if device != "auto" and model.device.type != choose_device(device).type:
        raise ToposentryError(
            f"an ONNX file runs on the CPU, not on {device}; leave device out, or wrap a function that calls "
            "your own session"
        )
    if precision != "auto" and choose_precision(precision, model.device) != "float32":
        raise ToposentryError("an exported model computes in its own dtypes; leave precision out")


def model_to_device(model: Model, device: str | torch.device) -> Model:
    """Move `model` if the user named a device and it is a PyTorch module. Otherwise leave it in place."""
    if device == "auto" or not isinstance(model.backend, TorchBackend):
        return model
    return Model(_to_device(model.network, choose_device(device)), model.recipe, model.class_vectors)


def _to_device(network: nn.Module, device: torch.device) -> nn.Module:
    """Return `network` on `device`. Only a copy leaves a GPU, as a service may be using the original."""
    current = first_weight(network).device
    return (network if current.type == "cpu" or current == device else shallow_copy(network)).to(device)


def parse_source(name: PathLike, revision: str | None) -> ModelSource:
    """Decide whether `name` is a folder, an exported file, a function or a Hugging Face id."""
    if not isinstance(name, str | os.PathLike):
        raise ToposentryError(f"cannot load a {type(name).__name__}; give a name, or use toposentry.wrap")
    text, path = os.fspath(name), Path(name).expanduser()
    if path.is_dir():
        return ModelSource("folder", str(path.resolve()))
    if _FUNCTION_NAME.fullmatch(text):
        return ModelSource("code", text)
    if path.suffix.lower() in SUFFIXES:
        # A link to the file is kept, because in the Hugging Face cache only the link has the suffix.
        return ModelSource("file", str(path.parent.resolve() / path.name))
    if path.is_file():
        raise ToposentryError(
            f"the model {text} is a file, but no .onnx or .pt2; give its folder, or package.module:function"
        )
    return ModelSource("hub", text.removeprefix("hf-hub:"), revision)


def _refuse_options(what: str, **options: object) -> None:
    """Raise an error if any of the `options` is set, because none applies to `what`."""
    if given := [name for name, value in options.items() if value is not None]:
        raise ToposentryError(f"{', '.join(given)} cannot be set for {what}; leave that out")


def build_source(source: ModelSource, device: torch.device) -> Model | Wrappable:
    """Read an exported file, or call `package.module:function`. All but a `Model` is then put on `device`."""
    if source.kind == "file":
        return open_graph(Path(source.name), device)
    if isinstance(built := import_named(source.name, "a model"), Model):
        return built
    try:
        network = as_runnable(built, device)
    except ToposentryError as error:
        raise ToposentryError(f"{source.name} returned a {type(built).__name__}: {error}") from error
    return _to_device(network, device) if isinstance(network, nn.Module) else network


def load_network(
    checkpoint: Checkpoint, device: torch.device, size: tuple[int, int] | None = None
) -> nn.Module:
    """Return a checkpoint's classifier, or a zero-shot checkpoint's image tower, on `device`.

    A timm checkpoint is prepared for inputs of `size`, if that is given.
    """
    loader = library_loader(checkpoint.library)
    if checkpoint.is_zero_shot:
        return cast(nn.Module, loader.load_image_tower(checkpoint).to(device))
    options = {"size": size} if checkpoint.library == "timm" else {}
    return cast(nn.Module, loader.load_network(checkpoint, **options).to(device))


def library_loader(library: Library) -> ModuleType:
    """Import the loader module for `library`. Each takes seconds to import, so none is imported early.

    A module for classifiers has `load_network` and `describe`. One for zero-shot models has a class
    `ZeroShot`, and `load_image_tower`.
    """
    return importlib.import_module(f"toposentry.models.loaders.{library}_models")


def _load_zero_shot(
    checkpoint: Checkpoint, stated: Stated, template: str | None, device: torch.device, precision: str
) -> Model:
    """Load an image-text model. One prompt per class name, if there are any, makes it a classifier."""
    kind = stated.outputs or ("embedding" if stated.labels is None and template is None else "logits")
    if kind == "probabilities":
        raise ToposentryError("a zero-shot model gives logits, not probabilities; leave outputs out")
    if kind == "embedding":
        _refuse_options("a model that gives only an embedding", labels=stated.labels, template=template)
    elif stated.labels is None:
        raise ToposentryError(
            f"'{checkpoint.source.name}' is a zero-shot model and needs class names; "
            "give --labels FILE with one a line, or labels=[...] in Python"
        )
    elif "{}" not in (template := template or DEFAULT_TEMPLATE):
        raise ToposentryError(f"the template '{template}' has no {{}}; put one where the class name goes")
    clip = library_loader(checkpoint.library).ZeroShot(checkpoint)
    if kind == "multi-label" and not clip.logit_bias:
        raise ToposentryError(
            f"the logits of '{checkpoint.source.name}' only rank the labels, so no threshold applies; "
            "leave outputs out, or use SigLIP, which has a sigmoid for each label"
        )
    preprocess, network, vectors = clip.preprocess(), clip.network.to(device), None
    layers = find_layers(network, preprocess.probe_images().to(device), "", stated.hidden)
    recipe = ModelRecipe(
        checkpoint.source, preprocess, layers, (), template, choose_precision(precision, device)
    )
    if template and stated.labels:
        vectors = clip.class_vectors([template.replace("{}", label) for label in stated.labels], device)
        recipe = replace(recipe, logit_bias=clip.logit_bias)
    return settle(Model(network, recipe, vectors), OutputFormat(kind, is_raw=True), stated)
