"""Decides whether a model runs its views in int8.

A view is a mildly transformed copy of an image. A detector reads how far the transformation moves the
embedding, so the rounding error must be far smaller than that.
"""

import math
from dataclasses import replace

import torch

from toposentry.models.backends.fast_cpu.backend import CheckpointBackend
from toposentry.models.backends.pytorch import TorchBackend
from toposentry.models.model import Model

_MAX_ERROR = 0.1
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
    exact = model.embed_views(probe).embedding
    try:
        error = (faster.embed_views(probe).embedding - exact).norm(dim=1).mean()
    except RuntimeError:
        # A user's module may rely on how PyTorch's own operators lay out their results.
        return model
    return faster if 0 < error <= max_error else model
