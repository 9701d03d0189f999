"""The report's figures, as SVG."""

import io

import numpy as np
from matplotlib.figure import Figure

from toposentry.arrays import Floats
from toposentry.results import Report
from toposentry.topology import rips_diagrams

COLOURS = {"attacked": "#c22f2f", "altered": "#b26a00", "clean": "#2b7a4b", "incomplete": "#b26a00"}
_GREY = "#8a94a0"
_MAX_DOTS = 2_000
# At this size in inches, the text can still be read on a phone.
_SIZE = 4.6, 3.5


def score_plot(report: Report) -> bytes:
    """Plot the batch's scores as dots, under a histogram of the clean scores that they are compared with."""
    figure = Figure(figsize=_SIZE, layout="constrained")
    top, bottom = figure.subplots(2, 1, sharex=True, height_ratios=[3, 2])
    top.hist(report.clean_scores, bins=30, color=_GREY, label="calibration images")
    top.set_ylabel("clean images")
    heights = np.random.default_rng(0)
    for verdict in ("clean", "altered", "attacked"):
        if scores := [image.score for image in report.images if image.verdict == verdict]:
            bottom.scatter(
                scores, heights.random(len(scores)), s=22, color=COLOURS[verdict], alpha=0.8, linewidths=0,
                label=f"{verdict} ({len(scores):,})", rasterized=len(scores) > _MAX_DOTS,
            )  # fmt: skip
    bottom.set(ylabel="this batch", yticks=[], ylim=(-0.15, 1.15), xlabel="score (higher is more suspicious)")
    caption = f"{'attacked' if report.tells_attacks else 'altered'} above this"
    for axes, label in ((top, caption), (bottom, None)):
        axes.axvline(report.threshold or 0, color="black", linestyle="--", linewidth=1, label=label)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return svg(figure)


def permutation_plot(report: Report) -> bytes:
    """Plot a batch detector's statistic against its values when clean and new images are mixed at random."""
    figure = Figure(figsize=_SIZE, layout="constrained")
    axes = figure.subplots()
    axes.hist(report.clean_scores, bins=40, color=_GREY, label="images mixed at random")
    axes.axvline(report.statistic or 0, color=COLOURS[report.verdict], linewidth=2, label="this batch")
    axes.set(xlabel="statistic (higher is less like the clean images)", ylabel="permutations")
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return svg(figure)


def persistence_plot(cloud: Floats, colour: str) -> bytes:
    """Plot the degree-0 diagram and barcode of an image's views, without and with the image itself.

    `cloud` has the image's embedding in its first row. The other rows are the embeddings of its views, which
    are harmless copies such as crops. Degree 0 tracks clusters: each bar ends at the distance at which two
    clusters of those points merge.
    """
    before, after = (rips_diagrams(points)[0][:, 1].numpy() for points in (cloud[1:], cloud))
    figure = Figure(figsize=_SIZE, layout="constrained")
    diagram, barcode = figure.subplots(1, 2, width_ratios=[1, 2])
    limit = 1.12 * max(after.max(), before.max(initial=1e-3))
    diagram.plot([0, limit], [0, limit], color=_GREY, linewidth=1)
    diagram.scatter(np.zeros_like(before), before, s=110, facecolors="none", edgecolors=_GREY, linewidths=2)
    diagram.scatter(np.zeros_like(after), after, s=32, color=colour)
    diagram.set(xlabel="birth", ylabel="death", xlim=(-0.08 * limit, limit), ylim=(0, limit), title="Diagram")
    groups = (0, before, _GREY, "views alone"), (len(before) + 0.5, after, colour, "with the image")
    for start, deaths, shade, name in groups:
        rows = start + np.arange(len(deaths))
        barcode.barh(rows, deaths, height=0.55, color=shade, label=f"{name}: total {deaths.sum():.2f}")
    barcode.set(xlabel="distance between embeddings", yticks=[], xlim=(0, limit), title="The same bars")
    barcode.invert_yaxis()
    figure.legend(loc="outside lower center", frameon=False)
    return svg(figure)


def svg(figure: Figure) -> bytes:
    """Return `figure` as SVG with a transparent ground. The top and right borders of its plots are hidden."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None}, transparent=True, dpi=200)
    return content.getvalue()
