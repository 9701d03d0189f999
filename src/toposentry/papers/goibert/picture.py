"""One clean and one attacked input's induced graph and diagram."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba

from toposentry.arrays import Floats
from toposentry.evaluation.plan import MIN_SET_SIZE, Plan
from toposentry.graphs import InducedGraph, induced_graph
from toposentry.images.convert import channels_first
from toposentry.papers.goibert.subject import Subject
from toposentry.report.plots import COLOURS
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, panels
from toposentry.topology import graph_diagrams

_MAX_LINES = 400
_BLUE = "#27508f"


def run(subject: Subject, plan: Plan) -> ExperimentResult:
    study = subject.study
    image_set, graph = (
        study.image_set(plan.attacks[0], MIN_SET_SIZE),
        induced_graph(study.model, **subject.edges),
    )
    groups = {"Clean": image_set.originals, image_set.title: image_set.changed}
    images = np.stack([group["pixels"][0] for group in groups.values()])
    weights = graph(study.model, channels_first(images))
    diagrams = [bars.numpy() for bars in graph_diagrams(graph.edges, weights)]
    figure, plots = panels(f"Induced graphs of {len(graph.edges):,} kept edges: {study.title}", 6, 3)
    rows: list[list[Entry]] = []
    for row, (title, group) in enumerate(groups.items()):
        prediction, infinite = str(study.predictions(group)[0]), int(np.isinf(diagrams[row]).sum())
        rows.append(
            [title, prediction, int(np.count_nonzero(weights[row])), len(diagrams[row]) - infinite, infinite]
        )
        picture, network, diagram = plots[3 * row : 3 * row + 3]
        picture.imshow(images[row].squeeze(), cmap="gray", vmin=0, vmax=255)
        picture.set_axis_off()
        picture.set_title(f"{title}: class {prediction}")
        _draw_graph(network, graph, weights[row], weights)
        _draw_diagram(diagram, diagrams[row], -1.05 * float(weights.max()))
    add_legend(figure)
    columns = ["Image", "Prediction", "Edges present", "Finite bars", "Infinite bars"]
    return ExperimentResult([Table(f"Induced graphs: {study.title}", columns, rows)], figure)


def _draw_graph(plot: Axes, graph: InducedGraph, own: Floats, both: Floats) -> None:
    """An even sample of each layer's edges, from its input units on the left to its outputs on the right."""
    for place, part in enumerate(graph.parts()):
        ends = graph.edges[part] - graph.edges[part].min(axis=0)
        drawn = np.random.default_rng(0).permutation(len(ends))[:_MAX_LINES]
        heights = (ends / np.maximum(ends.max(axis=0), 1))[drawn]
        lines = np.stack([np.broadcast_to([place + 0.06, place + 0.94], heights.shape), heights], axis=2)
        shades = np.where(both[0, part][drawn, None] > 0, to_rgba(_BLUE), to_rgba(COLOURS["attacked"]))
        shades[:, 3] = np.sqrt(own[part][drawn] / (both[:, part].max() or 1))
        plot.add_collection(LineCollection(list(lines), colors=shades, linewidths=0.6))
    plot.plot([], [], color=_BLUE, label="edge, darker if stronger")
    plot.plot([], [], color=COLOURS["attacked"], label="edge that the clean\nimage lacks")
    plot.set_xticks(np.arange(len(graph.layers)) + 0.5, [layer.name for layer in graph.layers])
    plot.set(title="Graph", ylabel="unit", yticks=[], xlim=(0, len(graph.layers)), ylim=(1.02, -0.02))


def _draw_diagram(plot: Axes, bars: Floats, lowest: float) -> None:
    is_finite, top = np.isfinite(bars[:, 1]), -0.08 * lowest
    plot.plot([lowest, 0], [lowest, 0], color="0.6", linewidth=1)
    plot.scatter(
        bars[is_finite, 0], bars[is_finite, 1], s=9, color=_BLUE, alpha=0.6, linewidths=0, label="finite bar"
    )
    plot.scatter(
        bars[~is_finite, 0],
        np.full(np.sum(~is_finite), top),
        s=14,
        marker="^",
        color=COLOURS["altered"],
        alpha=0.6,
        linewidths=0,
        label="infinite bar",
    )
    plot.set(title=f"Diagram: {np.sum(~is_finite):,} infinite bars", xlabel="birth", ylabel="death")
