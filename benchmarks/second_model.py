"""What the second model adds, and which attackers it stops, as docs/tables/second-model.md.

    python benchmarks/second_model.py DATA

`splits.py` says what DATA holds. A stopped run resumes. The sections on informed attackers take many hours on
a processor, so choose them with `--only`, and their size with `--images`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from timeit import timeit
from typing import NamedTuple

import numpy as np
import torch

import splits
import tiny
from opinion_ablation import rivals
from pages import argument_parser, write_section
from small_cnn import small_cnn
from subjects import CLIP, RESNET, own_size, spread
from tiny import sized
from toposentry import Model
from toposentry.arrays import Arrays, join, take
from toposentry.attacks.evasion import Evasion
from toposentry.attacks.goals import Goal
from toposentry.attacks.task import AttackTask, features_of
from toposentry.detectors import DefaultDetector
from toposentry.detectors.default.disagreement import comparison_of
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.calibrated import CalibratedDetector
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.protocol import harmless_sets
from toposentry.evaluation.scoring import measure_group, measure_pixels
from toposentry.evaluation.study import ImageSet, Splits, Study, features_in
from toposentry.images.convert import channels_first
from toposentry.models.loaders.second_models import PUBLIC_SIDES, default_name
from toposentry.report.tables import Table
from toposentry.sentry.clean_set import calibrate
from toposentry.stats.intervals import auc, share

INTRODUCTION = """# The second model

`python benchmarks/second_model.py DATA` writes this page. Each sentry is fitted on 1,000 clean images.
Figures are percentages, brackets hold 95% intervals, and only attacks that fool the guarded model are
counted. [Threats](../explanation/threats.md) describes the informed attackers, and
[Results](../explanation/results.md#the-second-model) says what the figures mean.
"""
PRIVATE = "google/vit-base-patch16-224"
CASES = {
    "clip-imagenette": ("CLIP ViT-B/32 on Imagenette", CLIP, "imagenette"),
    "clip-cifar10": ("CLIP ViT-B/32 on CIFAR-10", CLIP, "cifar10"),
    "clip-close": ("CLIP ViT-B/32 on ten close classes of CIFAR-100", CLIP, "close-classes"),
    "clip-imagenet": ("CLIP ViT-B/32 on ImageNet", CLIP, "imagenet"),
    "resnet-imagenet": ("ResNet-18 on ImageNet", RESNET, "imagenet"),
    "cnn-cifar10": ("A small CNN on CIFAR-10", None, "cifar10"),
    "cnn-fashion": ("A small CNN on Fashion-MNIST", None, "fashion-mnist"),
}


class Attacker(NamedTuple):
    title: str
    levels: int = 4
    steps: int = 240
    has_file: bool = False
    is_random: bool = False
    aims_at_gate: bool = True


_WITHOUT_FILE = {
    "informed": Attacker("an attacker without the file"),
    "random": Attacker("an attacker without the file, at a random class", is_random=True),
    "stronger": Attacker("an attacker without the file, at 8/255", levels=8),
}
ATTACKERS = {
    **_WITHOUT_FILE,
    **{
        f"{name}-views": one._replace(title=f"{one.title}, through the views", aims_at_gate=False)
        for name, one in _WITHOUT_FILE.items()
    },
    "file": Attacker("an attacker with the file", steps=160, has_file=True),
}
ALPHAS = sized((0.05, 0.01, 0.001), (0.05,))
GROUP = sized(8, 2)
RARE_IMAGES, RARE_FITS = sized((6_000, 20), (200, 2))


@dataclass
class Case:
    name: str
    data: Path
    cache: Path
    tuning: bool

    def __post_init__(self) -> None:
        self.title, self.checkpoint, self.images = CASES[self.name]
        self.pool, self.count = sized((200, 64) if self.checkpoint else (500, 200), (20, 12))

    @cached_property
    def study(self) -> Study:
        dataset = splits.dataset(self.data, self.images, tuning=self.tuning)
        if self.checkpoint is None:
            model = small_cnn(self.data, self.images, self.cache)
        else:
            model = tiny.load_model(self.checkpoint, dataset.classes)
        holdout = sized(1_000 if dataset.size > 1_500 else 400 if dataset.size > 600 else 300, 110)
        pool = min(self.pool, dataset.size - holdout - self.count)
        return Study(model, dataset, Cache(self.cache), Splits(holdout, pool))

    def attacked(self) -> list[ImageSet]:
        levels = 25 if self.images == "fashion-mnist" else 4
        attacks = own_size("fgsm", levels) + own_size("minimal", 4 * levels) + own_size("pgd", levels)
        return [self.study.image_set(one, self.count) for one in attacks]

    def second(self, name: str | None) -> Model | None:
        model = self.study.model
        return name and tiny.load_second_model(default_name(model) if name == "default" else name, model)

    def detector(self, second: str | None, *, cascade: bool = True) -> DefaultDetector:
        (detector := DefaultDetector(cascade=cascade)).second_model = self.second(second)
        detector.prepare(self.study.model, 0)
        return detector

    def sentry(self, second: str | None, *, cascade: bool = True) -> CalibratedDetector:
        """The default detector with this second model, fitted as `Sentry.fit` does."""
        detector = self.detector(second, cascade=cascade)
        return CalibratedDetector(
            "default", detector, self.study, Plan((1,), (1,), 2, 0.05), self.study.holdout
        )


def verdicts(sentry: CalibratedDetector, scores: np.ndarray, alpha: float = 0.05) -> np.ndarray:
    return np.array([judged.verdict(alpha) for judged in sentry.calibration.judge_images(scores)])


def described(sentry: CalibratedDetector) -> str:
    test, name = sentry.detector.disagreement, sentry.detector.second_model.recipe.source.name
    gate = sentry.detector.gate
    opened = (
        f"The gate opens for {gate.open_share:.0%} of the calibration images" if gate else "There is no gate"
    )
    return f"`{name}` compares {test.opinion.compares}, with an agreement of {test.agreement:.1%}. {opened}."


def ordinary(case: Case) -> str:
    """Ordinary attacks and harmless changes, without a second model and with the default one."""
    study = case.study
    sets = [*case.attacked(), *harmless_sets(study, (), case.count, False)]
    without, ungated, default = (
        case.sentry(None),
        case.sentry("default", cascade=False),
        case.sentry("default"),
    )
    alphas = [alpha for alpha in ALPHAS if alpha >= default.calibration.smallest_alpha]
    rows = []
    for title, group in {"Clean": study.pool, **{one.title: one.changed for one in sets}}.items():
        before = [share(verdicts(one, one.scores(group)) == "attacked") for one in (without, ungated)]
        after = default.scores(group)
        attacked = [share(verdicts(default, after, alpha) == "attacked") for alpha in alphas]
        flagged = share(verdicts(default, after) != "clean")
        rows.append([title, str(after.shape[1]), *before, *attacked, flagged])
    columns = [
        "Images",
        "n",
        "No second model, 0.05",
        "No gate, 0.05",
        *(f"Default, {alpha}" for alpha in alphas),
    ]
    table = Table(
        "Called attacked, by alpha", [*columns, "Default, not clean at 0.05"], rows, digits=0, scale=100
    )
    return f"{described(default)}\n\n{table.markdown()}"


def ablation(case: Case) -> str:
    """The doubt alone, under each way to compare the two models."""
    study, detector, sets = case.study, case.sentry("default").detector, case.attacked()[:2]
    groups = study.holdout, study.pool, *(one.changed for one in sets)
    measured = (measure_group(study, detector, group) for group in groups)
    fitted, *tested = (comparison_of({name: torch.tensor(one[name]) for name in one}) for one in measured)
    ways = {"The fit's choice": detector.disagreement.opinion.doubt} | rivals(fitted, len(study.model.labels))
    rows = []
    for title, doubt in ways.items():
        clean, *attacked = (doubt(seen).numpy() for seen in tested)
        rows.append([title, *(auc(clean, one) for one in attacked)])
    return Table(
        "AUC of the doubt alone", ["Doubt", *(one.title for one in sets)], rows, digits=1, scale=100
    ).markdown()


def rare(case: Case) -> str:
    """False positives at the lowest alpha. The second model is slow, and so gets fewer images."""
    study, rows = case.study, []
    pixels = splits.training_set(case.data, case.images)[0]
    for title, second, count in (("No second model", None, len(pixels)), ("Default", "default", RARE_IMAGES)):
        detector = case.detector(second)
        clean, rates = measure_group(study, detector, {"pixels": pixels[:count]}), []
        for seed in range(RARE_FITS):
            fitted, left = np.split(np.random.default_rng(seed).permutation(count), [study.splits.holdout])
            calibration = calibrate(detector, take(clean, fitted), seed)
            p_values = calibration.per_share(
                0, calibration.p_values(0, detector.score(take(clean, left)).attacked)
            )
            rates.append(np.mean(p_values <= ALPHAS[-1]))
        rows.append(
            [title, f"{len(left):,}", spread(np.array(rates)), f"{np.sum(np.array(rates) <= ALPHAS[-1])}"]
        )
    title = f"Alpha {ALPHAS[-1]}: the mean of {RARE_FITS} fits, with their 5th and 95th percentiles"
    return Table(
        title, ["Sentry", "Clean images", "Attacked", "Fits within alpha"], rows, digits=3, scale=100
    ).markdown()


def cost(case: Case) -> str:
    """The time of the model passes, without the cache and without reading files."""
    study, detectors = case.study, [case.sentry(second).detector for second in (None, "default")]
    runs = [partial(measure_pixels, study.model, one, study.pool["pixels"][:32]) for one in detectors]
    without, default = np.min([[timeit(run, number=1) for run in runs] for _ in range(sized(3, 1))], axis=0)
    return (
        f"The default second model makes a scan's model passes take {default / without:.2f} times as long.\n"
    )


def search(study: Study, evasion: Evasion, group: Arrays, levels: int, checkpoints: list[int]) -> Arrays:
    """Return what the attacker would submit after each number of steps, at the model's input size."""
    sources, generator = (
        list(study.sources(group, False)),
        torch.Generator().manual_seed(int(group["numbers"][0])),
    )
    with torch.no_grad():
        goal = Goal.of(study.model, features_of(study.model, sources))
    task = AttackTask(study.model, sources, goal, levels, checkpoints[-1], False, generator)
    return {
        str(step): study.resized(
            one.checked[1] if evasion.has_second else one.submissions()[0] for one in attempts
        )
        for step, attempts in enumerate(evasion.search(task, 1))
        if step in checkpoints
    }


def informed(case: Case, attacker: str, count: int) -> str:
    """One attacker who knows the detector, against sentries with each second model."""
    _, levels, steps, has_file, is_random, aims_at_gate = ATTACKERS[attacker]
    study, levels = case.study, sized(levels, 80)
    checkpoints = sized([steps // 8, steps // 4, steps // 2, 3 * steps // 4, steps], [1, 3])
    names = {"No second model": None} | ({} if has_file else {name: name for name in PUBLIC_SIDES})
    names |= {"The default": "default"} if has_file else {f"{PRIVATE}, private": PRIVATE}
    sentries = {title: case.sentry(name) for title, name in names.items()}
    target = list(sentries.values())[-1]
    key = b"experiments" if has_file else b"attacker"
    aims = {"is_random": is_random, "aims_at_gate": aims_at_gate}
    evasion = Evasion(target.detector, target.calibration, key, has_second=has_file, has_detail=False, **aims)
    # The attacker is even given the sentry's own clean images to fit its stand-ins on.
    stand_ins = [study.with_cache(case.second(name)) for name in PUBLIC_SIDES]
    evasion = evasion.with_stand_ins(
        study.cached_model, stand_ins, partial(channels_first, study.holdout["pixels"])
    )

    originals, parts = study.originals(count), []
    recipe, code = (study.identity, study.splits, attacker, checkpoints), code_digest(search, Evasion)
    for start in range(0, count, GROUP):
        group = take(originals, slice(start, start + GROUP))
        run = partial(search, study, evasion, group, levels, checkpoints)
        parts.append(study.cache.get(recipe, group["pixels"], run, code=code))

    def rows() -> Iterator[list]:
        yield [
            "Clean images",
            None,
            *(share(verdicts(one, one.clean) != "clean") for one in sentries.values()),
        ]
        for step, images in sorted(join(parts).items(), key=lambda item: int(item[0])):
            group = study.group("Attacked", images, 0)
            fooled = Goal.of(study.model, features_in(originals)).is_reached(features_in(group)).numpy()
            flagged = (verdicts(one, one.scores(group))[fooled] != "clean" for one in sentries.values())
            yield [
                f"After {step} steps",
                share(fooled),
                *(share(one) if len(one) else None for one in flagged),
            ]

    title = f"Not clean at alpha 0.05, by second model: {count} images within {levels}/255"
    table = Table(title, ["Images", "Fool the model", *sentries], list(rows()), digits=0, scale=100)
    return f"{described(target)}\n\n{table.markdown()}"


PARTS = {"ablation": ("ways to compare", ablation), "rare": ("a low alpha", rare), "cost": ("cost", cost)}


def main() -> None:
    parts = [f"{case}:{part}" for case in CASES for part in ("ablation", "cost", *ATTACKERS)]
    parser = argument_parser(__doc__, [*CASES, "cnn-fashion:rare", *parts], can_tune=True)
    parser.add_argument(
        "--images", type=int, default=sized(64, 2), help="the images for an informed attacker"
    )
    arguments = parser.parse_args()
    for section in arguments.only:
        name, _, part = section.partition(":")
        case = Case(name, arguments.data, arguments.cache, arguments.tuning)
        if part in ATTACKERS:
            title, text = f"{case.title}: {ATTACKERS[part].title}", informed(case, part, arguments.images)
        elif part:
            title, text = f"{case.title}: {PARTS[part][0]}", PARTS[part][1](case)
        else:
            title, text = case.title, ordinary(case)
        write_section("second-model", INTRODUCTION, title, text, tuning=case.tuning)


if __name__ == "__main__":
    main()
