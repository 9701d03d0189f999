"""Patches, written words, universal perturbations and transfer attacks, as docs/tables/everyday-attacks.md.

    python benchmarks/everyday.py DATA

`splits.py` says what DATA holds. A stopped run resumes. Each model takes about an hour on one slow core.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

import everyday_rivals
import tiny
from pages import parse_arguments, write_headline, write_section
from second_model import Case, verdicts
from subjects import own_size, spread
from tiny import sized
from toposentry.arrays import Arrays, join, take
from toposentry.attacks.goals import Goal
from toposentry.attacks.pasting import paste, uniform
from toposentry.attacks.settings import AttackSettings
from toposentry.detectors import DefaultDetector
from toposentry.detectors.default.colour_noise import ColourNoise
from toposentry.detectors.default.pasted_region import PastedRegion
from toposentry.detectors.default.plain_ground import PlainGround
from toposentry.evaluation.calibrated import CalibratedDetector
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.scoring import measure_group
from toposentry.evaluation.study import ImageSet, Study, features_in
from toposentry.images.convert import channels_first, to_levels
from toposentry.models.backends.tokens import MAP_SIDE
from toposentry.models.loaders.second_models import PUBLIC_SIDES, default_name
from toposentry.report.tables import Table
from toposentry.sentry.clean_set import calibrate
from toposentry.stats.intervals import share

INTRODUCTION = """# Everyday attacks

`python benchmarks/everyday.py DATA` writes this page. Each sentry is fitted on 1,000 clean images. Figures
are percentages at alpha 0.05, and brackets hold 95% intervals. Only attacks that fool the guarded model are
counted, and a patch or a word must get its own class. A box is on its target if it covers at least half of
the changed pixels. "Neither kind" is a sentry without the evidence `pasted_region` and `colour_noise`,
or the allowance for a plain ground.
[Results](../explanation/results.md#everyday-attacks) describes the attacks and the rivals, and says what the
figures mean.
"""
PHOTOGRAPHS = {"clip-imagenette": "CLIP, 10 classes", "resnet-imagenet": "ResNet-18, 1,000 classes"}
OTHERS = "clip-cifar10", "cnn-cifar10", "cnn-fashion"
HARMLESS_IMAGES, FITS = sized((100, 10), (10, 2))


class Row(NamedTuple):
    """One attack. It is made anew with each seed, and tried on this many other images each time."""

    title: str
    attack: str
    levels: int
    steps: int
    seeds: int
    images: int
    in_readme: bool = False


def rows_for(name: str) -> list[Row]:
    """CLIP with ten classes is harder to fool without its gradients, and so gets more tries."""
    is_clip = name.startswith("clip")
    patch, tries = 200 if is_clip else 300, 3 if is_clip else 1
    words = [
        Row("Written words", "words", 1, 10, 1, 96, True),
        Row("Faint words", "faint-words", 1, 6, 1, 48),
    ]
    return [
        Row("A patch", "patch", 1, patch, 3, 48, True),
        Row("Two patches", "two-patches", 1, patch, 3, 16),
        *words * is_clip,
        Row("Universal, 10/255", "universal", 10, 300 if is_clip else 200, 1, 96 * tries, True),
        Row("The same, trained through the views", "robust-universal", 10, 200, 1, 96 * tries),
        Row("Transfer, 8/255", "transfer", 8, 24, 1, 160 if is_clip else 96, True),
        Row("The same, from the second model too", "transfer", 8, 24, 1, 32),
        Row("Rescaling", "rescaling", 1, 4, 1, 32, True),
    ]


@dataclass
class Sentries:
    """The sentries of one study, and the images to test them on."""

    case: Case

    @cached_property
    def default(self) -> CalibratedDetector:
        return self.case.sentry("default")

    @cached_property
    def ungated(self) -> CalibratedDetector:
        return self.case.sentry("default", cascade=False)

    @cached_property
    def alone(self) -> CalibratedDetector:
        return self.case.sentry(None)

    def without_the_two(self, second: str | None) -> DefaultDetector:
        """A detector without the evidence for patches and for noise."""
        (detector := DefaultDetector()).second_model = self.case.second(second)
        detector.candidates = [
            kind
            for kind in detector.candidates
            if not isinstance(kind, PastedRegion | PlainGround | ColourNoise)
        ]
        detector.prepare(self.case.study.model, 0)
        return detector

    @cached_property
    def _unaware(self) -> Study:
        """The study of an attacker whose stand-ins do not include the second model."""
        study = self.case.study
        names = [name for name in PUBLIC_SIDES if name != default_name(study.model)]
        return self._with_stand_ins(names)

    def _with_stand_ins(self, names: list[str]) -> Study:
        study = self.case.study
        models = [tiny.load_second_model(name, study.model) for name in names]
        return Study(study.model, study.dataset, study.cache, study.splits, stand_ins=models)

    def attacked(self, row: Row) -> ImageSet:
        study, count = self.case.study, sized(row.images, 48 if row.attack == "patch" else 16)
        if row.attack == "transfer":
            study = self._unaware if row.in_readme else self._with_stand_ins(list(PUBLIC_SIDES))
        budget, steps = f"{sized(row.levels, 100)}/255", sized(row.steps, row.steps // 3)
        settings = AttackSettings.parse(row.attack, budget, steps, at_input_size=False, seed=0)
        originals = study.originals(sized(row.seeds, 1) * count)
        changed = join(
            [
                study.attack(
                    replace(settings, seed=start // count),
                    take(originals, slice(start, start + 16)),
                    None,
                    start,
                )
                for start in range(0, len(originals["numbers"]), 16)
            ]
        )
        fooled = Goal.of(study.model, features_in(originals)).is_reached(features_in(changed)).numpy()
        return ImageSet(row.title, False, len(fooled), take(originals, fooled), take(changed, fooled))


def rate(hits: np.ndarray) -> object:
    return share(hits) if len(hits) else None


def called(sentry: CalibratedDetector, group: Arrays) -> np.ndarray:
    return verdicts(sentry, sentry.scores(group)) if len(group["pixels"]) else np.array([])


def explained(sentry: CalibratedDetector, study: Study, images: ImageSet) -> list[object]:
    """How often an image is `attacked` with its box on the target, and with its earlier class."""
    scores = sentry.detector.score(measure_group(study, sentry.detector, images.changed))
    is_attacked = verdicts(sentry, scores.both()) == "attacked"
    boxes = torch.from_numpy(np.nan_to_num(scores.regions) * MAP_SIDE)
    is_right = scores.recovered == images.originals["logits"].argmax(axis=1)
    return [share(is_attacked & everyday_rivals.is_on_target(boxes, images)), share(is_attacked & is_right)]


def attacks(sentries: Sentries) -> str:
    study, caught, located = sentries.case.study, [], []
    plain = CalibratedDetector(
        "default", sentries.without_the_two(None), study, Plan((1,), (1,), 2, 0.05), study.holdout
    )
    rivals = everyday_rivals.Rivals(study)
    for row in rows_for(sentries.case.name):
        images, is_local = sentries.attacked(row), "patch" in row.attack or "words" in row.attack
        found = [
            called(one, images.changed) for one in (sentries.default, sentries.ungated, sentries.alone, plain)
        ]
        rates = [rate(one == "attacked") for one in found]
        flagged, tries = rate(found[0] != "clean"), f"{images.size} of {images.tried}"
        rival = rivals.caught(images, is_local) if images.size and row.attack != "rescaling" else None
        caught.append([row.title, tries, rates[0], flagged, *rates[1:], rival])
        if is_local and images.size:
            pairs = (explained(one, study, images) for one in (sentries.default, sentries.alone))
            located.append([row.title, *(value for pair in pairs for value in pair)])
        if row.in_readme and images.size:
            cell = f"{rates[0].value:.0%} ({flagged.value:.0%})"
            cells = [cell if name == sentries.case.name else None for name in PHOTOGRAPHS]
            write_headline("attacks", ["Attack", *PHOTOGRAPHS.values()], [row.title, *cells])
    columns = ["Attack", "Succeeded", "Default", "Default, not clean", "No gate", "No second model"]
    text = _table("Called attacked", [*columns, "The same, with neither kind", "Rival"], caught)
    columns = ["Attack", "Box", "Earlier class", "Box, no second model", "Earlier class, no second model"]
    return text + (
        f"\n{_table('Called attacked and explained correctly', columns, located)}" if located else ""
    )


def small_objects(study: Study) -> Arrays:
    """Shrunk photographs on a plain ground, in which the model still sees the photograph's class."""
    originals, generator = study.originals(2 * HARMLESS_IMAGES), torch.Generator().manual_seed(0)
    images = []
    for number, image in enumerate(channels_first(originals["pixels"]) / 255):
        ground = torch.rand(len(image), 1, 1, generator=generator).clamp(min=number % 2).expand_as(image)
        place = uniform(generator, 0.2, 0.8), uniform(generator, 0.2, 0.8)
        images.append(to_levels(paste(ground, image, uniform(generator, 0.05, 0.15), place)))
    group = study.group("Small", torch.stack(images).permute(0, 2, 3, 1).numpy(), 0)
    return take(group, study.predictions(group) == study.predictions(originals))


def harmless(sentries: Sentries) -> str:
    study, rows = sentries.case.study, []
    groups = {"Clean": study.pool} | {
        one.title: one.changed for one in study.overlays(HARMLESS_IMAGES, False)
    }
    for title, group in (groups | {"A small object on a plain ground": small_objects(study)}).items():
        if len(group["pixels"]):
            scores = sentries.default.detector.score(measure_group(study, sentries.default.detector, group))
            found, alone = verdicts(sentries.default, scores.both()), called(sentries.alone, group)
            is_pasted = (found == "attacked") & (np.array(scores.reasons["attacked"]) == PastedRegion.reason)
            hits = found == "attacked", is_pasted, found != "clean", alone == "attacked"
            rows.append([title, str(len(found)), *map(share, hits)])
    columns = ["Images", "n", "Default", "With the reason pasted", "Default, not clean", "No second model"]
    return _table("Called attacked", columns, rows)


def weak_attacks(sentries: Sentries) -> str:
    """What the two kinds of evidence cost on the attacks that are nearest to the threshold."""
    case, columns = sentries.case, []
    levels = 25 if case.images == "fashion-mnist" else 4
    study, sets = (
        case.study,
        [
            case.study.image_set(one, case.count)
            for one in own_size("fgsm", levels) + own_size("minimal", 4 * levels)
        ],
    )
    unfitted = case.detector("default")
    groups = study.holdout, study.pool, *(one.changed for one in sets)
    fitted, *tested = (measure_group(study, unfitted, group) for group in groups)
    for second in ("default", None):
        for detector in (case.detector(second), sentries.without_the_two(second)):
            rates = []
            for seed in range(FITS):
                limit = calibrate(detector, fitted, seed).threshold(0.05)
                rates.append([np.mean(detector.score(one).attacked > limit) for one in tested])
            columns.append(list(map(spread, np.transpose(rates))))
    titles = ["Clean", *(one.title for one in sets)]
    rows = [
        [title, str(len(one["predictions"])), *row]
        for title, one, *row in zip(titles, tested, *columns, strict=True)
    ]
    heads = ["Images", "n", "Default", "With neither kind", "No second model", "The same, with neither kind"]
    title = f"Called attacked: the mean of {FITS} fits, with their 5th and 95th percentiles"
    return Table(title, heads, rows, digits=1, scale=100).markdown()


def locating(sentries: Sentries) -> str:
    local = (row for row in rows_for(sentries.case.name) if row.attack in ("patch", "words", "faint-words"))
    sets = [images for images in map(sentries.attacked, local) if images.size]

    def rows() -> Iterator[list]:
        found = [everyday_rivals.boxes_by_method(sentries.case.study.model, one) for one in sets]
        for method in found[0]:
            pairs = zip(found, sets, strict=True)
            yield [method, *(share(everyday_rivals.is_on_target(own[method], one)) for own, one in pairs)]

    return _table("The box is on its target", ["Method", *(one.title for one in sets)], list(rows()))


def _table(title: str, columns: list[str], rows: list[list]) -> str:
    return Table(title, columns, rows, digits=0, scale=100).markdown()


PARTS = {
    "attacks": ("attacks", attacks),
    "harmless": ("harmless images", harmless),
    "locating": ("ways to find the region", locating),
    "weak": ("weak gradient attacks", weak_attacks),
}


def main() -> None:
    sections = [f"{name}:{part}" for name in PHOTOGRAPHS for part in PARTS]
    arguments = parse_arguments(__doc__, [*sections, *(f"{name}:weak" for name in OTHERS)], can_tune=True)
    fitted = dict[str, Sentries]()
    for section in arguments.only:
        name, part = section.split(":")
        sentries = fitted.setdefault(
            name, Sentries(Case(name, arguments.data, arguments.cache, arguments.tuning))
        )
        title, text = f"{sentries.case.title}: {PARTS[part][0]}", PARTS[part][1](sentries)
        write_section("everyday-attacks", INTRODUCTION, title, text, tuning=arguments.tuning)


if __name__ == "__main__":
    main()
