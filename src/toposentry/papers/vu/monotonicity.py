"""Both losses as attacked images replace their originals (Fig. 3, Table 1)."""

from collections.abc import Callable
from dataclasses import astuple
from functools import partial

import numpy as np
import torch

from toposentry.arrays import Arrays, Floats, Mask
from toposentry.errors import ToposentryError
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.study import ImageSet, Study
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats.intervals import Estimate, jackknife
from toposentry.topology import Loss, TopologicalFeatures, rips_diagrams
from toposentry.topology.cycles import check_size
from toposentry.topology.losses import total_persistence

MEASURES = ("TP loss", "MK loss", "Total persistence")
SHARES = np.linspace(0, 1, 11)
_ORDERS = 20


def run(study: Study, plan: Plan) -> ExperimentResult:
    texts = study.texts
    for count in (len(texts), plan.images):
        check_size(count, plan.max_dim)
    figure, plots = panels(f"Losses against the share of changed images: {study.title}", len(MEASURES), 3)
    rows: list[list[Entry]] = []
    for image_set in study.image_sets(plan):
        recipe = "monotonicity", study.identity, study.splits.seed, plan.loss("mk")
        inputs = np.stack([image_set.originals["embeddings"], image_set.changed["embeddings"]])
        curves = partial(_curves, image_set, texts, plan, study.splits.seed)
        found = study.cache.get(recipe, inputs, curves, code=code_digest(_curves, Loss))
        row: list[Entry] = [image_set.title, image_set.size, image_set.tried]
        for plot, curve, ratio in zip(plots, found["curves"].T, found["ratios"].tolist(), strict=True):
            plot.plot(
                SHARES,
                curve,
                ":" if image_set.is_harmless else "-",
                label=image_set.title,
                color=colour(len(rows)),
            )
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
    steps = np.diff(curve)
    return "up" if (steps > 0).all() else "down" if (steps < 0).all() else "neither"


def _curves(image_set: ImageSet, texts: Floats, plan: Plan, seed: int) -> Arrays:
    """`curves` (shares, measures), averaged over random orders of replacement, and their ends' `ratios`."""
    clean, changed = image_set.originals["embeddings"], image_set.changed["embeddings"]
    measure, random = _measures(clean, texts, plan), np.random.default_rng(seed)
    start = measure(clean)
    if not start.all():
        raise ToposentryError("a loss is zero on the clean images, so it has no ratio; try a larger sigma")
    places = [random.permutation(len(clean)) + 0.5 for _ in range(_ORDERS)]
    between = [
        np.mean(
            [measure(np.where(place[:, None] < share * len(clean), changed, clean)) for place in places], 0
        )
        for share in SHARES[1:-1]
    ]

    def ratios(kept: Mask) -> Floats:
        return measure(changed[kept]) / measure(clean[kept])

    return {
        "curves": np.stack([start, *between, measure(changed)]) / start,
        "ratios": np.array([astuple(estimate) for estimate in jackknife(ratios, len(clean))]),
    }


def _measures(clean: Floats, texts: Floats, plan: Plan) -> Callable[[Floats], Floats]:
    # The clean cloud fixes sigma for the whole curve.
    losses = [TopologicalFeatures(clean, texts, plan.loss(kind)).value for kind in ("tp", "mk")]

    def measure(points: Floats) -> Floats:
        diagrams = rips_diagrams(points, max_dim=plan.max_dim)
        persistence = torch.stack([total_persistence(bars, plan.order) for bars in diagrams]).sum()
        return np.array([*(float(loss(diagrams)) for loss in losses), float(persistence)])

    return measure
