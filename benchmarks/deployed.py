"""Multi-label, embedding and exported models, protected classes and `recovered`, as docs/tables/deployed.md.

    python benchmarks/deployed.py DATA [--only SECTION...] [--tuning]

`splits.py` says what DATA holds. A stopped run resumes.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import splits
import tiny
from pages import parse_arguments, write_section
from subjects import CLIP, HARMLESS, RESNET, Subject, own_size, spread
from tiny import sized
from toposentry import Model, Sentry, evaluate, load_model, wrap
from toposentry.arrays import join, take
from toposentry.demo.digits import trained_model
from toposentry.detectors import DefaultDetector
from toposentry.evaluation import Evaluation
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.datasets import Dataset
from toposentry.evaluation.scoring import KEY, measure_group
from toposentry.evaluation.study import Splits, Study
from toposentry.images.convert import channels_first
from toposentry.report.tables import Table
from toposentry.sentry.clean_set import calibrate
from toposentry.stats.intervals import share

DINO = "facebook/dinov2-small"
HEAD_IMAGES, REFITS = sized((500, 30), (100, 2))
# These are the indices of each label's classes in Imagenette.
LABELS = {"animal": [0, 1], "machine": [2, 3, 6, 7], "outdoors": [4, 6, 7, 9], "sport": [0, 8, 9]}
INTRODUCTION = """# Multi-label, embedding and exported models

`python benchmarks/deployed.py DATA` writes this page. Figures are percentages, and brackets hold 95%
intervals. An attack's column counts the images that fooled the model and are called `attacked`. *Clean
flagged* counts any verdict but `clean`. *Harmless* is the largest share called `attacked` under noise, JPEG,
blur or brightening. Most Imagenette photographs are among those that ResNet-18 was trained on,
and no ImageNet validation image is.
"""


@dataclass
class Run:
    data: Path
    cache: Path
    tuning: bool

    def dataset(self, name: str) -> Dataset:
        return splits.dataset(self.data, name, tuning=self.tuning)

    def sizes(self, *reported: int) -> dict[str, int]:
        """The images to fit on, the clean ones to test, and the successes wanted of each attack."""
        sizes = sized((min(reported[0], 500), 100, 48) if self.tuning else reported, (110, 50, 10))
        return dict(zip(("holdout", "pool", "count"), sizes, strict=True))

    def evaluate(self, model: Model, images: str, sizes: tuple[int, ...], **options: object) -> Evaluation:
        usual = {"detectors": "default", "batch_sizes": [10], "trials": 2, "cache": self.cache}
        return evaluate(model, self.dataset(images), **usual | self.sizes(*sizes) | options)


def table(title: str, first: str, results: Iterable[tuple[str, Evaluation, str]]) -> Table:
    """A row for each title, evaluation and detector. The evaluations must have the same attacks."""
    rows = []
    for name, result, detector in results:
        attacks = [source for source in result.sources if not source.is_harmless]
        harmless = [one.images for one in result.sources if one.images.startswith(HARMLESS)]
        worst = max((result.row(images, detector).attacked for images in harmless), key=lambda one: one.value)
        caught = [result.row(source.images, detector).attacked for source in attacks]
        rows.append([name, *caught, result.row("Clean", detector).flagged, worst])
    title += f", at alpha {result.alpha:g}: fitted on {result.fitted:,} images, tested on "
    title += (
        f"{result.sources[0].count:,} clean ones and {min(one.count for one in attacks)} or more per attack"
    )
    columns = [
        first,
        *(source.images.partition(" on ")[0] for source in attacks),
        "Clean flagged",
        "Harmless",
    ]
    return Table(title, columns, rows, digits=1, scale=100)


def preprocessing(model: Model) -> dict[str, object]:
    return {name: value for name, value in vars(model.preprocess).items() if name != "library"}


def wrap_like(model: Model, network: object, **options: object) -> Model:
    return wrap(network, **preprocessing(model), **options)


@torch.no_grad()
def multi_label_model(data: Path) -> Model:
    """ResNet-18 with one logistic regression per label in place of its head, trained on tuning images."""
    base = trained_model() if tiny.FOLDER else load_model(RESNET)
    network, training = deepcopy(base.network), splits.dataset(data, "imagenette", tuning=True)
    head = list(dict(network.named_children()))[-1]
    setattr(network, head, nn.Identity())
    read = training.read(range(HEAD_IMAGES), base.preprocess.resize)
    backbone = wrap_like(base, network, outputs="embedding", precision="float32")
    features = backbone(torch.stack([pixels for _, pixels in read])).outputs.numpy()
    fits = [
        LogisticRegression(max_iter=1_000).fit(features, np.isin(training.labels[:HEAD_IMAGES], classes))
        for classes in LABELS.values()
    ]
    linear = nn.Linear(features.shape[1], len(fits)).requires_grad_(False)
    linear.weight[:] = torch.tensor(np.concatenate([fit.coef_ for fit in fits]))
    linear.bias[:] = torch.tensor(np.concatenate([fit.intercept_ for fit in fits]))
    setattr(network, head, linear)
    return wrap_like(base, network, outputs="multi-label", labels=list(LABELS))


def multi_label(run: Run) -> Iterator[Table]:
    model, names = multi_label_model(run.data), ["default", "squeezing"]
    attacks, sizes = own_size("minimal", 16) + own_size("fgsm", 4), (1_200, 800, 200)
    alpha = 0.05 if run.tuning else sized(0.01, 0.05)
    result = run.evaluate(model, "imagenette", sizes, detectors=names, attacks=attacks, alpha=alpha)
    yield table("Four sigmoids on ResNet-18", "Detector", ((name, result, name) for name in names))


def embedding(checkpoint: str, run: Run) -> Iterator[Table]:
    if tiny.FOLDER:
        model = wrap_like(digits := trained_model(), digits.network[:-1], outputs="embedding")
    else:
        model = load_model(checkpoint)
    attacks = own_size("pgd targeted", 4) + own_size("minimal", 4)
    result = run.evaluate(model, "imagenette", sizes := (400, 300, 64), attacks=attacks)
    yield table("Imagenette", "Detector", [("default", result, "default")])
    yield refits(model, run, run.sizes(*sizes))


def refits(model: Model, run: Run, sizes: dict[str, int]) -> Table:
    """One fit's false positive rate lies above or below alpha, so this averages over other splits."""
    study = Study(model, run.dataset("imagenette"), Cache(run.cache), Splits(sizes["holdout"], sizes["pool"]))
    (detector := DefaultDetector()).prepare(model, 0)
    clean, rates = join([measure_group(study, detector, group) for group in (study.holdout, study.pool)]), []
    for seed in range(REFITS):
        fitted, tested = np.split(
            np.random.default_rng(seed).permutation(len(clean["predictions"])), [sizes["holdout"]]
        )
        calibration = calibrate(detector, take(clean, fitted), seed)
        p_values = calibration.judge_images(detector.score(take(clean, tested)).both())
        rates.append(np.mean([one.verdict(0.05) != "clean" for one in p_values]))
    columns = ["Fits", "Clean flagged: the mean, and the range of 90% of the fits"]
    return Table(
        "Other splits of the same clean images",
        columns,
        [[REFITS, spread(np.array(rates))]],
        digits=1,
        scale=100,
    )


def exported(subject_name: str, run: Run) -> Iterator[Table]:
    subject = Subject(subject_name, run.data, run.cache)
    original = trained_model() if tiny.FOLDER else subject.model
    network, inputs = original.network, original.probe_inputs()
    program = torch.export.export(network, (inputs,), dynamic_shapes=[{0: torch.export.Dim.AUTO}])
    settings = preprocessing(original)
    attacks = own_size("fgsm pgd", subject.levels) + own_size("minimal", 4 * subject.levels)
    sizes = (1_400, 2_000, 500) if subject.is_lenet else (500, 300, 80)
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(program, f=f"{folder}/model.onnx", verbose=False)
        torch.export.save(program, f"{folder}/model.pt2")
        models = {
            "PyTorch module": original,
            "ONNX file": load_model(f"{folder}/model.onnx", labels=original.labels, **settings),
            "torch.export file": load_model(f"{folder}/model.pt2", labels=original.labels, **settings),
            "Function that gives only logits": wrap_like(
                original,
                lambda batch: network(batch).detach().numpy(),
                outputs="logits",
                labels=original.labels,
            ),
        }
        results = [
            (name, run.evaluate(model, subject.images, sizes, attacks=attacks, transfer=original), "default")
            for name, model in models.items()
        ]
    yield table("The same attacked images for each form", "Model", results)


def protected(subject_name: str, classes: list[int], run: Run) -> Iterator[Table]:
    subject = Subject(subject_name, run.data, run.cache)
    attacks = own_size("fgsm", subject.levels) + own_size("minimal", 4 * subject.levels)
    attacks = [replace(attack, protect=tuple(classes)) for attack in attacks]
    sizes = (1_400, 2_000, 300) if subject.is_lenet else (800, 400, 100)
    results = [
        (
            name,
            run.evaluate(subject.model, subject.images, sizes, attacks=attacks, protect=protect),
            "default",
        )
        for name, protect in (("Without protect", None), ("With protect", classes))
    ]
    names = " or ".join(subject.model.labels[index] for index in classes)
    yield table(f"Images pushed out of {names}", "Sentry", results)


def recovered(run: Run) -> Iterator[Table]:
    dataset, rows, sizes = run.dataset("imagenette"), [], run.sizes(300, 10, 100)
    for title, checkpoint in (("CLIP ViT-B/32, 10 classes", CLIP), ("ResNet-18, 1,000 classes", RESNET)):
        model = tiny.load_model(checkpoint, dataset.classes)
        study = Study(model, dataset, Cache(run.cache), Splits(sizes["holdout"], sizes["pool"]))
        as_files = partial(as_saved_files, model)
        sentry = Sentry(model, key=KEY).fit(as_files(study.holdout["pixels"]))
        for settings in own_size("pgd targeted fgsm", 4):
            images = study.image_set(settings, sizes["count"])
            pairs = zip(
                sentry.scan(as_files(images.changed["pixels"])).images,
                study.predictions(images.originals),
                strict=True,
            )
            right = [result.recovered == before for result, before in pairs if result.verdict == "attacked"]
            rows.append([title, settings.title, len(right), share(np.array(right)) if right else None])
    columns = ["Model", "Attack", "Images called attacked", "Recovered is the earlier prediction"]
    yield Table("Imagenette, at alpha 0.05", columns, rows, digits=1, scale=100)


def as_saved_files(model: Model, pixels: np.ndarray) -> torch.Tensor:
    """Images that the model's resize and crop turn back into these `pixels`, which have its input size."""
    return model.preprocess.with_margin(channels_first(pixels))


SECTIONS: dict[str, tuple[str, Callable[[Run], Iterator[Table]]]] = {
    "multi-imagenette": ("Multi-label, on Imagenette", multi_label),
    "embedding-clip": ("CLIP ViT-B/32 without labels", partial(embedding, CLIP)),
    "embedding-dino": ("DINOv2-S", partial(embedding, DINO)),
    "exported-resnet": ("ResNet-18 exported, on ImageNet", partial(exported, "resnet-imagenet")),
    "exported-lenet": ("LeNet exported, on Fashion-MNIST", partial(exported, "lenet-fashion")),
    "protect-clip": ("Protected classes: CLIP on CIFAR-10", partial(protected, "clip-cifar10", [3, 5])),
    "protect-lenet": (
        "Protected classes: LeNet on Fashion-MNIST",
        partial(protected, "lenet-fashion", [2, 4]),
    ),
    "recovered": ("The recovered label", recovered),
}

if __name__ == "__main__":
    arguments = parse_arguments(__doc__, list(SECTIONS), can_tune=True)
    for name in arguments.only:
        title, tables = SECTIONS[name]
        text = "\n".join(
            one.markdown() for one in tables(Run(arguments.data, arguments.cache, arguments.tuning))
        )
        write_section("deployed", INTRODUCTION, title, text, tuning=arguments.tuning)
