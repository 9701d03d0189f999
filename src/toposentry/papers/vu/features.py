"""Plots histograms of the topological features of clean and attacked images, as in Fig. 6 of Vu et al.

An image's feature is the gradient of a topological loss with respect to its embedding, when that embedding
alone joins a cloud of clean ones. The loss is total persistence (TP) or the multi-scale kernel (MK).
"""

import numpy as np

from toposentry.arrays import Floats
from toposentry.errors import ToposentryError
from toposentry.evaluation.study import Study
from toposentry.papers.vu.settings import VuSettings
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, panels
from toposentry.stats.intervals import auc
from toposentry.topology import TopologicalFeatures

SUMMARIES = ("TP length", "MK length", "TP direction", "Embedding direction")


def run(study: Study, settings: VuSettings) -> ExperimentResult:
    """Tabulate how well each feature separates attacked or harmlessly changed images from clean ones.

    A feature is a vector, so it is summarised in two ways: by its length, and by its component along the
    direction in which the attack or change moves the features on average.
    """
    if settings.max_dim:
        raise ToposentryError("exact features exist in degree 0 only; leave max_dim out")
    texts, holdout = study.texts, study.holdout["embeddings"]
    extractors = [TopologicalFeatures(holdout, texts, settings.loss(kind)) for kind in ("tp", "mk")]

    def spaces(embeddings: Floats) -> list[Floats]:
        return [*(extractor.exact(embeddings).numpy() for extractor in extractors), embeddings]

    clean, image_sets = spaces(study.pool["embeddings"]), settings.image_sets(study)
    columns = len(SUMMARIES)
    figure, plots = panels(f"Exact features: {study.title}", columns * len(settings.attacks), columns)
    unused, rows = iter(plots), list[list[Entry]]()
    for image_set in image_sets:
        tp, mk, embeddings = zip(clean, spaces(image_set.changed["embeddings"]), strict=True)
        summaries = [_lengths(*tp), _lengths(*mk), _along_shift(*tp), _along_shift(*embeddings)]
        rows.append([image_set.title, *(auc(*pair) for pair in summaries)])
        for name, pair in zip(SUMMARIES, summaries, strict=True) if not image_set.is_harmless else ():
            plot, bins = next(unused), np.histogram_bin_edges(np.concatenate(pair), 30).tolist()
            for values, label, shade in zip(pair, ("clean", "attacked"), ("grey", "tab:red"), strict=True):
                plot.hist(values, bins, density=True, alpha=0.55, color=shade, label=label)
            plot.set(title=f"{image_set.title}: {name}", yticks=[])
            plot.locator_params(axis="x", nbins=5)
            plot.title.set_fontsize(10)
    add_legend(figure)
    table = Table(f"AUC of changed against clean images: {study.title}", ["Images", *SUMMARIES], rows)
    return ExperimentResult([table], figure)


def _lengths(clean: Floats, changed: Floats) -> tuple[Floats, Floats]:
    # Every leaf of the minimum spanning tree has a TP feature of length 1. Rounding keeps such ties from
    # being ranked by floating-point noise.
    scale = np.abs(clean).max() or 1
    first, second = ((np.linalg.norm(each, axis=1) / scale).round(4) * scale for each in (clean, changed))
    return first, second


def _along_shift(clean: Floats, changed: Floats) -> tuple[Floats, Floats]:
    """Project the odd rows onto the difference between the two groups' means over the even rows."""
    shift = changed[::2].mean(axis=0) - clean[::2].mean(axis=0)
    shift /= np.linalg.norm(shift) or 1
    return clean[1::2] @ shift, changed[1::2] @ shift
