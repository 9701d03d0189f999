"""Histograms of the exact topological features of clean and attacked images (Fig. 6)."""

import numpy as np

from toposentry.arrays import Floats
from toposentry.errors import ToposentryError
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.study import Study
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, panels
from toposentry.stats.intervals import auc
from toposentry.topology import TopologicalFeatures

READINGS = ("TP length", "MK length", "TP direction", "Embedding direction")


def run(study: Study, plan: Plan) -> ExperimentResult:
    """A feature is a vector, read by its length and along the direction in which an attack moves it."""
    if plan.max_dim:
        raise ToposentryError("exact features exist in degree 0 only; leave max_dim out")
    texts, holdout = study.texts, study.holdout["embeddings"]
    extractors = [TopologicalFeatures(holdout, texts, plan.loss(kind)) for kind in ("tp", "mk")]

    def spaces(embeddings: Floats) -> list[Floats]:
        return [*(extractor.exact(embeddings).numpy() for extractor in extractors), embeddings]

    clean, image_sets = spaces(study.pool["embeddings"]), list(study.image_sets(plan))
    figure, plots = panels(f"Exact features: {study.title}", len(READINGS) * len(plan.attacks), len(READINGS))
    unused, rows = iter(plots), list[list[Entry]]()
    for image_set in image_sets:
        tp, mk, embeddings = zip(clean, spaces(image_set.changed["embeddings"]), strict=True)
        readings = [_lengths(*tp), _lengths(*mk), _along_shift(*tp), _along_shift(*embeddings)]
        rows.append([image_set.title, *(auc(*pair) for pair in readings)])
        for name, pair in zip(READINGS, readings, strict=True) if not image_set.is_harmless else ():
            plot, bins = next(unused), np.histogram_bin_edges(np.concatenate(pair), 30).tolist()
            for values, label, shade in zip(pair, ("clean", "attacked"), ("grey", "tab:red"), strict=True):
                plot.hist(values, bins, density=True, alpha=0.55, color=shade, label=label)
            plot.set(title=f"{image_set.title}: {name}", yticks=[])
            plot.locator_params(axis="x", nbins=5)
            plot.title.set_fontsize(10)
    add_legend(figure)
    return ExperimentResult(
        [Table(f"AUC of changed against clean images: {study.title}", ["Images", *READINGS], rows)], figure
    )


def _lengths(clean: Floats, changed: Floats) -> tuple[Floats, Floats]:
    # A leaf of the tree has a TP feature of length 1. Rounding keeps such ties from being ranked by noise.
    scale = np.abs(clean).max() or 1
    first, second = ((np.linalg.norm(each, axis=1) / scale).round(4) * scale for each in (clean, changed))
    return first, second


def _along_shift(clean: Floats, changed: Floats) -> tuple[Floats, Floats]:
    """The odd rows, along the difference between the means of the even ones."""
    shift = changed[::2].mean(axis=0) - clean[::2].mean(axis=0)
    shift /= np.linalg.norm(shift) or 1
    return clean[1::2] @ shift, changed[1::2] @ shift
