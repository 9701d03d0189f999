"""A run at a tiny size, which checks that a benchmark works and measures nothing.

    TOPOSENTRY_TINY=/tmp/trial python benchmarks/rates.py DATA

The variable names the folder that gets the pages in place of the repository. A small network on handwritten
digits stands in for each checkpoint, and attacks take a few large steps.
"""

import os
from dataclasses import replace

import torch
from torch import nn
from torch.nn.functional import normalize

import toposentry
from toposentry import Model
from toposentry.demo.digits import trained_model
from toposentry.models.labels import Labels
from toposentry.models.loaders import second_models

FOLDER = os.environ.get("TOPOSENTRY_TINY")


def sized[Size](full: Size, tiny: Size) -> Size:
    """Return the size that this run uses."""
    return tiny if FOLDER else full


def shrunk[Settings](settings: Settings) -> Settings:
    """Return the settings of a paper's experiment with one attack, and very few images and trials."""
    fewest = {"images": 16, "training": 5, "trials": 2, "clean_trials": 2, "batch_sizes": (5,), "epochs": 1}
    fewest |= {name: getattr(settings, name, ())[:1] for name in ("attacks", "rules", "pruned")}
    return replace(settings, **{name: value for name, value in fewest.items() if hasattr(settings, name)})


def load_model(name: str, labels: Labels | None) -> Model:
    """Return the checkpoint or, in a tiny run, the digits' network in the form of a zero-shot model."""
    if not FOLDER:
        return toposentry.load_model(name, default_labels=labels)
    network, recipe = (model := trained_model()).network, model.recipe
    recipe = replace(recipe, layers=replace(recipe.layers, embedding=""), template="{}")
    return Model(network[:-1], recipe, 30 * normalize(network[-1].weight.detach()))


def load_second_model(name: str, guarded: Model) -> Model:
    """Return the second model `name` or, in a tiny run, a random projection of the pixels."""
    if not FOLDER:
        return second_models.load_second_model(name, guarded)
    torch.manual_seed(len(name))
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 64), nn.Tanh()).requires_grad_(False)
    return toposentry.wrap(network, size=16, mean=0.5, std=0.5, outputs="embedding")
