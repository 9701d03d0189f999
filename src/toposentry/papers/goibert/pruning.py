"""Accuracy, clean and under attack, against the share of edges pruned."""

from copy import deepcopy
from dataclasses import astuple
from functools import partial

import numpy as np
from torch import nn
from torch.nn.utils.prune import custom_from_mask, remove

from toposentry.arrays import Arrays
from toposentry.attacks.run import AttackSettings, attack_stream
from toposentry.evaluation.identity import attack_code, identify
from toposentry.evaluation.plan import Plan
from toposentry.graphs import prune
from toposentry.graphs.selection import Weighted
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.papers.goibert.subject import Subject
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats.intervals import Estimate, share


def run(subject: Subject, plan: Plan) -> ExperimentResult:
    study, titles = subject.study, ["Clean", *(settings.title for settings in plan.attacks)]
    retraining = (
        f"retrained for {plan.epochs} epoch(s) from the {'initial' if plan.rewind else 'trained'} weights"
    )
    figure, plots = panels(f"Pruned, and {retraining}: {study.title}", len(titles), len(titles))
    # The control is retrained too, since training alone changes how well an attack works.
    control = _accuracies(subject, plan, _retrained(subject, plan, "magnitude", 0))
    rows: list[list[Entry]] = [["none", "0%", *control]]
    for number, rule in enumerate(plan.rules):
        found = [_accuracies(subject, plan, _retrained(subject, plan, rule, part)) for part in plan.pruned]
        rows += [[rule, f"{part:.0%}", *line] for part, line in zip(plan.pruned, found, strict=True)]
        for plot, curve in zip(plots, zip(control, *found, strict=True), strict=True):
            values, lows, highs = 100 * np.array(list(map(astuple, curve))).T
            parts = 100 * np.array([0, *plan.pruned])
            plot.plot(parts, values, marker=".", color=colour(number), label=rule)
            plot.fill_between(parts, lows, highs, color=colour(number), alpha=0.12, linewidth=0)
    for plot, title in zip(plots, titles, strict=True):
        plot.set(title=title, xlabel="% of each layer pruned", ylabel="accuracy, %", ylim=(-3, 103))
    add_legend(figure)
    title = f"Percent right of {study.splits.pool:,} images, pruned and {retraining}: {study.title}"
    return ExperimentResult(
        [Table(title, ["Selection", "Pruned", *titles], rows, digits=1, scale=100)], figure
    )


def _retrained(subject: Subject, plan: Plan, rule: str, part: float) -> Model:
    trainer, trained = subject.trainer, deepcopy(subject.study.model.network)
    start = trainer.untrained() if plan.rewind else deepcopy(trained).requires_grad_()
    layers: dict[str, nn.Module] = {
        name: layer for name, layer in start.named_modules() if isinstance(layer, Weighted) and part
    }
    prune(
        trained, part, select=rule, initial=subject.edges["initial"], layers=list(layers), seed=trainer.seed
    )
    for name, layer in layers.items():
        custom_from_mask(layer, "weight", trained.get_buffer(f"{name}.weight_mask"))
    trainer.trained(start, plan.epochs)
    for layer in layers.values():
        remove(layer, "weight")
    return trainer.wrapped(start)


def _accuracies(subject: Subject, plan: Plan, model: Model) -> list[Estimate]:
    """Under an attack an image is right if it was before, and the attack failed."""
    study = subject.study
    images, identity = study.pool["pixels"], identify(model, study.cache)

    def attacked(settings: AttackSettings) -> Arrays:
        results = list(attack_stream(model, ImageStream(images), settings, progress=subject.trainer.progress))
        return {
            "predictions": np.array([int(result.original_prediction) for result in results]),
            "fooled": np.array([result.success for result in results]),
        }

    found = [
        study.cache.get((identity, settings), images, partial(attacked, settings), code=attack_code(settings))
        for settings in plan.attacks
    ]
    is_right = found[0]["predictions"] == study.labels(study.pool)
    return [share(is_right), *(share(is_right & ~each["fooled"]) for each in found)]
