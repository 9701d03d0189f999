"""Draws the induced graphs and the persistence diagrams of a clean image and of its attacked version.

An induced graph (Goibert et al.) joins a network's units by edges, weighted by one image's activations. Its
diagram has one bar, a pair (birth, death), for each component that appears as ever weaker edges are added.
"""

from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba

from toposentry.arrays import Floats
from toposentry.evaluation.plan import MIN_SET_SIZE
from toposentry.graphs import InducedGraph, induced_graph
from toposentry.images.convert import channels_first
from toposentry.papers.goibert.settings import GoibertSettings
from toposentry.papers.goibert.subject import Subject
from toposentry.report.plots import COLOURS
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, panels
from toposentry.topology import graph_diagrams

_MAX_LINES = 400
_BLUE = "#27508f"


def run(subject: Subject, settings: GoibertSettings) -> ExperimentResult:
    """Draw an image before and after the first attack, and count the edges and bars of both."""
    study, graph = subject.study, induced_graph(subject.study.model, **subject.edges)
    image_set = study.image_set(settings.attacks[0], MIN_SET_SIZE)
    groups = {"Clean": image_set.originals, image_set.title: image_set.changed}
    images = np.stack([group["pixels"][0] for group in groups.values()])
    weights = graph(study.model, channels_first(images))
    diagrams = [bars.numpy() for bars in graph_diagrams(graph.edges, weights)]
    figure, plots = panels(f"Induced graphs of {len(graph.edges):,} kept edges: {study.title}", 6, 3)
    rows: list[list[Entry]] = []
    for row, (title, group) in enumerate(groups.items()):
        prediction, infinite = str(study.predictions(group)[0]), int(np.isinf(diagrams[row]).sum())
        edges = int(np.count_nonzero(weights[row]))
        rows.append([title, prediction, edges, len(diagrams[row]) - infinite, infinite])
        picture, network, diagram = plots[3 * row : 3 * row + 3]
        picture.imshow(images[row].squeeze(), cmap="gray", vmin=0, vmax=255)
        picture.set_axis_off()
        picture.set_title(f"{title}: class {prediction}")
        _draw_graph(network, graph, weights[row], weights)
        _draw_diagram(diagram, diagrams[row], -1.05 * float(weights.max()))
    add_legend(figure)
    columns = ["Image", "Prediction", "Edges present", "Finite bars", "Infinite bars"]
    return ExperimentResult([Table(f"Induced graphs: {study.title}", columns, rows)], figure)


def _draw_graph(plot: Axes, graph: InducedGraph, weights: Floats, both: Floats) -> None:
    """Draw a random sample of each layer's edges, from its inputs on the left to its outputs on the right.

    `weights` are this image's edge weights, and `both` holds those of the clean and of the attacked image.
    """
    for place, part in enumerate(graph.parts()):
        ends = graph.edges[part] - graph.edges[part].min(axis=0)
        drawn = np.random.default_rng(0).permutation(len(ends))[:_MAX_LINES]
        heights = (ends / np.maximum(ends.max(axis=0), 1))[drawn]
        lines = np.stack([np.broadcast_to([place + 0.06, place + 0.94], heights.shape), heights], axis=2)
        shades = np.where(both[0, part][drawn, None] > 0, to_rgba(_BLUE), to_rgba(COLOURS["attacked"]))
        shades[:, 3] = np.sqrt(weights[part][drawn] / (both[:, part].max() or 1))
        plot.add_collection(LineCollection(list(lines), colors=shades, linewidths=0.6))
    plot.plot([], [], color=_BLUE, label="edge, darker if stronger")
    plot.plot([], [], color=COLOURS["attacked"], label="edge that the clean\nimage lacks")
    plot.set_xticks(np.arange(len(graph.layers)) + 0.5, [layer.name for layer in graph.layers])
    plot.set(title="Graph", ylabel="unit", yticks=[], xlim=(0, len(graph.layers)), ylim=(1.02, -0.02))


def _draw_diagram(plot: Axes, bars: Floats, lowest: float) -> None:
    """Plot each bar's death against its birth, with the infinite bars in a row above the others."""
    finite, births = bars[np.isfinite(bars[:, 1])], bars[np.isinf(bars[:, 1]), 0]
    plot.plot([lowest, 0], [lowest, 0], color="0.6", linewidth=1)
    scatter, top = partial(plot.scatter, alpha=0.6, linewidths=0), np.full(len(births), -0.08 * lowest)
    scatter(finite[:, 0], finite[:, 1], s=9, color=_BLUE, label="finite bar")
    scatter(births, top, s=14, marker="^", color=COLOURS["altered"], label="infinite bar")
    plot.set(title=f"Diagram: {len(births):,} infinite bars", xlabel="birth", ylabel="death")
