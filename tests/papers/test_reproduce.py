import json
from pathlib import Path

import numpy as np
import pytest
import torchvision
from PIL import Image
from scipy.spatial.distance import pdist
from torch import nn
from typer.testing import CliRunner

from helpers import gudhi_deaths, noise_images, save_images
from toposentry import Model
from toposentry.attacks.settings import AttackSettings
from toposentry.cli.app import app
from toposentry.demo import digits as digits_module
from toposentry.detectors.batch.mmd import MMD
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.datasets import open_dataset
from toposentry.evaluation.study import Splits, Study
from toposentry.evaluation.trials import Rejections, Trials, _with_same_distances
from toposentry.papers.vu import clusters, monotonicity, power
from toposentry.papers.vu.settings import VuSettings
from toposentry.report.tables import Table

PGD = AttackSettings("pgd", 25, 10, at_input_size=True, seed=0)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, digits, zero_shot):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(digits_module, "trained_model", lambda: zero_shot)
    monkeypatch.setattr(clusters, "COUNTS", (30, 60))
    np.save("digits.npy", np.concatenate([digits.images[:400], digits.images[:100]]))


@pytest.fixture
def study(zero_shot):
    return Study(zero_shot, open_dataset("digits.npy", Path()), Cache(Path("cache")), Splits(60, 100))


def test_splits_share_no_image_and_only_successes_count(study):
    image_set = study.image_set(PGD, 40)
    groups = [study.holdout, study.pool, image_set.originals]
    assert len(np.unique(np.concatenate([group["pixels"] for group in groups]), axis=0)) == 200
    assert np.abs(image_set.changed["pixels"].astype(int) - image_set.originals["pixels"]).max() == 25
    assert (study.predictions(image_set.changed) != study.predictions(image_set.originals)).all()
    assert image_set.tried == image_set.changed["numbers"][-1] - 159


def test_the_cache_tells_apart_models_with_the_same_weights(study, zero_shot):
    def logits(model):
        return Study(model, open_dataset("digits.npy", Path()), study.cache, study.splits).pool["logits"]

    other_prompts = Model(zero_shot.network, zero_shot.recipe, zero_shot.class_vectors.flip(0))
    other_code = Model(
        nn.Sequential(*zero_shot.network[:-1], nn.Tanh()), zero_shot.recipe, zero_shot.class_vectors
    )
    own = logits(zero_shot)
    np.testing.assert_allclose(logits(other_prompts), own[:, ::-1], atol=1e-4)
    assert not np.allclose(logits(other_code), own, atol=0.1)


def test_intervals_of_power_cover_other_images_too():
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        # The chance of rejection varies with the images that a fold holds, around one half.
        chances = np.tile(random.uniform(0.2, 0.8, 5), 40)
        found = Rejections({"test": random.random(200) < chances}, folds=5).share("test")
        covered.append(found.low <= 0.5 <= found.high)
    assert np.mean(covered) > 0.9


def test_a_set_too_small_for_a_batch_size_says_so(study, monkeypatch):
    whole = study.image_set
    monkeypatch.setattr(study, "image_set", lambda settings, count: whole(settings, 30))
    settings = VuSettings((PGD,), 40, 5, detectors=("mmd",), batch_sizes=(5, 20), trials=4, clean_trials=4)
    assert power.run(study, settings).tables[0].rows[1] == ["PGD 25/255", 30, "20", "too few images"]


def test_no_trial_tests_an_image_that_was_trained_on(study):
    class Spy(MMD):
        def describe(self, measured):
            return {name: measured[name] for name in ("embeddings", "numbers")}

        def train(self, clean, attacked, seed):
            self.spent = [*clean["numbers"], *attacked["numbers"]]
            return self

        def test(self, reference, batch, **options):
            used.append([*self.spent, *reference["numbers"], *batch["numbers"]])
            return super().test(reference, batch, **options)

    used, image_sets = [], VuSettings((PGD,), images=40).image_sets(study)
    trials = Trials(study, {"spy": Spy()}, image_sets[0], image_sets, alpha=0.05, training=15)
    for source in (*image_sets, "clean", "one class"):
        trials.rejections(source, 6, 10)
    assert [len(set(numbers)) for numbers in used] == [42] * 60


def test_the_monotonicity_table_is_the_losses_ratio(study):
    image_set, settings = study.image_set(PGD, 30), VuSettings((PGD,), images=30)
    texts, clean, attacked = (
        gudhi_deaths(points).sum()
        for points in (study.texts, image_set.originals["embeddings"], image_set.changed["embeddings"])
    )
    row = monotonicity.run(study, settings).tables[0].rows[0]
    assert (row[3].value, row[7].value) == pytest.approx(
        (abs((attacked - texts) / (clean - texts)), attacked / clean), rel=1e-3
    )
    assert [monotonicity.trend(curve) for curve in ([1, 2, 3], [3, 2, 1], [1, 3, 2])] == [
        "up",
        "down",
        "neither",
    ]


@pytest.mark.parametrize("name", ["monotonicity", "clusters", "features", "power"])
def test_each_result_writes_its_files_and_resumes_without_new_attacks_or_tests(name, monkeypatch):
    line = (
        f"reproduce {name} --data digits.npy --model toposentry.demo.digits:trained_model -o out "
        "--attack fgsm,PGD --eps 0.2 --images 40 --holdout 60 --pool 100 --training 10 --batch-size 20 "
        "--trials 5 --clean-trials 5 --detector tpsammd,sammd --detector tpsammd-per-batch"
    )
    first = CliRunner().invoke(app, line.split())
    assert first.exit_code == 0, first.stderr
    assert first.stdout == Path(f"out/{name}.md").read_text()
    titles = [row[0] for row in json.loads(Path(f"out/{name}.json").read_text())[-1]["rows"]]
    assert {"FGSM 51/255", "PGD 51/255", "Noise 51/255", "JPEG 75"} <= set(titles)
    assert np.asarray(Image.open(f"out/{name}.png")).std() > 10
    # Whatever is computed is saved, so a run that cannot save must find everything in the cache.
    monkeypatch.setattr("toposentry.evaluation.cache.save", None)
    assert CliRunner().invoke(app, line.split()).stdout == first.stdout


def test_pixels_keep_their_distances_in_fewer_coordinates():
    images = noise_images(9)
    np.testing.assert_allclose(pdist(_with_same_distances(images)), pdist(images.reshape(9, -1)), rtol=1e-4)


def test_a_folder_and_a_named_data_set_give_their_images(monkeypatch):
    images = noise_images(6)

    class Stored(list):
        classes, targets = ("sea_lion", "fox"), [0] * 6

    monkeypatch.setattr(
        torchvision.datasets,
        "CIFAR100",
        lambda root, train, download: Stored((Image.fromarray(image), 0) for image in images),
    )
    save_images(Path("folder"), images)
    named, folder = open_dataset("cifar100", Path()), open_dataset("folder", Path())
    assert named.classes == ["sea lion", "fox"]
    for dataset in (named, folder):
        rows, found = zip(*dataset.shuffled(lambda pixels: pixels, seed=3), strict=True)
        assert list(rows) == np.random.default_rng(3).permutation(6).tolist()
        np.testing.assert_array_equal(found, images[list(rows)])


def test_names_stay_text_in_a_table():
    assert Table("<b>\x1b", ["a|b"], [["[x](y)"]]).markdown().splitlines()[::2] == [
        "\\<b\\>\\\\x1b",
        "| a\\|b |",
        "| \\[x\\](y) |",
    ]
