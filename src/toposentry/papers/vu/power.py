"""Power and Type I error of the batch detectors (Figs. 7 to 9, Table 2)."""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes

from toposentry.detectors import BATCH_DETECTORS, BatchDetector
from toposentry.detectors.batch.topological import PerBatchMMD, TopologicalMMD
from toposentry.errors import ToposentryError
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.study import ImageSet, Study
from toposentry.evaluation.trials import BatchSource, Rejections, Trials
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.sentry.reference import MIN_BATCH_SIZE
from toposentry.topology.cycles import check_size

# The paper's gain, and the same against the control that differs in the topological factor alone.
GAINS = (("tpsammd", "sammd"), ("tpsammd", "mmd"))
_TOPOLOGICAL = ("tpsammd", "mksammd", "tpsammd-per-batch", "mksammd-per-batch")


def run(study: Study, plan: Plan) -> ExperimentResult:
    detectors = {name: _detector(name, study, plan) for name in plan.detectors}
    _check_sizes(study, plan)
    vectors = study.texts if any(name in _TOPOLOGICAL for name in detectors) else None
    for detector in detectors.values():
        detector.set_holdout(study.holdout, vectors)
    results = dict(_results(study, plan, detectors))

    gains = [pair for pair in GAINS if set(pair) <= detectors.keys()]
    figure, plots = panels(f"Batches rejected at level {plan.alpha:g}: {study.title}", len(results), 4)
    rows: list[list[Entry]] = []
    for plot, (source, by_size) in zip(plots, results.items(), strict=True):
        title, count = (
            (source.title, source.size)
            if isinstance(source, ImageSet)
            else (source.capitalize(), study.splits.pool)
        )
        _draw(plot, title, {size: found for size, found in by_size.items() if found}, plan)
        lines: dict[int, list[Entry]] = {
            size: [*map(found.share, detectors), *(found.gain(*pair) for pair in gains)]
            if found
            else ["too few images", *[None] * (len(detectors) + len(gains) - 1)]
            for size, found in by_size.items()
        }
        # Once power saturates, the sizes share a row.
        for line, sizes in groupby(lines, key=lines.__getitem__):
            rows.append([title, count, ", ".join(map(str, sizes)), *line])
    add_legend(figure)
    columns = ["Batch", "n", "Size", *detectors, *(" - ".join(pair) for pair in gains)]
    title = (
        f"Percent of batches rejected at level {plan.alpha:g}, in {plan.trials:,} trials "
        f"({plan.clean_trials:,} if clean), "
        f"{'trained on attacked examples' if plan.training else 'from clean images alone'}: {study.title}"
    )
    return ExperimentResult([Table(title, columns, rows, digits=1, scale=100)], figure)


def _detector(name: str, study: Study, plan: Plan) -> BatchDetector:
    detector: BatchDetector
    if name in _TOPOLOGICAL:
        if study.model.class_vectors is None:
            raise ToposentryError(
                f"{name} needs a zero-shot model; for this one give --detector sammd,mmd,me,scf,c2st"
            )
        kind = PerBatchMMD if name.endswith("per-batch") else TopologicalMMD
        detector = kind(plan.loss("tp" if name.startswith("tp") else "mk"))
        check_size(study.splits.holdout + 2 * max(*plan.batch_sizes, plan.training), plan.max_dim)
    elif name in BATCH_DETECTORS:
        detector = BATCH_DETECTORS[name]()
    else:
        names = ", ".join(dict.fromkeys([*BATCH_DETECTORS, *_TOPOLOGICAL]))
        raise ToposentryError(f"'{name}' is no batch detector; choose from: {names}")
    detector.prepare(study.model, study.splits.seed)
    return detector


def _check_sizes(study: Study, plan: Plan) -> None:
    if min(plan.batch_sizes) < MIN_BATCH_SIZE:
        raise ToposentryError(f"the batch size must be at least {MIN_BATCH_SIZE}")
    size = max(plan.batch_sizes)
    if plan.images < 2 * max(size, plan.training) or study.splits.pool < 2 * size + plan.training:
        raise ToposentryError(
            f"batches of {size} beside {plan.training} training images need --images "
            f"{2 * max(size, plan.training)} and --pool {2 * size + plan.training} or more"
        )


def _results(
    study: Study, plan: Plan, detectors: Mapping[str, BatchDetector]
) -> Iterator[tuple[BatchSource, dict[int, Rejections | None]]]:
    """Each attack meets detectors trained on it, and harmless batches meet those of the first."""
    image_sets = list(study.image_sets(plan))
    harmless: list[BatchSource] = [
        "clean",
        "one class",
        *(image_set for image_set in image_sets if image_set.is_harmless),
    ]
    rounds: list[tuple[ImageSet, list[BatchSource]]] = [
        (image_set, [image_set]) for image_set in image_sets if not image_set.is_harmless
    ]
    for trained_on, sources in [*rounds, (image_sets[0], harmless)]:
        trials = Trials(study, plan, detectors, trained_on, sources)
        for source in sources:
            title, by_size = source if isinstance(source, str) else source.title, {}
            with study.progress(f"Testing {title}", len(plan.batch_sizes)) as show:
                for size in plan.batch_sizes:
                    by_size[size] = trials.rejections(source, size)
                    show(len(by_size))
            yield source, by_size


def _draw(plot: Axes, title: str, by_size: Mapping[int, Rejections], plan: Plan) -> None:
    for number, name in enumerate(plan.detectors) if by_size else ():
        values, lows, highs = 100 * np.array([astuple(found.share(name)) for found in by_size.values()]).T
        plot.plot(list(by_size), values, marker=".", color=colour(number), label=name)
        plot.fill_between(list(by_size), lows, highs, color=colour(number), alpha=0.08, linewidth=0)
    if not by_size:
        plot.text(0.5, 0.5, "too few images", ha="center", transform=plot.transAxes)
    plot.axhline(100 * plan.alpha, color="black", linestyle="--", linewidth=0.8)
    plot.set(title=title, xscale="log", xlabel="batch size", ylabel="% rejected", ylim=(-3, 103))
    plot.set_xticks(plan.batch_sizes, map(str, plan.batch_sizes))
    plot.minorticks_off()
