"""Decides whether a model runs its views in int8.

A view is a mildly transformed copy of an image. A detector reads how far the transformation moves the
embedding, so the rounding error must be far smaller than that.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from toposentry.models.backends.fast_cpu.backend import CheckpointBackend
from toposentry.models.backends.pytorch import TorchBackend
from toposentry.models.model import Model

# Rounding may move the unit embeddings of two test patterns by this distance.
_MAX_ERROR = 0.1
# It may also move their embeddings and their outputs by this fraction of the distance between the two.
_MAX_RELATIVE_ERROR = 0.4
# On inputs with up to this many pixels, a pass is too short to gain from int8.
_SMALL_PIXELS = 64 * 64


@torch.no_grad()
def with_int8_views(model: Model, max_error: float = _MAX_ERROR) -> Model:
    """Return `model` with `embed_views` in int8, if that is faster and its error is within `max_error`."""
    backend = model.backend
    if model.recipe.int8_views or not isinstance(backend, TorchBackend) or not backend.has_int8:
        return model
    # Only a transformer checkpoint is known to be faster in int8 than in native bfloat16.
    is_transformer = isinstance(backend, CheckpointBackend) and backend.has_fast_operators
    is_slow = model.recipe.precision == "float32" and math.prod(model.preprocess.size) > _SMALL_PIXELS
    if not (is_transformer or is_slow):
        return model
    faster = Model(backend, replace(model.recipe, int8_views=True), model.class_vectors)
    probe = model.preprocess.probe_images()
    exact = model.embed_views(probe)
    try:
        rounded = faster.embed_views(probe)
    except Exception:  # A user's module may rely on any detail of PyTorch's own operators.
        return model
    pairs = (rounded.embedding, exact.embedding), (rounded.outputs, exact.outputs)
    is_close = all(
        _distance(found, wanted) <= _MAX_RELATIVE_ERROR * _distance(wanted[:1], wanted[1:])
        for found, wanted in pairs
        if found is not None and wanted is not None
    )
    return faster if is_close and 0 < _distance(*pairs[0]) <= max_error else model


def with_precision_choice(model: Model, precision: str) -> Model:
    """Return `model` with int8 views if `precision` is `auto` and they suit it, and otherwise without."""
    if precision == "auto":
        return with_int8_views(model)
    recipe = replace(model.recipe, int8_views=False, is_precision_named=True)
    return Model(model.backend, recipe, model.class_vectors)


def _distance(first: Tensor, second: Tensor) -> float:
    """Return the mean distance between rows. Equal infinities, as for a ruled-out class, count as 0."""
    return float((first - second).masked_fill(first == second, 0).norm(dim=1).mean())
