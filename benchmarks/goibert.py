"""The experiments of Goibert et al. that the docs report, as docs/tables/goibert.md and its pictures.

    python benchmarks/goibert.py DATA

`splits.py` says what DATA holds. Each line below is one `toposentry reproduce`. A stopped run resumes.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

import splits
from pages import Run, attacks, parse_arguments, run_experiments, write_section
from tiny import sized
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.study import Splits
from toposentry.images.convert import channels_first
from toposentry.papers.goibert.settings import GoibertSettings
from toposentry.papers.goibert.subject import Subject
from toposentry.papers.goibert.training import EPOCHS, Trainer
from toposentry.papers.registry import GOIBERT

INTRODUCTION = """# Tables for Goibert et al.

`python benchmarks/goibert.py DATA` writes this page. Brackets hold 95% intervals.
"""
# The poster's 0.01, 0.1 and 0.4, in whole levels. The minimal attacks get no real bound.
GRID = attacks("fgsm pgd", 3, 25, 102) + attacks("cw", 254, steps=200) + attacks("deepfool", 254, steps=50)


def lenet(name: str) -> Iterator[Run]:
    is_mnist = name == "mnist"
    yield "Detection", "auc", GoibertSettings(GRID, images=250, training=80), f"auc-{name}"
    yield (
        "Edges",
        "ablation",
        GoibertSettings(attacks("pgd", 25), images=250),
        "ablation" if is_mnist else None,
    )
    pruning = GoibertSettings(attacks("pgd", 25, 51) if is_mnist else attacks("pgd", 8, 25))
    yield "Pruning", "pruning", pruning, "pruning" if is_mnist else None
    if is_mnist:
        rewound = replace(pruning, rules=("change", "magnitude"), pruned=(0.67,), epochs=EPOCHS, rewind=True)
        yield "Pruning as in the authors' code", "pruning", rewound, None
        yield "One image", "graph", GoibertSettings(attacks("pgd", 25)), "graph"


def resnet(_: str) -> Iterator[Run]:
    yield "Detection", "auc", GoibertSettings(attacks("pgd", 3, 25), images=250, training=80), None
    yield "Edges", "ablation", GoibertSettings(attacks("pgd", 25), images=250), None
    yield "Pruning", "pruning", GoibertSettings(attacks("pgd", 1, 3), pruned=(0.67,), epochs=1), None


SUBJECTS = {"mnist": lenet, "fashion-mnist": lenet, "cifar10": resnet}


def subject_for(name: str, data: Path, cache: Path) -> Subject:
    images, labels = splits.training_set(data, name)
    trainer = Trainer(channels_first(images), torch.tensor(labels).long(), Cache(cache), torch.device("cpu"))
    return Subject.train(trainer, splits.dataset(data, name), Splits(*sized((1_400, 400), (50, 16))))


def main() -> None:
    arguments = parse_arguments(__doc__, list(SUBJECTS))
    for name in arguments.only:
        subject = subject_for(name, arguments.data, arguments.cache)
        text = run_experiments(GOIBERT, subject, SUBJECTS[name](name))
        write_section("goibert", INTRODUCTION, subject.study.title, text)


if __name__ == "__main__":
    main()
