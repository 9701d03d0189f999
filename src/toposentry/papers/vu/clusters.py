"""The cluster model: its points (Fig. 4), its tree length (Fig. 5), and its fit to real outputs (Fig. 15)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from scipy.special import softmax

from toposentry.arrays import Floats, Mask
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.study import Study
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats import ClusterModel, dirichlet_variances, fit_dirichlet
from toposentry.stats.intervals import jackknife, mean

SMALL, RATIOS, COUNTS = (0.1, 0.3, 1.0, 3.0, 10.0), (15, 20, 50, 100), (500, 1_000)
_TRIANGLES = ((0.5, 6), (0.5, 20), (5.0, 6))
_CORNERS = np.array([[0, 0], [1, 0], [0.5, 0.75**0.5]])
_FEWEST = 15


def run(study: Study | None, plan: Plan) -> ExperimentResult:
    """Without a `study`, only the simulations."""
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
        tables.append(_fits(study, plan, plots[5]))
        add_legend(figure)
    return ExperimentResult(tables, figure)


def _tree_lengths(plots: Sequence[Axes], seed: int) -> Table:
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
    return Table(
        "Mean tree length of the cluster model in 10 dimensions, over 10 draws", columns, rows, digits=1
    )


def _fits(study: Study, plan: Plan, plot: Axes) -> Table:
    """Of the outputs predicted as one class, as in the paper, and of all with their own class put first.

    Few outputs make a fit look concentrated, so every group gives as many. The one class is that which allows
    the most, and is left out if that is too few.
    """
    image_sets, labels = list(study.image_sets(plan)), study.model.labels
    groups = {"Clean": study.pool["logits"]} | {
        image_set.title: image_set.changed["logits"] for image_set in image_sets
    }
    styles: list[dict[str, Any]] = [{"color": "black"}]
    styles += [
        {"color": colour(row), "ls": ":" if image_set.is_harmless else "-"}
        for row, image_set in enumerate(image_sets)
    ]
    counts = np.min(
        [np.bincount(each.argmax(axis=1), minlength=len(labels)) for each in groups.values()], axis=0
    )
    chosen, fewest = int(counts.argmax()), min(map(len, groups.values()))
    has_class = counts[chosen] >= _FEWEST
    one: list[list[Entry]] = []
    every: list[list[Entry]] = []
    for (title, logits), style in zip(groups.items(), styles, strict=True):
        outputs, own = softmax(logits.astype(np.float64), axis=1).clip(min=1e-300), logits.argmax(axis=1)
        turned = np.take_along_axis(outputs, (own[:, None] + np.arange(len(labels))) % len(labels), axis=1)
        every.append([title, "all", *_row(shown := turned[:fewest])])
        if has_class:
            one.append([title, labels[chosen], *_row(shown := turned[own == chosen][: counts[chosen]])])
        plot.semilogy(fit_dirichlet(shown), label=title, **style)
    subject = f"class {chosen}" if has_class else "all classes"
    plot.set(
        title=f"Dirichlet fit to {subject}", xlabel="classes after the predicted one", ylabel="parameter"
    )
    columns = [
        "Images",
        "Class",
        "n",
        "log10 own parameter",
        "log10 mean other parameter",
        "log10 total variance",
    ]
    return Table(f"Dirichlet fit to the softmax outputs: {study.title}", columns, one + every)


def _row(outputs: Floats) -> list[Entry]:
    """`outputs` have their own class first."""

    def summary(kept: Mask) -> Floats:
        fitted = fit_dirichlet(outputs[kept])
        logs: Floats = np.log10([fitted[0], fitted[1:].mean(), dirichlet_variances(fitted).sum()])
        return logs

    return [len(outputs), *jackknife(summary, len(outputs))]
