"""Vision models behind one wrapper, which owns resizing and normalisation."""

from toposentry.models.loading import load_model, restore_model
from toposentry.models.model import Features, Model
from toposentry.models.recipe import ModelRecipe
from toposentry.models.wrapping import wrap

__all__ = ["Features", "Model", "ModelRecipe", "load_model", "restore_model", "wrap"]
