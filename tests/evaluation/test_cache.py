"""A cached result is computed again exactly when the code that decides it changes."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from toposentry import wrap
from toposentry.attacks import gradient, libraries
from toposentry.attacks.settings import AttackSettings
from toposentry.detectors import DETECTORS, MMD
from toposentry.detectors.default import DefaultDetector
from toposentry.evaluation import identity
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.datasets import open_dataset
from toposentry.evaluation.study import Splits, Study
from toposentry.evaluation.trials import Trials
from toposentry.papers.goibert import training

PGD = AttackSettings.parse("pgd", "64/255", 2, at_input_size=True, seed=0)
OWN_DETECTOR = """
P_VALUE = {p_value}

def p_value():
    {note}
    return P_VALUE

class Own(MMD):
    {note}
    def train(self, clean, attacked, seed):
        return self

    def test(self, reference, batch, *, permutations, seed):
        {note}
        return SimpleNamespace(p_value=p_value())
"""


@pytest.fixture
def study(tmp_path: Path) -> Study:
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 16), torch.nn.Linear(16, 4))
    np.save(tmp_path / "images.npy", np.random.default_rng(0).integers(256, size=(200, 8, 8), dtype=np.uint8))
    model = wrap(network, size=8, mean=0.5, std=0.25, precision="float32")
    return Study(model, open_dataset(str(tmp_path / "images.npy"), tmp_path), Cache(tmp_path), Splits(30, 60))


def entries(study: Study) -> set[Path]:
    return set(study.cache.folder.glob("*.safetensors"))


def test_attacked_images_follow_their_own_attacks_code_alone(study: Study, monkeypatch: pytest.MonkeyPatch):
    study.image_set(PGD, 20)
    before = entries(study)
    monkeypatch.setattr(DefaultDetector, "score", lambda self, measured: None)
    monkeypatch.setattr(libraries, "_BOUNDARY_STARTS", 1)
    monkeypatch.setattr(libraries.AsSaved, "forward", None)
    study.image_set(PGD, 20)
    assert entries(study) == before

    def inverted(self: object, task: Any) -> list[torch.Tensor]:
        return [255 - image for image in task.originals]

    monkeypatch.setattr(gradient.GradientAttack, "__call__", inverted)
    image_set = study.image_set(PGD, 20)
    np.testing.assert_array_equal(image_set.changed["pixels"], 255 - image_set.originals["pixels"])


def test_a_librarys_version_counts_for_its_own_attacks(monkeypatch: pytest.MonkeyPatch):
    attacks = PGD, AttackSettings.parse("apgd", "4/255", 2, at_input_size=True, seed=0)
    before = list(map(identity.attack_code, attacks))
    monkeypatch.setattr(identity, "version", lambda package: "99")
    assert [identity.attack_code(one) == old for one, old in zip(attacks, before, strict=True)] == [
        True,
        False,
    ]


def test_trials_follow_an_own_detectors_code_but_not_its_comments(study: Study):
    image_set = study.image_set(PGD, 20)

    def power(p_value: float, note: str = "") -> float:
        notebook = {"__name__": "notebook", "MMD": MMD}
        exec("from types import SimpleNamespace" + OWN_DETECTOR.format(p_value=p_value, note=note), notebook)
        trials = Trials(study, {"own": notebook["Own"]()}, image_set, [image_set], alpha=0.05, training=50)
        return trials.rejections(image_set, 5, 4).hits["own"].mean()

    assert power(1.0) == 0
    before = entries(study)
    assert power(1.0, '"""A docstring."""\n    # A comment.') == 0
    assert entries(study) == before
    assert power(0.0) == 1


def test_trials_follow_their_settings(study: Study):
    image_set = study.image_set(PGD, 20)

    def hits(alpha: float, count: int) -> np.ndarray:
        trials = Trials(study, {"mmd": MMD()}, image_set, [], alpha)
        return trials.rejections("clean", 5, count).hits["mmd"]

    assert hits(alpha=1, count=4).tolist() == [True] * 4
    assert hits(alpha=0, count=4).tolist() == [False] * 4
    assert hits(alpha=0, count=6).tolist() == [False] * 6


def test_epochs_follow_the_training_code(tmp_path: Path, monkeypatch: pytest.MonkeyPatch):
    images = torch.randint(256, (8, 1, 28, 28), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    trainer = training.Trainer(images, torch.arange(8) % 2, Cache(tmp_path), torch.device("cpu"))
    first, again = (trainer.trained(trainer.untrained(), 1).fc2.bias for _ in range(2))
    assert torch.equal(first, again)
    assert len(list(tmp_path.iterdir())) == 1
    monkeypatch.setattr(training, "_BATCH_SIZE", 2)
    assert not torch.equal(first, trainer.trained(trainer.untrained(), 1).fc2.bias)


def test_another_process_finds_the_same_digest():
    program = (
        "from toposentry.detectors import DETECTORS; from toposentry.evaluation.code_hash import code_digest;"
        "print(code_digest(*DETECTORS.values()))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.strip() == code_digest(*DETECTORS.values())
