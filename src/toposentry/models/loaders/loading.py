"""From a name to a model."""

import importlib
import os
import re
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from toposentry.compute.hardware import choose_device, choose_precision
from toposentry.errors import ToposentryError
from toposentry.files import PathLike
from toposentry.importing import import_named
from toposentry.models.backends.fast_cpu.backend import CheckpointBackend
from toposentry.models.backends.layers import find_layers
from toposentry.models.backends.protocol import Backend
from toposentry.models.backends.pytorch import TorchBackend, first_weight
from toposentry.models.backends.sharing import shallow_copy
from toposentry.models.labels import Labels, read_labels
from toposentry.models.loaders.checkpoints import Checkpoint, find_checkpoint
from toposentry.models.model import Model
from toposentry.models.outputs import Outputs, check_outputs_kind
from toposentry.models.recipe import ModelRecipe, ModelSource
from toposentry.models.wrapping import classifier, wrap

if TYPE_CHECKING:
    from toposentry.models.loaders.open_clip_models import OpenClip
    from toposentry.models.loaders.transformers_models import TransformersTowers

DEFAULT_TEMPLATE = "a photo of a {}"
_MAX_INT8_ERROR = 0.1
_FUNCTION = re.compile(r"[\w.]+:\w+")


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
    embedding: str | None = None,
    hidden: str | None = None,
    **preprocessing: Any,
) -> Model:
    """Load a checkpoint by Hugging Face id or folder, or call `package.module:function`.

    A zero-shot model needs `labels`, a list or a file with one a line; each replaces the `{}` in `template`.
    `default_labels` serve a zero-shot model that was given no `labels`, and other models ignore them.
    The function returns a wrapped model, or a plain module that then needs `wrap`'s size, mean and std.
    `outputs` and `output` say what a classifier returns, as they do for `wrap`.
    """
    check_outputs_kind(outputs)
    source, target = _parse(name, revision), choose_device(device)
    choose_precision(precision, target)
    names = None if labels is None else read_labels(labels)
    if source.kind == "code":
        made = _call(source.name)
        options = {"labels": names, "embedding": embedding, "hidden": hidden, **preprocessing}
        options |= {"outputs": outputs, "output": output}
        _refuse("a model made by a function", template=template, revision=revision)
        if isinstance(made, Model):
            _refuse("a model that is already wrapped", **options)
            made = _moved_model(made, device)
            chosen = made.recipe.precision if precision == "auto" else choose_precision(precision, target)
        elif not {"size", "mean", "std"} <= preprocessing.keys():
            raise ToposentryError(
                f"{name} returns a plain module, whose preprocessing cannot be guessed; "
                "give --size, --mean and --std, or return toposentry.wrap(module, ...)"
            )
        else:
            made = wrap(made.to(target), precision=precision, **options)
            chosen = made.recipe.precision
        return Model(made.backend, replace(made.recipe, source=source, precision=chosen), made.class_vectors)

    _refuse("a checkpoint, which brings its own preprocessing", **preprocessing)
    checkpoint = find_checkpoint(source)
    if checkpoint.is_zero_shot:
        _refuse("a zero-shot model", embedding=embedding, outputs=outputs, output=output)
        names = read_labels(default_labels) if names is None and default_labels else names
        model = _zero_shot(checkpoint, names, template or DEFAULT_TEMPLATE, hidden, target, precision)
    else:
        _refuse("a classifier", template=template)
        network = _network(checkpoint, target)
        preprocess, own_names = _classifiers(checkpoint).describe(checkpoint, network)
        names = names or own_names
        model = classifier(
            network, checkpoint.source, preprocess, names, embedding, hidden, precision, outputs, output
        )
    return _with_int8_views(model) if precision == "auto" else model


@torch.no_grad()
def _with_int8_views(model: Model) -> Model:
    """Where the processor has the instructions, and the rounding moves an embedding far less than a view."""
    is_fast = isinstance(model.backend, CheckpointBackend) and model.backend.has_fast_operators
    if not is_fast or model.recipe.precision != "bfloat16":
        return model
    faster = Model(model.backend, replace(model.recipe, int8_views=True), model.class_vectors)
    probe = model.preprocess.probe_images()
    error = (faster.embed_views(probe).embedding - model(probe).embedding).norm(dim=1).mean()
    return faster if error <= _MAX_INT8_ERROR else model


def restore_model(
    recipe: ModelRecipe,
    class_vectors: Tensor | None,
    given: Model | Backend | nn.Module | PathLike | None,
    device: str | torch.device,
) -> Model:
    """The model of a saved recipe, or the `given` one in its place. Only a given name is ever imported.

    A wrapped model keeps its own recipe, for the caller to compare. Anything else takes the saved one.
    """
    if isinstance(given, str | os.PathLike) or given is None:
        source = recipe.source if given is None else _parse(given, None)
        if source.kind == "code" and given is None:
            raise ToposentryError(
                f"this sentry was fitted on your own code ({source.name}), which a file never imports; "
                "give that model again with --model, or model= in Python"
            )
        target = choose_device(device)
        if source.kind == "code":
            given = _call(source.name)
            given = _moved_model(given, device) if isinstance(given, Model) else _moved(given, target)
        elif source.kind == "folder" and not Path(source.name).is_dir():
            raise ToposentryError(
                f"the model's folder {source.name} is gone; give its new place with --model"
            )
        else:
            # The fitted model, named again, keeps its pinned revision.
            is_fitted = (source.kind, source.name) == (recipe.source.kind, recipe.source.name)
            network = _network(find_checkpoint(recipe.source if is_fitted else source), target)
            return Model(network, recipe, class_vectors)
    if isinstance(given, Model):
        return given
    if not isinstance(given, nn.Module | Backend):
        raise ToposentryError(f"cannot use a {type(given).__name__} as the model; give a module or a name")
    if (
        recipe.source.kind != "code"
        and isinstance(given, nn.Module)
        and given.__module__.startswith("open_clip.")
    ):
        from toposentry.models.loaders.open_clip_models import as_loaded

        given = as_loaded(given)
    return Model(given, recipe, class_vectors)


def _moved_model(model: Model, device: str | torch.device) -> Model:
    """A wrapped model stays where it is, unless the user names a device and it is a PyTorch module."""
    if device == "auto" or not isinstance(model.backend, TorchBackend):
        return model
    return Model(_moved(model.network, choose_device(device)), model.recipe, model.class_vectors)


def _moved(network: nn.Module, device: torch.device) -> nn.Module:
    """A function may return the network that its service runs, so only a copy ever leaves a GPU."""
    here = first_weight(network).device
    return (network if here.type == "cpu" or here == device else shallow_copy(network)).to(device)


def _parse(name: PathLike, revision: str | None) -> ModelSource:
    if not isinstance(name, str | os.PathLike):
        raise ToposentryError(f"cannot load a {type(name).__name__}; give a name, or use toposentry.wrap")
    text, path = os.fspath(name), Path(name).expanduser()
    if path.is_dir():
        return ModelSource("folder", str(path.resolve()))
    if _FUNCTION.fullmatch(text):
        return ModelSource("code", text)
    if path.is_file():
        raise ToposentryError(f"the model {text} is a file; give its folder, or package.module:function")
    return ModelSource("hub", text.removeprefix("hf-hub:"), revision)


def _refuse(what: str, **options: object) -> None:
    if given := [name for name, value in options.items() if value is not None]:
        raise ToposentryError(f"{', '.join(given)} cannot be set for {what}; leave that out")


def _call(name: str) -> Model | nn.Module:
    if not isinstance(made := import_named(name, "a model"), Model | nn.Module):
        raise ToposentryError(f"{name} returned a {type(made).__name__}; make it return a torch.nn.Module")
    return made


def _network(checkpoint: Checkpoint, device: torch.device) -> nn.Module:
    if checkpoint.is_zero_shot:
        return _towers(checkpoint).network.to(device)
    network: nn.Module = _classifiers(checkpoint).load_network(checkpoint)
    return network.to(device)


def _classifiers(checkpoint: Checkpoint) -> ModuleType:
    """The module for the checkpoint's library. Each takes seconds to import, so only that one is."""
    return importlib.import_module(f"toposentry.models.loaders.{checkpoint.library}_models")


def _towers(checkpoint: Checkpoint) -> OpenClip | TransformersTowers:
    if checkpoint.library == "open_clip":
        from toposentry.models.loaders.open_clip_models import OpenClip

        return OpenClip(checkpoint)
    from toposentry.models.loaders.transformers_models import TransformersTowers

    return TransformersTowers(checkpoint)


def _zero_shot(
    checkpoint: Checkpoint,
    labels: tuple[str, ...] | None,
    template: str,
    hidden: str | None,
    device: torch.device,
    precision: str,
) -> Model:
    if labels is None:
        raise ToposentryError(
            f"'{checkpoint.source.name}' is a zero-shot model and needs class names; "
            "give --labels FILE with one a line, or labels=[...] in Python"
        )
    if "{}" not in template:
        raise ToposentryError(f"the template '{template}' has no {{}}; put one where the class name goes")
    clip = _towers(checkpoint)
    preprocess, network = clip.preprocess(), clip.network.to(device)
    layers = find_layers(network, preprocess.probe_images().to(device), "", hidden)
    chosen = choose_precision(precision, device)
    recipe = ModelRecipe(
        checkpoint.source,
        preprocess,
        layers,
        labels,
        template,
        chosen,
        logit_bias=clip.logit_bias,
        is_settled=True,
    )
    vectors = clip.class_vectors([template.replace("{}", label) for label in labels], device)
    return Model(network, recipe, vectors)
