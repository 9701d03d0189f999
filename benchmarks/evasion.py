"""Attackers who know the default detector or have another model, as docs/tables/evasion.md.

    python benchmarks/evasion.py DATA

`splits.py` says what DATA holds. A stopped run resumes.
"""

from collections.abc import Iterator

from subjects import CLIP, RESNET, Subject, own_size, write_tables
from tiny import load_model, sized
from toposentry import Evader
from toposentry.evaluation import Evaluation
from toposentry.report.tables import Table

INTRODUCTION = """# Attackers who know the detector

`python benchmarks/evasion.py DATA` writes this page. Figures are percentages at alpha 0.05, and brackets hold
95% intervals.
"""
QUICK = {"detectors": "default", "batch_sizes": [1], "trials": 2}


def verdicts(title: str, found: Evaluation, count: int) -> Table:
    """Of the first `count` sets of images."""
    rows = [
        [row.images, f"{source.count:,} of {source.tried:,}", row.attacked, row.flagged]
        for source, row in zip(found.sources[:count], found.images, strict=False)
    ]
    return Table(title, ["Images", "n", "Attacked", "Not clean"], rows, digits=0, scale=100)


def tables(subject: Subject) -> Iterator[Table]:
    images, steps = sized((200, 400) if subject.is_lenet else (32, 40), (2, 2))
    evader = Evader(f"{subject.levels}/255", images, steps)
    for mixed, reference in ((False, "clean"), (True, "clean, noisy and recompressed")):
        found = subject.evaluate(attacks=own_size("pgd", subject.levels), evade=evader, mixed=mixed, **QUICK)
        columns = ["Attacker", "Steps", "Fool the model", "Of those: attacked", "Altered", "Clean"]
        rows = [
            [row.attacker, row.steps, row.fooled, row.attacked, row.altered, row.clean]
            for row in found.evasions
        ]
        title = f"{images} images attacked within {evader.eps}; fitted on {reference} images"
        yield Table(title, columns, rows, digits=0, scale=100)
    yield verdicts("The mixed fit, without an attacker who knows it", found, 4)
    if subject.images == "imagenet":
        other = load_model(RESNET if subject.checkpoint == CLIP else CLIP, subject.dataset.classes)
        found = subject.evaluate(attacks=own_size("pgd", 8), transfer=other, count=sized(40, 10), **QUICK)
        yield verdicts("Transfer from another model, with the clean fit", found, 2)


if __name__ == "__main__":
    write_tables(__doc__, "evasion", INTRODUCTION, tables)
