"""The default detector beside its rivals, as docs/results-tables.md.

    python benchmarks/detection.py DATA

`splits.py` says what DATA holds. A stopped run resumes.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from subjects import CLIP, HARMLESS, Subject, own_size, write_tables
from toposentry.detectors import View
from toposentry.detectors.baselines.simple import PaddingDrift
from toposentry.evaluation import Evaluation
from toposentry.report.tables import Table
from toposentry.stats.intervals import Estimate

INTRODUCTION = """# Tables for the default detector and its rivals

`python benchmarks/detection.py DATA` writes this page, and [Results](results.md) gives the protocol.
Figures are percentages at alpha 0.05, and brackets hold 95% intervals. A detector counts its `attacked`
verdicts unless stated, or its `altered` ones if it gives no other. The default's batches are in
[their own tables](rate-tables.md).
"""
RIVALS = ("padding", "squeezing", "nearest-neighbour", "low-confidence", "lid", "mahalanobis")
WIDE = "padding, wide"
BATCH_SIZES = (5, 10, 20, 50, 100)


def called(row) -> Estimate:
    return (
        row.attacked
        if row.detector in ("default", "padding", WIDE, "squeezing", "raw-graph")
        else row.flagged
    )


def summary(found: Evaluation, names: Sequence[str], attacks: Sequence[str]) -> Table:
    harmless = [source.images for source in found.sources if source.images.startswith(HARMLESS)]
    counts, rows = {source.images: source.count for source in found.sources}, []
    for name in names:
        missed = np.array([1 - called(found.row(title, name)).value for title in attacks])
        # The attacks share their originals, so the spreads are added as if wholly correlated.
        margin = 1.96 * np.mean(np.sqrt(missed * (1 - missed) / [counts[title] for title in attacks]))
        mean = Estimate(missed.mean(), max(0, missed.mean() - margin), min(1, missed.mean() + margin))
        worst = max(harmless, key=lambda title: called(found.row(title, name)).value)
        rows.append([name, mean, called(found.row(worst, name)), worst])
    columns = ["Detector", "Missed, mean of five attacks", "Worst harmless change", "Which is"]
    return Table("Summary", columns, rows, digits=1, scale=100)


def tables(subject: Subject) -> Iterator[Table]:
    names = {name: name for name in ("default", *RIVALS, *["raw-graph"] * subject.is_lenet)}
    # On the CIFAR-10 tuning images, only this much padding spares JPEG.
    names |= {} if subject.is_lenet else {WIDE: PaddingDrift(views=[View(zoom=(0.6, 0.7))])}
    others = own_size("targeted embedding", subject.levels) + own_size("pgd", 102) * subject.is_lenet
    found = subject.evaluate(detectors=names, attacks=subject.attacks + others, batch_sizes=[50], shares=[1])
    yield summary(found, list(names), [settings.title for settings in subject.attacks])

    rows = [
        [
            source.images,
            f"{source.count:,}" + ("" if source.is_harmless else f" of {source.tried:,}"),
            found.row(source.images, "default").flagged,
            *(called(found.row(source.images, name)) for name in names),
        ]
        for source in found.sources
    ]
    yield Table("Single images", ["Images", "n", "default, not clean", *names], rows, digits=0, scale=100)

    harmless = {"One class", *(source.images for source in found.sources if source.is_harmless)}
    batches = {}
    for row in (row for row in found.batches if row.images in harmless and row.detector != "default"):
        batches.setdefault(row.images, []).append(called(row))
    rows = [[title, *values] for title, values in batches.items()]
    yield Table("Harmless batches of 50", ["Images", *list(names)[1:]], rows, digits=0, scale=100)
    if subject.checkpoint != CLIP:
        return

    pgd = [settings for settings in subject.attacks if settings.attack == "pgd"]
    found = subject.evaluate(detectors=["tpsammd"], attacks=pgd, batch_sizes=BATCH_SIZES)
    power = {(row.images, row.changed, row.size, row.detector): called(row) for row in found.batches}
    cases = [(pgd[0].title, size, size) for size in BATCH_SIZES[:-1]] + [(one.title, 5, 100) for one in pgd]
    rows = [
        [
            title,
            f"{changed} of {size}",
            power.get((title, changed, size, "tpsammd")),
        ]
        for title, changed, size in cases
    ]
    yield Table("Attacked batches", ["Attack", "Attacked", "tpsammd"], rows, digits=1, scale=100)


if __name__ == "__main__":
    write_tables(__doc__, "results-tables.md", INTRODUCTION, tables)
