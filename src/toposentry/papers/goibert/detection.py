"""The poster's AUC table, with the controls that show what each figure measures."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.figure import Figure

from toposentry.arrays import Arrays, Floats, take
from toposentry.attacks.registry import find_attack
from toposentry.attacks.run import AttackSettings
from toposentry.evaluation.plan import MIN_SET_SIZE, Plan
from toposentry.evaluation.study import ImageSet, Study, TooFewSuccessesError
from toposentry.papers.goibert.networks import is_lenet_input
from toposentry.papers.goibert.subject import Form, Subject
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats.intervals import Estimate, auc

FORMS: dict[str, Form] = {
    "PD, poster": ("persistence-diagram", {"form": "poster"}),
    "PD, closed bars": ("persistence-diagram", {"form": "poster", "infinite_bars": "close"}),
    "PD, class": ("persistence-diagram", {"form": "class"}),
    "Raw Graph, poster": ("raw-graph", {"form": "poster"}),
    "Raw Graph, class": ("raw-graph", {"form": "class"}),
    "LID": ("lid", {}),
    "Mahalanobis": ("mahalanobis", {}),
}
SUPERVISED = tuple(name for name in FORMS if name != "PD, closed bars")
COMPARISONS = ("against clean", "against noise", "sparing black, against clean")
# For each comparison that could be made, the number of attacked images and each detector's AUC.
Found = dict[str, tuple[int, dict[str, Estimate]]]


@dataclass(frozen=True)
class _Row:
    """An attack's images, clean ones under as much noise, and the attack's images when it spares black."""

    image_set: ImageSet
    noise: Arrays
    sparing: Arrays | None

    def groups(self) -> list[Arrays]:
        return [self.noise, self.image_set.changed, *([] if self.sparing is None else [self.sparing])]


def run(subject: Subject, plan: Plan) -> ExperimentResult:
    study, is_lenet = subject.study, is_lenet_input(subject.trainer.images)
    rows = {settings.title: _row(study, settings, plan.images, is_lenet) for settings in plan.attacks}
    made = {title: row for title, row in rows.items() if row}
    groups = [study.pool, *(group for row in made.values() for group in row.groups())]
    scores = {name: iter(subject.scores(form, groups)) for name, form in FORMS.items()}
    clean = {name: next(found) for name, found in scores.items()}
    unsupervised = {
        title: _compare(
            {name: [clean[name], *(next(found) for _ in row.groups())] for name, found in scores.items()}
        )
        for title, row in made.items()
    }
    accuracy = np.mean(study.pool["logits"].argmax(axis=1) == study.labels(study.pool))
    tables = [
        _table(
            f"Unsupervised AUC: {study.title}, {accuracy:.1%} accurate on the pool",
            list(FORMS),
            rows,
            unsupervised,
        )
    ]
    if plan.training:
        supervised = {title: _supervised(subject, row, plan.training) for title, row in made.items()}
        tables.append(_table(f"Supervised AUC: {study.title}", SUPERVISED, rows, supervised))
    return ExperimentResult(
        tables, _draw(f"Unsupervised AUC: {study.title}", unsupervised, COMPARISONS[: 2 + is_lenet])
    )


def _row(study: Study, settings: AttackSettings, count: int, has_background: bool) -> _Row | None:
    def attempt(settings: AttackSettings) -> ImageSet | None:
        try:
            return study.image_set(settings, count)
        except TooFewSuccessesError:
            return None

    if (image_set := attempt(settings)) is None:
        return None
    can_spare = has_background and find_attack(settings.attack).can_spare_black
    sparing = attempt(replace(settings, spare_black=True)) if can_spare else None
    return _Row(
        image_set, study.noise_like(image_set, settings.at_input_size), sparing.changed if sparing else None
    )


def _supervised(subject: Subject, row: _Row, training: int) -> Found:
    """Trains on the last of the attack's images, at most half, whose originals are then in no test."""
    first = row.image_set.size - min(training, row.image_set.size // 2)
    examples, tested = (
        take(row.image_set.changed, slice(first, None)),
        take(row.image_set.changed, slice(first)),
    )
    groups = [subject.study.pool, row.noise, tested]
    if row.sparing is not None:
        is_new = ~np.isin(row.sparing["numbers"], examples["numbers"])
        groups += [take(row.sparing, is_new)] * bool(is_new.sum() >= MIN_SET_SIZE // 2)
    return _compare({name: subject.scores(FORMS[name], groups, examples) for name in SUPERVISED})


def _compare(scores: Mapping[str, Sequence[Floats]]) -> Found:
    """Each detector's `scores` are of the clean images, and then of a row's groups."""
    found: Found = {}
    for name, (clean, noise, attacked, *sparing) in scores.items():
        pairs = [(clean, attacked), (noise, attacked), *((clean, values) for values in sparing)]
        for comparison, pair in zip(COMPARISONS, pairs, strict=False):
            found.setdefault(comparison, (len(pair[1]), {}))[1][name] = auc(*pair)
    return found


def _table(
    title: str, names: Sequence[str], rows: Mapping[str, _Row | None], results: Mapping[str, Found]
) -> Table:
    lines: list[list[Entry]] = []
    for attack, row in rows.items():
        if row is None:
            lines.append([attack, "too few successes", *[None] * (1 + len(names))])
            continue
        heading = f"{attack} ({row.image_set.size / row.image_set.tried:.1%} succeed)"
        for comparison, (count, estimates) in results[attack].items():
            lines.append([heading, comparison, count, *estimates.values()])
            heading = ""
    return Table(title, ["Attack", "Comparison", "n", *names], lines, digits=3)


def _draw(title: str, results: Mapping[str, Found], comparisons: Sequence[str]) -> Figure:
    figure, plots = panels(title, len(comparisons), len(comparisons))
    figure.set_figheight(1.6 + 0.55 * len(results))
    for plot, comparison in zip(plots, comparisons, strict=True):
        for place, found in enumerate(results.values()):
            for number, (name, point) in enumerate(found.get(comparison, (0, {}))[1].items()):
                height = place + (number - len(FORMS) // 2) / (len(FORMS) + 3)
                plot.plot([point.low, point.high], [height] * 2, color=colour(number), linewidth=1)
                plot.plot(point.value, height, "o", markersize=4, color=colour(number), label=name)
        plot.axvline(0.5, color="black", linestyle="--", linewidth=0.8)
        plot.set_yticks(range(len(results)), list(results) if plot is plots[0] else [""] * len(results))
        plot.set(title=comparison, xlabel="AUC", xlim=(-0.02, 1.02), ylim=(len(results) - 0.5, -0.6))
    add_legend(figure)
    return figure
