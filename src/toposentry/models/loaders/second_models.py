"""Loading the second model, whose opinion of an image is compared with the guarded model's."""

import os
from dataclasses import replace
from typing import Any

from toposentry.errors import ToposentryError
from toposentry.files import PathLike
from toposentry.models.loaders.checkpoints import find_checkpoint
from toposentry.models.loaders.loading import (
    build_source,
    library_loader,
    load_model,
    load_network,
    model_to_device,
    parse_source,
)
from toposentry.models.model import Model
from toposentry.models.quantising import with_int8_views
from toposentry.models.settling import Stated
from toposentry.models.wrapping import Wrappable, as_runnable, declared_size, wrap, wrap_network

SecondModel = Model | Wrappable | PathLike | None

VARIABLE = "TOPOSENTRY_SECOND_MODEL"
DEFAULT = "timm/vit_small_patch14_dinov2.lvd142m"
# A few thousand images cannot teach a head ImageNet's classes, so for those the default is a classifier.
IMAGENET_DEFAULT = "timm/vit_small_patch16_224.augreg_in21k_ft_in1k"
_IMAGENET_CLASSES = 1_000
# These timm checkpoints run on smaller images than they were trained on, to cost less. An attacker who lacks
# the second model aims at all of them.
PUBLIC_SIDES = {DEFAULT: 126, IMAGENET_DEFAULT: 160, "timm/resnet50.a1_in1k": 128}
# The second model only has to recognise the subject, and so tolerates more rounding than the guarded model's
# views.
_MAX_INT8_ERROR = 0.2
_CHOICES = "name your own with --second-model, or give --second-model none (second_model= in Python)"


def load_second_model(given: SecondModel, guarded: Model, **preprocessing: Any) -> Model | None:
    """Return the second model for `guarded`, or None if `given` is None or "none".

    "default" means the model that TOPOSENTRY_SECOND_MODEL names or, without that, a public one. A module or
    an exported file takes its `size`, `mean` and `std` from `preprocessing`, and otherwise from `guarded`.
    """
    if isinstance(given, str) and given.lower() == "default":
        given = os.environ.get(VARIABLE) or default_name(guarded)
    is_off = isinstance(given, str) and given.lower() == "none"
    is_name = isinstance(given, str | os.PathLike)
    if preprocessing and not (is_name and parse_source(str(given), None).kind in ("code", "file")):
        raise ToposentryError(
            "a size, mean or std for the second model needs an exported file or a function as "
            "--second-model; leave them out"
        )
    if given is None or is_off:
        return None
    try:
        if isinstance(given, Model):
            return given
        second = _load(given, guarded, preprocessing)
        return second if guarded.recipe.is_precision_named else with_int8_views(second, _MAX_INT8_ERROR)
    except ToposentryError as error:
        if is_name and given in PUBLIC_SIDES:
            cause = str(error).partition(";")[0]
            raise ToposentryError(f"cannot get the second model ({cause}); {_CHOICES}") from error
        raise ToposentryError(f"cannot use the second model: {error}") from error


def is_public(second: Model) -> bool:
    """Return whether `second` is one of the models that toposentry's source names."""
    return second.recipe.source.kind == "hub" and second.recipe.source.name in PUBLIC_SIDES


def default_name(guarded: Model) -> str:
    """Return the name of the public model that suits `guarded`."""
    is_imagenet = guarded.recipe.task == "single-label" and len(guarded.labels) == _IMAGENET_CLASSES
    # A model that guards itself would always agree.
    return next(
        name
        for name in ([IMAGENET_DEFAULT] * is_imagenet + list(PUBLIC_SIDES))
        if name != guarded.recipe.source.name
    )


def _load(given: Wrappable | PathLike, guarded: Model, preprocessing: dict[str, Any]) -> Model:
    if not isinstance(given, str | os.PathLike):
        return _wrapped(given, guarded, preprocessing)
    source, device, precision = parse_source(given, None), guarded.device, guarded.recipe.precision
    if source.kind in ("code", "file"):
        built = build_source(source, device)
        model = (
            model_to_device(built, device)
            if isinstance(built, Model)
            else _wrapped(built, guarded, preprocessing)
        )
        return Model(model.backend, replace(model.recipe, source=source), model.class_vectors)
    if source.kind == "hub" and source.name in PUBLIC_SIDES:
        checkpoint, size = find_checkpoint(source), (PUBLIC_SIDES[source.name],) * 2
        network = load_network(checkpoint, device, size)
        preprocess, names = library_loader(checkpoint.library).describe(checkpoint, network)
        stated = Stated(names, "logits" if names else "embedding")
        return wrap_network(network, checkpoint.source, replace(preprocess, size=size), stated, precision)
    has_names = guarded.recipe.task == "single-label" and not "".join(guarded.labels).isdigit()
    labels = guarded.labels if has_names else None
    return load_model(given, default_labels=labels, device=device, precision=precision)


def _wrapped(module: Wrappable, guarded: Model, preprocessing: dict[str, Any]) -> Model:
    """Wrap a module or a graph. If its outputs may not be class scores, they serve as an embedding."""
    network, own = as_runnable(module), guarded.preprocess
    options: dict[str, Any] = {"size": declared_size(network) or own.size, "mean": own.mean, "std": own.std}
    options |= preprocessing
    try:
        return wrap(network, precision=guarded.recipe.precision, **options)
    except ToposentryError:
        return wrap(network, outputs="embedding", precision=guarded.recipe.precision, **options)
