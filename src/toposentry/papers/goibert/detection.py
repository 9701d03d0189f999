"""Reproduces the AUC table in the poster of Goibert et al., "Detecting by Dissecting".

Attacked images are compared with clean ones, as in the poster. Two further comparisons show what a detector
responds to. One compares them with images under noise of the same size. The other uses attacks that leave
black pixels unchanged, because a change to a black background is easy to detect.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from matplotlib.figure import Figure

from toposentry.arrays import Arrays, Floats, take
from toposentry.attacks.registry import find_attack
from toposentry.attacks.settings import AttackSettings
from toposentry.evaluation.plan import MIN_SET_SIZE
from toposentry.evaluation.study import ImageSet, Study, TooFewSuccessesError
from toposentry.papers.goibert.networks import is_lenet_input
from toposentry.papers.goibert.settings import GoibertSettings
from toposentry.papers.goibert.subject import Form, Subject
from toposentry.report.tables import Entry, ExperimentResult, Table, add_legend, colour, panels
from toposentry.stats.intervals import Estimate, auc

# PD is the persistence diagram detector. Each graph detector has the poster's form and a per-class form.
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
# For each comparison that could be made, this gives the number of attacked images and each detector's AUC.
_AUCs = dict[str, tuple[int, dict[str, Estimate]]]


@dataclass(frozen=True)
class _Images:
    """The images that one attack's rows of the table are computed from.

    Attributes:
        image_set: The attack's images.
        noise: Clean images under noise that is as large as the attack.
        sparing: The images of the same attack when it leaves black pixels unchanged. The list has one group
            of images, or is empty if that attack cannot be made.
    """

    image_set: ImageSet
    noise: Arrays
    sparing: list[Arrays]

    def groups(self) -> list[Arrays]:
        return [self.noise, self.image_set.changed, *self.sparing]


def run(subject: Subject, settings: GoibertSettings) -> ExperimentResult:
    """Tabulate each detector's AUC for each attack, without and with attacked examples to train on."""
    study, is_lenet = subject.study, is_lenet_input(subject.trainer.images)
    attacks = {one.title: _attack_images(study, one, settings.images, is_lenet) for one in settings.attacks}
    successful = {title: images for title, images in attacks.items() if images}
    groups = [study.pool, *(group for images in successful.values() for group in images.groups())]
    # Each detector is fitted once, and its scores are then handed out in the order of the groups.
    scores = {name: iter(subject.scores(form, groups)) for name, form in FORMS.items()}
    clean, unsupervised = {name: next(found) for name, found in scores.items()}, {}
    for title, images in successful.items():
        count = len(images.groups())
        unsupervised[title] = _compare({name: [clean[name], *islice(scores[name], count)] for name in FORMS})
    accuracy = np.mean(study.pool["logits"].argmax(axis=1) == study.labels(study.pool))
    heading = f"Unsupervised AUC: {study.title}"
    tables = [_table(f"{heading}, {accuracy:.1%} accurate on the pool", list(FORMS), attacks, unsupervised)]
    if settings.training:
        supervised = {key: _supervised(subject, one, settings.training) for key, one in successful.items()}
        tables.append(_table(f"Supervised AUC: {study.title}", SUPERVISED, attacks, supervised))
    return ExperimentResult(tables, _draw(heading, unsupervised, COMPARISONS[: 2 + is_lenet]))


def _attack_images(study: Study, attack: AttackSettings, count: int, is_lenet: bool) -> _Images | None:
    """Return the images for one attack, or None if it succeeds too seldom.

    Only LeNet's images have a black background that an attack could spare.
    """
    try:
        image_set = study.image_set(attack, count)
    except TooFewSuccessesError:
        return None
    sparing = []
    if is_lenet and find_attack(attack.attack).can_spare_black:
        with suppress(TooFewSuccessesError):
            sparing.append(study.image_set(replace(attack, spare_black=True), count).changed)
    return _Images(image_set, study.noise_like(image_set, attack.at_input_size), sparing)


def _supervised(subject: Subject, images: _Images, training: int) -> _AUCs:
    """Train on the last `training` attacked images, and compute AUCs on those made from other originals.

    At most half of the attack's images are used for training.
    """
    attacked, size = images.image_set.changed, images.image_set.size
    first = size - min(training, size // 2)
    examples = take(attacked, slice(first, None))
    groups = [subject.study.pool, images.noise, take(attacked, slice(first))]
    for sparing in images.sparing:
        if (is_new := ~np.isin(sparing["numbers"], examples["numbers"])).sum() >= MIN_SET_SIZE // 2:
            groups.append(take(sparing, is_new))
    return _compare({name: subject.scores(FORMS[name], groups, examples) for name in SUPERVISED})


def _compare(scores: Mapping[str, Sequence[Floats]]) -> _AUCs:
    """Compute each detector's AUCs from its scores of the clean images and of an attack's `groups`."""
    found: _AUCs = {}
    for name, (clean, noise, attacked, *sparing) in scores.items():
        pairs = [(clean, attacked), (noise, attacked), *((clean, values) for values in sparing)]
        for comparison, pair in zip(COMPARISONS, pairs, strict=False):
            found.setdefault(comparison, (len(pair[1]), {}))[1][name] = auc(*pair)
    return found


def _table(
    title: str, names: Sequence[str], attacks: Mapping[str, _Images | None], results: Mapping[str, _AUCs]
) -> Table:
    lines: list[list[Entry]] = []
    for attack, images in attacks.items():
        if images is None:
            lines.append([attack, "too few successes", *[None] * (1 + len(names))])
            continue
        heading = f"{attack} ({images.image_set.size / images.image_set.tried:.1%} succeed)"
        for comparison, (count, estimates) in results[attack].items():
            lines.append([heading, comparison, count, *estimates.values()])
            heading = ""
    return Table(title, ["Attack", "Comparison", "n", *names], lines, digits=3)


def _draw(title: str, results: Mapping[str, _AUCs], comparisons: Sequence[str]) -> Figure:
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
