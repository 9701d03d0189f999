"""Vision models behind one wrapper, which owns resizing and normalisation."""

from toposentry.models.graph import InducedGraph, induced_graph
from toposentry.models.loading import load_model, restore_model
from toposentry.models.model import Features, Model
from toposentry.models.pruning import prune
from toposentry.models.recipe import ModelRecipe
from toposentry.models.wrapping import wrap

__all__ = [
    "Features",
    "InducedGraph",
    "Model",
    "ModelRecipe",
    "induced_graph",
    "load_model",
    "prune",
    "restore_model",
    "wrap",
]
