import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.functional import interpolate
from typer.testing import CliRunner

from helpers import noise_images
from toposentry.cli.app import app
from toposentry.demo.digits import digit_images
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.controls import noise_like
from toposentry.evaluation.study import Study
from toposentry.images.convert import channels_first
from toposentry.papers.goibert import ablation, detection
from toposentry.papers.goibert.training import Trainer

SIZES = "--holdout 120 --pool 40 --images 30 --training 10"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """scikit-learn's digits at LeNet's size, with a cache that the tests share."""
    folder, (images, labels) = tmp_path_factory.mktemp("goibert"), digit_images()
    images = interpolate(images, size=28, mode="bilinear").permute(0, 2, 3, 1).numpy()
    for name, rows in (("train", slice(1_200)), ("test", slice(1_200, None))):
        np.savez(folder / f"{name}.npz", images=images[rows], labels=labels[rows])
    return folder


def reproduce(folder, name, options="", eps=0.2):
    line = f"reproduce {name} --data {folder}/test.npz --train {folder}/train.npz -o {folder}"
    result = CliRunner().invoke(app, f"{line} --cache {folder}/cache {SIZES} --eps {eps} {options}".split())
    assert result.exit_code == 0, result.stderr
    assert np.asarray(Image.open(folder / f"{name}.png")).std() > 10
    tables = json.loads((folder / f"{name}.json").read_text())
    return [[dict(zip(table["columns"], row, strict=True)) for row in table["rows"]] for table in tables]


def test_the_graph_detectors_find_a_strong_attack(folder):
    unsupervised, supervised = reproduce(folder, "auc")
    clean, _, _ = unsupervised
    assert clean["PD, poster"]["value"] > 0.75
    assert (clean["n"], supervised[0]["n"]) == (30, 20)


def test_raw_graph_tells_the_attack_from_noise(folder, monkeypatch):
    """Noise of 0.2 leaves a digit far from every reference image, and as doubtful as an attacked one."""
    monkeypatch.setattr(detection, "FORMS", {"Raw Graph, class": detection.FORMS["Raw Graph, class"]})
    ((_, noise, _),) = reproduce(folder, "auc", "--holdout 300 --pool 70 --images 70 --training 0", 0.1)
    assert noise["Raw Graph, class"]["low"] > 0.75


def test_the_ablation_draws_other_edges_each_time(folder, monkeypatch):
    monkeypatch.setattr(ablation, "DRAWS", 3)
    (rows,) = reproduce(folder, "ablation", "--holdout 50 --pool 20")
    *_, spread = rows[-1].values()
    assert spread["low"] < spread["value"] < spread["high"]
    assert rows[-1]["change"] != rows[-1]["magnitude"]


def test_pruning_nearly_everything_costs_accuracy(folder):
    ((control, some, most),) = reproduce(folder, "pruning", "--select random --pruned 0.1,0.99 --epochs 1")
    assert min(control["Clean"]["value"], some["Clean"]["value"]) > 0.7 > most["Clean"]["value"]
    assert control["PGD 51/255"]["value"] < control["Clean"]["value"]


def test_pruning_attacks_through_the_study(folder, monkeypatch):
    monkeypatch.setattr(Study, "attack", lambda self, settings, originals: originals)
    (rows,) = reproduce(folder, "pruning", "--select random --pruned 0.1 --epochs 1")
    assert [row["PGD 51/255"] for row in rows] == [row["Clean"] for row in rows]


def test_an_attack_wakes_the_backgrounds_edges(folder):
    ((clean, attacked),) = reproduce(folder, "graph")
    assert attacked["Edges present"] > clean["Edges present"]
    assert attacked["Prediction"] != clean["Prediction"]


def test_the_test_images_cannot_be_trained_on(folder):
    result = CliRunner().invoke(app, f"reproduce auc --data {folder}/test.npz -o {folder}".split())
    assert (result.exit_code, "give --train" in result.stderr) == (2, True)


def test_stopped_training_resumes_to_the_same_weights(tmp_path):
    images, labels = channels_first(noise_images(8, 32, 32)), torch.arange(8) % 2
    trainer = Trainer(images, labels, Cache(tmp_path), torch.device("cpu"))
    whole = trainer.trained(trainer.untrained(), 2).state_dict()
    max(Path(tmp_path).iterdir(), key=lambda path: path.stat().st_mtime_ns).unlink()
    torch.testing.assert_close(trainer.trained(trainer.untrained(), 2).state_dict(), whole)
    assert not torch.equal(whole["fc.weight"], trainer.untrained().state_dict()["fc.weight"])


def test_noise_is_as_large_as_its_attack_even_on_black():
    moves = np.bincount([0, 0, 0, 40], minlength=256)
    noisy = noise_like(torch.zeros(1, 100, 100, dtype=torch.uint8), moves, np.random.default_rng(0))
    assert (noisy.max(), noisy.float().mean()) == (40, pytest.approx(10, abs=0.6))
