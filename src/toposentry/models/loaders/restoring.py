"""Loading the model that a `.sentry` file describes."""

import os
from pathlib import Path

import torch
from torch import Tensor, nn

from toposentry.compute.hardware import choose_device
from toposentry.errors import ToposentryError
from toposentry.files import PathLike
from toposentry.models.loaders.checkpoints import find_checkpoint
from toposentry.models.loaders.loading import (
    build_source,
    library_loader,
    load_network,
    model_to_device,
    parse_source,
)
from toposentry.models.model import Model
from toposentry.models.recipe import ModelRecipe
from toposentry.models.wrapping import Wrappable, as_runnable, backend_for


def restore_model(
    recipe: ModelRecipe,
    class_vectors: Tensor | None,
    given: Model | Wrappable | PathLike | None,
    device: str | torch.device,
    argument: str = "model",
) -> Model:
    """Load the model that a saved `recipe` describes, or use the `given` one in its place.

    Code is imported only by a name in `given`. A name in the recipe is never imported, so that opening a file
    cannot run code. A given `Model` keeps its own recipe, so that the caller can compare it with the saved
    one. Anything else gets the saved recipe. Errors call `given` by the name `argument`.
    """
    option = f"--{argument.replace('_', '-')}"
    if isinstance(given, str | os.PathLike) or given is None:
        source = recipe.source if given is None else parse_source(given, None)
        if source.kind == "code" and given is None:
            raise ToposentryError(
                f"this sentry was fitted on your own code ({source.name}), which a file never imports; "
                f"give that model again with {option}, or {argument}= in Python"
            )
        target = choose_device(device)
        if source.kind in ("code", "file"):
            given = build_source(source, target)
            given = model_to_device(given, device) if isinstance(given, Model) else given
        elif source.kind == "folder" and not Path(source.name).is_dir():
            raise ToposentryError(
                f"the model's folder {source.name} is gone; give its new place with {option}"
            )
        else:
            # If the user names the model that the sentry was fitted on, the saved revision is loaded.
            is_fitted = (source.kind, source.name) == (recipe.source.kind, recipe.source.name)
            checkpoint = find_checkpoint(recipe.source if is_fitted else source)
            return Model(load_network(checkpoint, target, recipe.preprocess.size), recipe, class_vectors)
    if isinstance(given, Model):
        return given
    network = as_runnable(given)
    if (
        isinstance(network, nn.Module)
        and network.__module__.startswith("open_clip.")
        and recipe.source.kind != "code"
    ):
        network = library_loader("open_clip").speed_up_copy(network)
    try:
        return Model(backend_for(network, recipe), recipe, class_vectors)
    except ToposentryError as error:
        raise ToposentryError(
            f"this is another model than the fitted one ({recipe.source.name}), or cannot run here: {error}"
        ) from error
