from dataclasses import asdict

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.spatial.distance import cdist
from sklearn.covariance import ledoit_wolf
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.svm import OneClassSVM
from typer.testing import CliRunner

from helpers import noise_images, tiny_network
from toposentry import Sentry, ToposentryError, attack, wrap
from toposentry.cli.app import app
from toposentry.detectors.baselines.graphs import PersistenceDiagram, RawGraph
from toposentry.detectors.baselines.layerwise import LID, Mahalanobis
from toposentry.images.convert import channels_first
from toposentry.report.html import render_html
from toposentry.stats.machines import one_class, second_opinion

NAMES = ["persistence-diagram", "raw-graph", "lid", "mahalanobis"]
# The whole CNN for the one, and for the other few enough bars to be quick.
SETTINGS = {"raw-graph": {"share": 0.01}, "persistence-diagram": {"layers": ["10", "12"]}}
SETTINGS["mahalanobis"] = {"layers": ["6", "10", "12"]}
RANDOM = np.random.default_rng(0)
POINTS, CLASSES = RANDOM.normal(size=(45, 3)), np.arange(40) % 4
SQUARED = cdist(POINTS, POINTS[:40], "sqeuclidean")


@pytest.fixture(scope="module")
def examples(digits):
    return [
        result.image for result in attack(digits.model, digits.images[340:400], eps=0.2) if result.success
    ]


@pytest.mark.parametrize("is_supervised", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_sentry_scores_as_before_and_keeps_its_rate(
    name, is_supervised, digits, clean, examples, tmp_path
):
    sentry = Sentry(digits.model, name, **SETTINGS.get(name, {}))
    sentry.fit(digits.images[:300], attacked=examples if is_supervised else None).save(tmp_path / "saved")
    report, loaded = sentry.scan(clean, alpha=0.1), Sentry.load(tmp_path / "saved", digits.model)
    assert len(report.flagged()) <= 32
    assert report.tells_attacks == sentry.summary.tells_attacks == (name == "raw-graph")
    assert report.count("altered" if report.tells_attacks else "attacked") == 0
    assert [image.score > report.threshold for image in report.images] == [
        image.verdict != "clean" for image in report.images
    ]
    again = loaded.scan(clean[:9], alpha=0.1).images
    np.testing.assert_allclose(
        [image.score for image in again], [image.score for image in report.images[:9]], atol=1e-3
    )
    assert "Its views say" not in render_html(report)


@pytest.mark.parametrize(
    ("name", "settings"), [("raw-graph", {"share": 0.01, "form": "poster"}), ("mahalanobis", {})]
)
def test_attacked_examples_teach_what_a_flood_of_attacks_is_like(name, settings, digits, clean, examples):
    sentry = Sentry(digits.model, name, **settings).fit(digits.images[:300], attacked=examples[:30])
    report = sentry.scan(examples[30:])
    assert (report.verdict, report.count("altered") > len(report.images) / 2) == ("altered", True)


def test_raw_graph_tells_attacks_from_noise(digits, clean, attacked):
    sentry = Sentry(digits.model, "raw-graph", share=0.01).fit(digits.images[:400])
    noisy = (clean + np.random.default_rng(0).choice([-32, 32], clean.shape)).clip(0, 255).astype(np.uint8)
    scores = [image.score for image in sentry.scan([*noisy, *attacked]).images]
    assert roc_auc_score(np.arange(len(scores)) >= len(noisy), scores) > 0.85
    assert sentry.summary.keeps_pixels


@pytest.mark.parametrize("name", NAMES[:2])
def test_late_layers_of_a_downloaded_resnet_say_altered_only(name, resnet):
    images = noise_images(28, 32, 32)
    sentry = Sentry(resnet, name).fit(images[:26])
    report = sentry.scan([images[26], np.zeros((32, 32, 3), np.uint8)], alpha=0.2)
    assert report.images[1].verdict == "altered"
    assert not report.tells_attacks
    assert not sentry.summary.keeps_pixels


def test_the_one_class_machine_orders_images_as_the_svm_does():
    machine = one_class(SQUARED[:40], 0.5)
    svm = OneClassSVM(gamma=1 / machine.scale.item(), nu=0.1).fit(POINTS[:40])
    scores = machine(SQUARED[40:, machine.support], CLASSES[:5])
    np.testing.assert_allclose(np.exp(-np.sinh(scores)), svm.score_samples(POINTS[40:]), rtol=1e-2)


def test_the_second_opinion_is_kernel_ridge_regression_and_its_doubts_are_held_out():
    machine, doubts = second_opinion(SQUARED[:40], CLASSES, np.zeros(40, bool))

    def doubt(rows, point, own):
        ridge = KernelRidge(alpha=0.1, kernel="rbf", gamma=1 / machine.scale.item())
        votes = ridge.fit(POINTS[rows], np.eye(4)[CLASSES[rows]] - 0.25).predict(POINTS[[point]])[0]
        return np.delete(votes, own).max() - votes[own]

    assert machine(SQUARED[[44]], np.array([2])) == pytest.approx(doubt(np.arange(40), 44, 2))
    assert doubts[0] == pytest.approx(doubt(np.arange(1, 40), 0, 0))


def test_lid_is_the_formula_and_near_the_true_dimension():
    detector = LID()
    learnt, _ = detector._learn_layer(POINTS[:40], CLASSES)
    radii = np.sort(np.sqrt(SQUARED[40:]))[:, :20]
    np.testing.assert_allclose(
        detector._measure_of(learnt)(POINTS[40:]), -1 / np.log(radii / radii[:, -1:]).mean(1)
    )
    sheet = RANDOM.random((900, 2)) @ RANDOM.normal(size=(2, 30))
    assert np.median(detector._learn_layer(sheet, CLASSES)[1]) == pytest.approx(2, abs=0.3)


def test_mahalanobis_is_the_least_distance_under_the_shared_covariance():
    means = np.array([POINTS[:40][name == CLASSES].mean(axis=0) for name in range(4)])
    precision = np.linalg.inv(ledoit_wolf(POINTS[:40] - means[CLASSES])[0])
    found = Mahalanobis()._measure_of(Mahalanobis()._learn_layer(POINTS[:40], CLASSES)[0])(POINTS[40:])
    np.testing.assert_allclose(
        found, cdist(POINTS[40:], means, "mahalanobis", VI=precision).min(axis=1), rtol=1e-5
    )


def measured_by(detector, digits):
    detector.prepare(digits.model, 0)
    return detector.measure(digits.model, channels_first(digits.images[:30]), [])


def test_raw_graph_squashes_the_median_to_a_half_and_the_top_to_0_999(digits):
    detector = RawGraph(form="poster", share=0.01)
    measured = measured_by(detector, digits)
    features = detector.fit(measured).features(measured["activations"])
    for part in detector._graph.parts():
        present = features[:, part][features[:, part] > 0]
        assert np.median(present) == pytest.approx(0.5, abs=0.02)
        assert np.quantile(present, 0.999) == pytest.approx(0.999, abs=1e-3)
    assert ((features == 0) == (detector._graph.weights(measured["activations"]) == 0)).all()


def test_matching_infinite_bars_only_cuts_some_pairs_off(digits):
    detectors = [
        PersistenceDiagram(layers=["10"], share=0.01, infinite_bars=rule) for rule in ("close", "match")
    ]
    closed, matched = (one._distances_to(measured_by(one, digits)["activations"])(None) for one in detectors)
    assert 0 < np.isinf(matched).mean() < 0.97
    np.testing.assert_allclose(matched[np.isfinite(matched)], closed[np.isfinite(matched)])


def test_the_command_takes_initial_weights_and_the_file_needs_them_no_more(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("images.npy", noise_images(60))
    save_file(tiny_network(1).state_dict(), "start.safetensors")
    model = "--model helpers:tiny_network"
    fit = f"fit images.npy {model} --size 16 --mean 0 --std 1 -o own.sentry --detector raw-graph"
    result = CliRunner().invoke(app, f"{fit} --layers 3,8 --share 0.2 --initial start.safetensors".split())
    assert "will say altered for both" in result.stdout, result.stderr
    (tmp_path / "start.safetensors").unlink()
    assert CliRunner().invoke(app, f"scan own.sentry images.npy {model}".split()).exit_code == 0
    loaded = Sentry.load("own.sentry", tiny_network())
    assert [asdict(layer)["name"] for layer in loaded._fitted.detector._graph.layers] == ["3", "8"]
    with pytest.raises(ToposentryError, match="needs the initial weights"):
        loaded.fit("images.npy")


@pytest.mark.parametrize("name", NAMES)
def test_a_model_whose_activations_never_vary_can_be_fitted(name):
    network = tiny_network()
    torch.nn.init.constant_(network[1].bias, -100)
    sentry = Sentry(wrap(network, size=16, mean=0, std=1), name).fit(noise_images(60))
    assert sentry.scan(noise_images(9, seed=1)).verdict == "clean"
