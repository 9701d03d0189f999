"""Computes accuracy, clean and under attack, as more of a network's weights are pruned (Goibert et al.).

A rule, such as `magnitude`, chooses the weights to prune. The pool is the set of test images.
"""

from copy import deepcopy
from dataclasses import astuple

import numpy as np
from torch import nn
from torch.nn.utils.prune import custom_from_mask, remove

from toposentry.evaluation.study import Study
from toposentry.graphs import prune
from toposentry.graphs.selection import Weighted
from toposentry.models import Model
from toposentry.papers.goibert.settings import GoibertSettings
from toposentry.papers.goibert.subject import Subject
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats.intervals import Estimate, share


def run(subject: Subject, settings: GoibertSettings) -> ExperimentResult:
    """Prune by each rule and share in `settings`, retrain, and tabulate the accuracy under each attack."""
    study, titles = subject.study, ["Clean", *(attack.title for attack in settings.attacks)]
    start = "initial" if settings.rewind else "trained"
    retraining = f"retrained for {settings.epochs} epoch(s) from the {start} weights"
    figure, plots = panels(f"Pruned, and {retraining}: {study.title}", len(titles), len(titles))
    # The unpruned network is retrained too, since training alone changes how well an attack works.
    control = _accuracies(subject, settings, "magnitude", 0)
    rows: list[list[Entry]] = [["none", "0%", *control]]
    for number, rule in enumerate(settings.rules):
        found = [_accuracies(subject, settings, rule, part) for part in settings.pruned]
        rows += [[rule, f"{part:.0%}", *line] for part, line in zip(settings.pruned, found, strict=True)]
        for plot, curve in zip(plots, zip(control, *found, strict=True), strict=True):
            values, lows, highs = 100 * np.array(list(map(astuple, curve))).T
            parts = 100 * np.array([0, *settings.pruned])
            plot.plot(parts, values, marker=".", color=colour(number), label=rule)
            plot.fill_between(parts, lows, highs, color=colour(number), alpha=0.12, linewidth=0)
    for plot, title in zip(plots, titles, strict=True):
        plot.set(title=title, xlabel="% of each layer pruned", ylabel="accuracy, %", ylim=(-3, 103))
    add_legend(figure)
    title = f"Percent right of {study.splits.pool:,} images, pruned and {retraining}: {study.title}"
    table = Table(title, ["Selection", "Pruned", *titles], rows, digits=1, scale=100)
    return ExperimentResult([table], figure)


def _retrained(subject: Subject, settings: GoibertSettings, rule: str, part: float) -> Model:
    """Return a copy of the network with the share `part` of each layer pruned by `rule`, and retrained."""
    trainer, trained = subject.trainer, deepcopy(subject.study.model.network)
    start = trainer.untrained() if settings.rewind else deepcopy(trained).requires_grad_()
    layers: dict[str, nn.Module] = {
        name: layer for name, layer in start.named_modules() if isinstance(layer, Weighted) and part
    }
    initial = subject.edges["initial"]
    prune(trained, part, select=rule, initial=initial, layers=list(layers), seed=trainer.seed)
    for name, layer in layers.items():
        custom_from_mask(layer, "weight", trained.get_buffer(f"{name}.weight_mask"))
    trainer.trained(start, settings.epochs)
    for layer in layers.values():
        remove(layer, "weight")
    return trainer.wrapped(start)


def _accuracies(subject: Subject, settings: GoibertSettings, rule: str, part: float) -> list[Estimate]:
    """Return a pruned network's accuracy on the pool, first clean and then under each attack.

    Under an attack, an image counts as right only if it was also right before.
    """
    model, unpruned = _retrained(subject, settings, rule, part), subject.study
    study = Study(model, unpruned.dataset, unpruned.cache, unpruned.splits)
    groups, labels = [study.pool], study.labels(study.pool)
    with unpruned.progress("Attacking", len(settings.attacks)) as show:
        for attack in settings.attacks:
            groups.append(study.attack(attack, study.pool))
            show(len(groups) - 1)
    is_right = [group["logits"].argmax(axis=1) == labels for group in groups]
    return [share(is_right[0] & each) for each in is_right]
