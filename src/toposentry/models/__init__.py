"""Vision models behind one wrapper, which owns resizing and normalisation."""

from toposentry.models.backends.protocol import Backend, PassRequest
from toposentry.models.loaders.loading import load_model
from toposentry.models.model import Features, Model
from toposentry.models.recipe import ModelRecipe
from toposentry.models.wrapping import wrap

__all__ = ["Backend", "Features", "Model", "ModelRecipe", "PassRequest", "load_model", "wrap"]
