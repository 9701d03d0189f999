"""The five pairs of a model and a data set that the default detector is measured on."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import goibert
import splits
import tiny
from pages import attacks, parse_arguments, write_section
from tiny import sized
from toposentry import Model, evaluate
from toposentry.attacks.settings import AttackSettings
from toposentry.detectors.default import DefaultDetector
from toposentry.evaluation import Evaluation
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.datasets import Dataset
from toposentry.evaluation.study import Splits, Study
from toposentry.report.tables import Table
from toposentry.stats.intervals import Estimate

CLIP, RESNET = "timm/vit_base_patch32_clip_224.openai", "timm/resnet18.a1_in1k"
SUBJECTS = {
    "clip-cifar10": ("CLIP ViT-B/32 on CIFAR-10", CLIP, "cifar10"),
    "clip-imagenet": ("CLIP ViT-B/32 on ImageNet", CLIP, "imagenet"),
    "resnet-imagenet": ("ResNet-18 on ImageNet", RESNET, "imagenet"),
    "lenet-mnist": ("LeNet on MNIST", None, "mnist"),
    "lenet-fashion": ("LeNet on Fashion-MNIST", None, "fashion-mnist"),
}
HARMLESS = ("Noise 4/255", "JPEG", "Blur", "Brightness")


def own_size(names: str, *levels: int, steps: int | None = None) -> tuple[AttackSettings, ...]:
    return attacks(names, *levels, steps=steps, at_input_size=False)


@dataclass
class Subject:
    name: str
    data: Path
    cache: Path
    tuning: bool = False

    def __post_init__(self) -> None:
        self.title, self.checkpoint, self.images = SUBJECTS[self.name]
        self.is_lenet = self.checkpoint is None
        # LeNet is cheap, and its weakest attack needs many tries. ImageNet has few images to tune on.
        sizes = (1_400, 600, 500) if self.is_lenet else (480, 120, 60) if self.tuning else (1_400, 600, 200)
        self.holdout, self.pool, self.count = sized(sizes, (110, 50, 16))

    @cached_property
    def dataset(self) -> Dataset:
        return splits.dataset(self.data, self.images, tuning=self.tuning)

    @cached_property
    def model(self) -> Model:
        if self.checkpoint is None:
            return goibert.subject_for(self.images, self.data, self.cache).study.model
        return tiny.load_model(self.checkpoint, self.dataset.classes)

    @property
    def levels(self) -> int:
        """The usual budget: the poster's 0.1, or 4/255."""
        return 25 if self.is_lenet else 4

    @property
    def attacks(self) -> tuple[AttackSettings, ...]:
        """The five that misses are averaged over."""
        small, bound, steps = (3, 102, 20) if self.is_lenet else (1, 16, 10)
        return (
            own_size("fgsm", self.levels)
            + own_size("pgd", small, self.levels)
            + own_size("apgd", self.levels, steps=steps)
            + own_size("minimal", bound)
        )

    def detector(self) -> DefaultDetector:
        """A new default detector, ready to measure."""
        (detector := DefaultDetector()).prepare(self.model, 0)
        return detector

    def study(self) -> Study:
        """The same splits and cache as `evaluate`."""
        return Study(self.model, self.dataset, Cache(self.cache), Splits(self.holdout, self.pool))

    def evaluate(self, **options: object) -> Evaluation:
        usual = {"holdout": self.holdout, "pool": self.pool, "count": self.count, "cache": self.cache}
        usual |= sized({}, {"trials": 2})
        return evaluate(self.model, self.dataset, **usual | options)


def spread(values: np.ndarray) -> Estimate:
    return Estimate(float(np.mean(values)), *np.quantile(values, [0.05, 0.95]).tolist())


def write_tables(
    description: str,
    page: str,
    introduction: str,
    tables: Callable[[Subject], Iterable[Table]],
    names: Sequence[str] = tuple(SUBJECTS),
) -> None:
    """Run a benchmark's command, which writes a section of `page` per subject. Tuning runs are printed."""
    arguments = parse_arguments(description, names, can_tune=True)
    for name in arguments.only:
        subject = Subject(name, arguments.data, arguments.cache, arguments.tuning)
        text = "\n".join(table.markdown() for table in tables(subject))
        write_section(page, introduction, subject.title, text, tuning=subject.tuning)
