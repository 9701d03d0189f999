"""The default detector beside its rivals, as docs/tables/detection.md.

    python benchmarks/detection.py DATA

`splits.py` says what DATA holds. A stopped run resumes.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from pages import write_headline
from subjects import CLIP, HARMLESS, Subject, own_size, write_tables
from toposentry.detectors import View
from toposentry.detectors.baselines.simple import PaddingDrift
from toposentry.evaluation import Evaluation
from toposentry.report.tables import Table
from toposentry.stats.intervals import Estimate

INTRODUCTION = """# The default detector and its rivals

`python benchmarks/detection.py DATA` writes this page. Figures are percentages at alpha 0.05, and brackets
hold 95% intervals. Unless a column says otherwise, it counts a detector's `attacked` verdicts, or the
`altered` ones of a detector that never says `attacked`. The default detector's batches are [on their own
page](rates.md).
"""
RIVALS = ("padding", "squeezing", "nearest-neighbour", "low-confidence", "lid", "mahalanobis")
WIDE = "padding, wide"
BATCH_SIZES = (5, 10, 20, 50, 100)
MAX_HARMLESS_RATE = 0.1
HEADLINE = (
    "Model and data",
    "toposentry misses",
    "Best rival misses",
    "Harmless images called attacked, at worst",
)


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


def headline(subject: Subject, table: Table) -> list[str]:
    """Return the README's row. The best rival misses least, among those that spare harmless images."""
    own, *others = table.rows
    rivals = [row for row in others if row[0] != "raw-graph" and row[2].value <= MAX_HARMLESS_RATE]
    best = min(rivals, key=lambda row: row[1].value, default=None)
    rival = f"{best[1].value:.1%} ({best[0]})" if best else "none qualifies"
    return [subject.title, f"{own[1].value:.1%}", rival, f"{own[2].value:.1%}"]


def tables(subject: Subject) -> Iterator[Table]:
    names = {name: name for name in ("default", *RIVALS, *["raw-graph"] * subject.is_lenet)}
    # On the CIFAR-10 tuning images, only this much padding spares JPEG.
    names |= {} if subject.is_lenet else {WIDE: PaddingDrift(views=[View(zoom=(0.6, 0.7))])}
    others = own_size("targeted embedding", subject.levels) + own_size("pgd", 102) * subject.is_lenet
    found = subject.evaluate(detectors=names, attacks=subject.attacks + others, batch_sizes=[50], shares=[1])
    yield (table := summary(found, list(names), [settings.title for settings in subject.attacks]))
    if not subject.tuning:
        write_headline("detection", HEADLINE, headline(subject, table))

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
    write_tables(__doc__, "detection", INTRODUCTION, tables)
