"""Reproduces the cluster model of Vu et al., which describes a classifier's softmax outputs.

The cluster model samples softmax outputs from one Dirichlet distribution per class. `ClusterModel` defines
its parameters, `small` and `ratio`. The paper, "Topological Signatures of Adversaries in Multimodal
Alignments", plots its points in Fig. 4, the length of their minimum spanning tree in Fig. 5, and its fit to
real outputs in Fig. 15.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import softmax

from toposentry.arrays import Floats, Mask
from toposentry.evaluation.study import Study
from toposentry.papers.vu.settings import VuSettings
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats import ClusterModel, dirichlet_variances, fit_dirichlet
from toposentry.stats.intervals import jackknife, mean

SMALL, RATIOS, COUNTS = (0.1, 0.3, 1.0, 3.0, 10.0), (15, 20, 50, 100), (500, 1_000)
_TRIANGLES = ((0.5, 6), (0.5, 20), (5.0, 6))
_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_MIN_CLASS_SIZE = 15


def run(study: Study | None, settings: VuSettings) -> ExperimentResult:
    """Simulate the cluster model and, if there is a `study`, fit it to a real classifier's outputs."""
    title = "The cluster model" + ("" if study is None else f", and its fit to {study.title}")
    figure, plots = panels(title, 5 if study is None else 6, 3)
    seed = 0 if study is None else study.splits.seed
    for plot, (small, ratio) in zip(plots, _TRIANGLES, strict=False):
        points = ClusterModel(small, ratio, dimension=2).sample(600, seed=seed) @ _CORNERS
        plot.fill(*_CORNERS.T, fill=False, color="grey")
        plot.scatter(points[:, 0], points[:, 1], s=4, c=[colour(row % 3) for row in range(len(points))])
        plot.set(title=f"small {small:g}, ratio {ratio}", aspect="equal")
        plot.axis("off")
    tables = [_tree_lengths(plots[3:5], seed)]
    if study is not None:
        tables.append(_fits(study, settings, plots[5]))
        add_legend(figure)
    return ExperimentResult(tables, figure)


def _tree_lengths(plots: Sequence[Axes], seed: int) -> Table:
    """Tabulate and plot the mean length of the minimum spanning tree of the cluster model's points."""
    rows: list[list[Entry]] = []
    for plot, count in zip(plots, COUNTS, strict=True):
        grid = [
            [mean(ClusterModel(small, ratio).tree_lengths(count, seed=seed)) for ratio in RATIOS]
            for small in SMALL
        ]
        rows += [[count, f"{small:g}", *line] for small, line in zip(SMALL, grid, strict=True)]
        values = np.array([[estimate.value for estimate in line] for line in grid])
        plot.imshow(values, cmap="Blues", vmin=0, vmax=1.5 * values.max(), origin="lower", aspect="auto")
        for (row, column), value in np.ndenumerate(values):
            plot.text(column, row, f"{value:.0f}", ha="center", va="center")
        plot.set_xticks(range(len(RATIOS)), map(str, RATIOS))
        plot.set_yticks(range(len(SMALL)), (f"{small:g}" for small in SMALL))
        plot.set(title=f"Tree length, {count:,} points", xlabel="ratio", ylabel="small")
    columns = ["Points", "Small", *(f"Ratio {ratio}" for ratio in RATIOS)]
    title = "Mean tree length of the cluster model in 10 dimensions, over 10 draws"
    return Table(title, columns, rows, digits=1)


def _fits(study: Study, settings: VuSettings, plot: Axes) -> Table:
    """Fit Dirichlet distributions to the softmax outputs of each set of images.

    One fit uses the outputs of one predicted class, as in the paper. Another uses all outputs, each rotated
    so that its predicted class comes first. A fit to few outputs looks concentrated, so the same number of
    outputs is taken from every set. The first fit uses the class for which that number is largest, and is
    skipped if the number is below `_MIN_CLASS_SIZE`.
    """
    labels, groups = study.model.labels, {"Clean": study.pool["logits"]}
    styles: list[dict[str, Any]] = [{"color": "black"}]
    for number, image_set in enumerate(settings.image_sets(study)):
        groups[image_set.title] = image_set.changed["logits"]
        styles.append({"color": colour(number), "ls": ":" if image_set.is_harmless else "-"})
    predictions = [logits.argmax(axis=1) for logits in groups.values()]
    counts = np.min([np.bincount(each, minlength=len(labels)) for each in predictions], axis=0)
    chosen, fewest = int(counts.argmax()), min(map(len, predictions))
    has_class = counts[chosen] >= _MIN_CLASS_SIZE
    one_class, all_classes = list[list[Entry]](), list[list[Entry]]()
    for (title, logits), predicted, style in zip(groups.items(), predictions, styles, strict=True):
        outputs = softmax(logits.astype(np.float64), axis=1).clip(min=1e-300)
        rotated = np.take_along_axis(outputs, (predicted[:, None] + np.arange(len(labels))) % len(labels), 1)
        all_classes.append([title, "all", *_row(shown := rotated[:fewest])])
        if has_class:
            shown = rotated[predicted == chosen][: counts[chosen]]
            one_class.append([title, labels[chosen], *_row(shown)])
        plot.semilogy(fit_dirichlet(shown), label=title, **style)
    plot.set_title(f"Dirichlet fit to {f'class {chosen}' if has_class else 'all classes'}")
    plot.set(xlabel="classes after the predicted one", ylabel="parameter")
    statistics = ["log10 own parameter", "log10 mean other parameter", "log10 total variance"]
    columns = ["Images", "Class", "n", *statistics]
    return Table(f"Dirichlet fit to the softmax outputs: {study.title}", columns, one_class + all_classes)


def _row(outputs: Floats) -> list[Entry]:
    """Return the count and three fitted statistics of `outputs` that have their predicted class first."""

    def summary(kept: Mask) -> Floats:
        fitted = fit_dirichlet(outputs[kept])
        logs: Floats = np.log10([fitted[0], fitted[1:].mean(), dirichlet_variances(fitted).sum()])
        return logs

    return [len(outputs), *jackknife(summary, len(outputs))]
