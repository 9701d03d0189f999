"""Estimates how often the batch detectors catch attacked batches, and how often they reject clean ones.

This reproduces Figs. 7 to 9 and Table 2 of Vu et al., "Topological Signatures of Adversaries in Multimodal
Alignments". A batch detector is a two-sample test, which rejects a batch that differs from clean images. Its
power is the share of attacked batches that it rejects.
"""

from collections.abc import Iterator, Mapping
from dataclasses import astuple
from itertools import groupby

import numpy as np
from matplotlib.axes import Axes

from toposentry.detectors import BATCH_DETECTORS, BatchDetector
from toposentry.detectors.batch.topological import PerBatchMMD, TopologicalMMD
from toposentry.errors import ToposentryError
from toposentry.evaluation.study import Study
from toposentry.evaluation.trials import BatchSource, Rejections, Trials
from toposentry.papers.vu.settings import VuSettings
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.sentry.reference import MIN_BATCH_SIZE
from toposentry.topology.cycles import check_size

ALPHA = 0.05
# The table shows the difference in rejection rate for these pairs of detectors. The paper compares tpsammd
# with sammd. mmd differs from tpsammd only by lacking the topological factor of the kernel.
GAINS = (("tpsammd", "sammd"), ("tpsammd", "mmd"))
_TOPOLOGICAL = ("tpsammd", "mksammd", "tpsammd-per-batch", "mksammd-per-batch")


def run(study: Study, settings: VuSettings) -> ExperimentResult:
    """Tabulate and plot how often each of `settings.detectors` rejects a batch, for each batch size.

    There are four kinds of batch: attacked images, clean images, clean images of one predicted class, and
    images under a harmless change (noise, JPEG compression or blur).
    """
    detectors = {name: _detector(name, study, settings) for name in settings.detectors}
    _check_sizes(study, settings)
    vectors = study.texts if any(name in _TOPOLOGICAL for name in detectors) else None
    for detector in detectors.values():
        detector.set_holdout(study.holdout, vectors)
    results = list(_results(study, settings, detectors))

    gains = [pair for pair in GAINS if set(pair) <= detectors.keys()]
    figure, plots = panels(f"Batches rejected at level {ALPHA:g}: {study.title}", len(results), 4)
    rows: list[list[Entry]] = []
    for plot, (title, count, by_size) in zip(plots, results, strict=True):
        _draw(plot, title, {size: found for size, found in by_size.items() if found}, settings)
        lines: dict[int, list[Entry]] = {
            size: [*map(found.share, detectors), *(found.gain(*pair) for pair in gains)]
            if found
            else ["too few images", *[None] * (len(detectors) + len(gains) - 1)]
            for size, found in by_size.items()
        }
        # Consecutive batch sizes with the same results, such as 100% rejected, share a row.
        for line, sizes in groupby(lines, key=lines.__getitem__):
            rows.append([title, count, ", ".join(map(str, sizes)), *line])
    add_legend(figure)
    columns = ["Batch", "n", "Size", *detectors, *(" - ".join(pair) for pair in gains)]
    title = (
        f"Percent of batches rejected at level {ALPHA:g}, in {settings.trials:,} trials "
        f"({settings.clean_trials:,} if clean), "
        f"{'trained on attacked examples' if settings.training else 'from clean images alone'}: {study.title}"
    )
    return ExperimentResult([Table(title, columns, rows, digits=1, scale=100)], figure)


def _detector(name: str, study: Study, settings: VuSettings) -> BatchDetector:
    detector: BatchDetector
    if name in _TOPOLOGICAL:
        if study.model.class_vectors is None:
            raise ToposentryError(
                f"{name} needs a zero-shot model; for this one give --detector sammd,mmd,me,scf,c2st"
            )
        kind = PerBatchMMD if name.endswith("per-batch") else TopologicalMMD
        detector = kind(settings.loss("tp" if name.startswith("tp") else "mk"))
        check_size(study.splits.holdout + 2 * max(*settings.batch_sizes, settings.training), settings.max_dim)
    elif name in BATCH_DETECTORS:
        detector = BATCH_DETECTORS[name]()
    else:
        names = ", ".join(dict.fromkeys([*BATCH_DETECTORS, *_TOPOLOGICAL]))
        raise ToposentryError(f"'{name}' is no batch detector; choose from: {names}")
    detector.prepare(study.model, study.splits.seed)
    return detector


def _check_sizes(study: Study, settings: VuSettings) -> None:
    if min(settings.batch_sizes) < MIN_BATCH_SIZE:
        raise ToposentryError(f"the batch size must be at least {MIN_BATCH_SIZE}")
    size = max(settings.batch_sizes)
    if settings.images < 2 * max(size, settings.training) or study.splits.pool < 2 * size + settings.training:
        raise ToposentryError(
            f"batches of {size} beside {settings.training} training images need --images "
            f"{2 * max(size, settings.training)} and --pool {2 * size + settings.training} or more"
        )


def _results(
    study: Study, settings: VuSettings, detectors: Mapping[str, BatchDetector]
) -> Iterator[tuple[str, int, dict[int, Rejections | None]]]:
    """Yield the title of each kind of batch, its number of images, and its rejections by batch size.

    Each attack is tested with detectors that were trained on it. Clean and harmlessly changed batches are
    tested with the detectors that were trained on the first attack.
    """
    image_sets = settings.image_sets(study)
    harmless: list[BatchSource] = ["clean", "one class", *(one for one in image_sets if one.is_harmless)]
    attacked = [(one, list[BatchSource]([one])) for one in image_sets if not one.is_harmless]
    for trained_on, sources in [*attacked, (image_sets[0], harmless)]:
        trials = Trials(study, detectors, trained_on, sources, ALPHA, settings.training)
        for source in sources:
            title = source.capitalize() if isinstance(source, str) else source.title
            count, by_size = settings.clean_trials if source == "clean" else settings.trials, {}
            with study.progress(f"Testing {title}", len(settings.batch_sizes)) as show:
                for size in settings.batch_sizes:
                    by_size[size] = trials.rejections(source, size, count)
                    show(len(by_size))
            yield title, study.splits.pool if isinstance(source, str) else source.size, by_size


def _draw(plot: Axes, title: str, by_size: Mapping[int, Rejections], settings: VuSettings) -> None:
    for number, name in enumerate(settings.detectors) if by_size else ():
        values, lows, highs = 100 * np.array([astuple(found.share(name)) for found in by_size.values()]).T
        plot.plot(list(by_size), values, marker=".", color=colour(number), label=name)
        plot.fill_between(list(by_size), lows, highs, color=colour(number), alpha=0.08, linewidth=0)
    if not by_size:
        plot.text(0.5, 0.5, "too few images", ha="center", transform=plot.transAxes)
    plot.axhline(100 * ALPHA, color="black", linestyle="--", linewidth=0.8)
    plot.set(title=title, xscale="log", xlabel="batch size", ylabel="% rejected", ylim=(-3, 103))
    plot.set_xticks(settings.batch_sizes, map(str, settings.batch_sizes))
    plot.minorticks_off()
