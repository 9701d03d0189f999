"""Reproduces Fig. 3 and Table 1 of Vu et al.: how their losses change as more of a batch is attacked.

The total persistence (TP) and multi-scale kernel (MK) losses compare the images' embeddings with those of the
class prompts. Both are computed as attacked or harmlessly changed images replace their originals.
"""

from collections.abc import Callable
from dataclasses import astuple
from functools import partial

import numpy as np
import torch

from toposentry.arrays import Arrays, Floats, Mask
from toposentry.errors import ToposentryError
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.study import ImageSet, Study
from toposentry.papers.vu.settings import VuSettings
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats.intervals import Estimate, jackknife
from toposentry.topology import Loss, TopologicalFeatures, rips_diagrams
from toposentry.topology.cycles import check_size
from toposentry.topology.losses import total_persistence

MEASURES = ("TP loss", "MK loss", "Total persistence")
SHARES = np.linspace(0, 1, 11)
_ORDERS = 20


def run(study: Study, settings: VuSettings) -> ExperimentResult:
    """Plot each loss against the share of changed images, and tabulate its trend.

    The table also gives the loss with all images changed, divided by the loss with none changed.
    """
    texts = study.texts
    for count in (len(texts), settings.images):
        check_size(count, settings.max_dim)
    figure, plots = panels(f"Losses against the share of changed images: {study.title}", len(MEASURES), 3)
    rows: list[list[Entry]] = []
    for image_set in settings.image_sets(study):
        recipe = "monotonicity", study.identity, study.splits.seed, settings.loss("mk")
        inputs = np.stack([image_set.originals["embeddings"], image_set.changed["embeddings"]])
        curves = partial(_curves, image_set, texts, settings, study.splits.seed)
        found = study.cache.get(recipe, inputs, curves, code=code_digest(_curves, Loss))
        row: list[Entry] = [image_set.title, image_set.size, image_set.tried]
        line = ":" if image_set.is_harmless else "-"
        for plot, curve, ratio in zip(plots, found["curves"].T, found["ratios"].tolist(), strict=True):
            plot.plot(SHARES, curve, line, label=image_set.title, color=colour(len(rows)))
            row += [Estimate(*ratio), trend(curve)]
        rows.append(row)
    for plot, name in zip(plots, MEASURES, strict=True):
        plot.set(title=name, xlabel="share changed")
    plots[0].set_ylabel("relative to all clean")
    figure.set_figheight(4)
    add_legend(figure)
    columns = ["Images", "n", "Tried", *(part for name in MEASURES for part in (name, "Trend"))]
    return ExperimentResult([Table(f"All changed over all clean: {study.title}", columns, rows)], figure)


def trend(curve: Floats) -> str:
    """Return "up" or "down" if the curve is strictly monotonic, and otherwise "neither"."""
    steps = np.diff(curve)
    return "up" if (steps > 0).all() else "down" if (steps < 0).all() else "neither"


def _curves(image_set: ImageSet, texts: Floats, settings: VuSettings, seed: int) -> Arrays:
    """Compute the measures as changed images replace clean ones, relative to their value on clean images.

    `curves` has shape (shares, measures), and is averaged over random orders of replacement. `ratios` holds
    each curve's last value with its interval.
    """
    clean, changed = image_set.originals["embeddings"], image_set.changed["embeddings"]
    measure, random = _measures(clean, texts, settings), np.random.default_rng(seed)
    start = measure(clean)
    if not start.all():
        raise ToposentryError("a loss is zero on the clean images, so it has no ratio; try a larger sigma")
    ranks = [random.permutation(len(clean))[:, None] + 0.5 for _ in range(_ORDERS)]
    between = [
        np.mean([measure(np.where(rank < share * len(clean), changed, clean)) for rank in ranks], axis=0)
        for share in SHARES[1:-1]
    ]

    def ratios(kept: Mask) -> Floats:
        return measure(changed[kept]) / measure(clean[kept])

    return {
        "curves": np.stack([start, *between, measure(changed)]) / start,
        "ratios": np.array([astuple(estimate) for estimate in jackknife(ratios, len(clean))]),
    }


def _measures(clean: Floats, texts: Floats, settings: VuSettings) -> Callable[[Floats], Floats]:
    """Return a function from a cloud of embeddings to its three `MEASURES`."""
    # The clean cloud fixes sigma for the whole curve.
    losses = [TopologicalFeatures(clean, texts, settings.loss(kind)).value for kind in ("tp", "mk")]

    def measure(points: Floats) -> Floats:
        diagrams = rips_diagrams(points, max_dim=settings.max_dim)
        persistence = torch.stack([total_persistence(bars, settings.order) for bars in diagrams]).sum()
        return np.array([*(float(loss(diagrams)) for loss in losses), float(persistence)])

    return measure
