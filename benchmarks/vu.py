"""The slice of Vu et al.'s experiments that the docs report, as docs/tables/vu.md and its pictures.

    python benchmarks/vu.py DATA

DATA is a folder with `cifar10-test.npz`, `cifar100-test-5k.npz`, `imagenet-val-3k.zip` and
`imagenet-labels.txt`. Each line below is one `toposentry reproduce`. A stopped run resumes.
"""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pages import Run, attacks, parse_arguments, run_experiments, write_section
from tiny import load_model, sized
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.datasets import open_dataset
from toposentry.evaluation.study import Splits, Study
from toposentry.papers.registry import VU
from toposentry.papers.vu.settings import VuSettings

VIT, RN50 = "timm/vit_base_patch32_clip_224.openai", "timm/resnet50_clip.openai"
SIGLIP = "google/siglip-base-patch16-224"
INTRODUCTION = """# Tables for Vu et al.

`python benchmarks/vu.py DATA` writes this page. Brackets hold 95% intervals.
"""

PGD, GRID = VuSettings(attacks("pgd", 4)), attacks("pgd bim fgsm", 4, 1)


def cifar10() -> Iterator[Run]:
    plan = VuSettings(GRID + attacks("apgd autoattack", 4) + attacks("cw", 4))
    yield "Monotonicity", "monotonicity", plan, "monotonicity-cifar10"
    yield "Monotonicity with degree 1", "monotonicity", replace(PGD, max_dim=1), None
    yield "Monotonicity with sigma 1", "monotonicity", replace(PGD, sigma=1.0), None
    yield (
        "Cluster model",
        "clusters",
        VuSettings(attacks("pgd", 4, 1) + attacks("autoattack fgsm", 4)),
        "clusters",
    )
    yield "Features", "features", VuSettings(attacks("pgd fgsm", 4)), "features"
    yield "Power", "power", plan, None
    weak = VuSettings(attacks("pgd", 1))
    yield "Power from clean images alone", "power", replace(weak, training=0, batch_sizes=(10,)), None
    forms = ("tpsammd", "tpsammd-per-batch", "mksammd", "mksammd-per-batch")
    yield "The paper's per-batch features", "power", replace(weak, detectors=forms, batch_sizes=(5, 50)), None


def imagenet() -> Iterator[Run]:
    yield "Monotonicity", "monotonicity", VuSettings(GRID), None
    many = VuSettings(attacks("pgd", 4, steps=5), images=1_500)
    yield "Monotonicity on 1,500 images, PGD with 5 steps", "monotonicity", many, "monotonicity-imagenet"
    yield "Features", "features", VuSettings(attacks("pgd fgsm", 4)), None
    yield "Power", "power", VuSettings(GRID, batch_sizes=(5, 10, 20, 50, 100)), "power-imagenet"


def pgd_alone() -> Iterator[Run]:
    yield "Monotonicity", "monotonicity", PGD, None
    yield "Power", "power", PGD, None


STUDIES = {
    "ViT-B/32 on CIFAR-10": (VIT, "cifar10-test.npz", cifar10),
    "ViT-B/32 on ImageNet": (VIT, "imagenet-val-3k.zip", imagenet),
    "ViT-B/32 on CIFAR-100": (VIT, "cifar100-test-5k.npz", pgd_alone),
    "RN50 on CIFAR-10": (RN50, "cifar10-test.npz", pgd_alone),
    "SigLIP on CIFAR-10": (SIGLIP, "cifar10-test.npz", pgd_alone),
}


def section(title: str, data: Path, cache: Path) -> str:
    model, file, runs = STUDIES[title]
    path = data / file
    if path.suffix == ".zip":
        shutil.unpack_archive(path, path := cache / path.stem)
    dataset = open_dataset(str(path), cache)
    loaded = load_model(model, dataset.classes or data / "imagenet-labels.txt")
    return run_experiments(
        VU, Study(loaded, dataset, Cache(cache), Splits(*sized((), (60, 40))), progress=True), runs()
    )


def main() -> None:
    arguments = parse_arguments(__doc__, list(STUDIES))
    for title in arguments.only:
        write_section("vu", INTRODUCTION, title, section(title, arguments.data, arguments.cache))


if __name__ == "__main__":
    main()
