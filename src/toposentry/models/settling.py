"""Completing a model's recipe with what its output means, its labels and its thresholds."""

from dataclasses import dataclass, replace

import torch

from toposentry.errors import ToposentryError
from toposentry.models.model import Model
from toposentry.models.outputs import OutputFormat, Outputs, check_outputs_kind, check_probabilities
from toposentry.models.recipe import Task
from toposentry.models.thresholds import DEFAULT_SIMILARITY, DEFAULT_THRESHOLD, Threshold, read_thresholds


@dataclass(frozen=True)
class Stated:
    """What the user said about a model, under the names of the arguments of `wrap`. None means not said."""

    labels: tuple[str, ...] | None = None
    outputs: Outputs | None = None
    output: str | int | None = None
    threshold: Threshold | None = None
    embedding: str | None = None
    hidden: str | None = None

    def __post_init__(self) -> None:
        check_outputs_kind(self.outputs)


@torch.no_grad()
def settle(model: Model, found: OutputFormat, stated: Stated) -> Model:
    """Return `model` with a recipe that says what its output means.

    This runs the model, so a wrong layer name fails here and not at the first real image.
    """
    recipe = replace(model.recipe, output=found.name, is_settled=True)
    if found.kind == "embedding":
        recipe = replace(recipe, task="embedding")
    scores = Model(model.backend, recipe, model.class_vectors)(model.preprocess.probe_images()).outputs
    assert scores is not None
    if found.kind == "embedding":
        if stated.labels is not None:
            raise ToposentryError(
                "labels cannot be set for a model that gives only an embedding; leave them out"
            )
        if scores.shape[1] < 2:
            raise ToposentryError(
                "the model returns one number per image, which is no embedding; check outputs"
            )
        similarity = read_thresholds(stated.threshold, ["similarity"], DEFAULT_SIMILARITY)
        return Model(model.backend, replace(recipe, thresholds=similarity))

    if found.kind == "probabilities":
        check_probabilities(scores)
    is_bounded = not found.is_raw and bool(((scores >= 0) & (scores <= 1)).all())
    are_probabilities = found.kind == "probabilities" or (found.kind == "multi-label" and is_bounded)
    # A single label is on or off, which is a choice between two classes.
    width = scores.shape[1]
    task: Task = "multi-label" if found.kind == "multi-label" and width > 1 else "single-label"
    labels = _labels(stated.labels, width)
    if task == "multi-label" or (width == 1 and stated.threshold is not None):
        recipe = replace(
            recipe, thresholds=read_thresholds(stated.threshold, labels[-width:], DEFAULT_THRESHOLD)
        )
    elif stated.threshold is not None:
        raise ToposentryError(
            f"threshold cannot be set for a model that chooses one of {width:,} classes; if each label has "
            "its own score, add --outputs multi-label, or outputs='multi-label' in Python"
        )
    recipe = replace(recipe, labels=labels, probabilities=are_probabilities, task=task)
    return Model(model.backend, recipe, model.class_vectors)


def _labels(given: tuple[str, ...] | None, width: int) -> tuple[str, ...]:
    """Return one name per logit of a model with `width` outputs. By default the names are the indices."""
    count = max(2, width)
    if given is not None and len(given) == width == 1:
        return f"not {given[0]}", given[0]
    if given is not None and len(given) != count:
        raise ToposentryError(
            f"got {len(given)} labels for a model with {count} classes; give one per class, in its order"
        )
    return given or tuple(map(str, range(count)))
