from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, cosine
from scipy.special import logit, softmax
from scipy.stats import entropy
from sklearn.covariance import ledoit_wolf
from sklearn.kernel_ridge import KernelRidge

from helpers import gudhi_deaths, noise_images
from toposentry import Model, Sentry, attack
from toposentry.compute.hardware import choose_precision
from toposentry.detectors import Observations
from toposentry.detectors.default.confidence_drop import ConfidenceDrop
from toposentry.detectors.default.novelty import Novelty
from toposentry.detectors.default.prediction_change import PredictionChange
from toposentry.detectors.default.second_opinion import SecondOpinion
from toposentry.detectors.default.view_agreement import ViewAgreement
from toposentry.detectors.log_probabilities import leading_classes
from toposentry.detectors.views import CROP, JPEG, View
from toposentry.images.convert import channels_first
from toposentry.report.html import render_html


@pytest.mark.parametrize("shape", [(30, 5), (12, 40)])
def test_novelty_is_insertion_under_the_shrunk_covariance(shape):
    random = np.random.default_rng(0)
    points = random.normal(size=(shape[0] + 3, shape[1])) @ random.normal(size=(shape[1],) * 2) + 7
    reference, queries = points[3:], points[:3]
    whitening = np.linalg.cholesky(np.linalg.inv(ledoit_wolf(reference)[0]))
    before = gudhi_deaths(reference @ whitening).sum()
    expected = [gudhi_deaths(np.vstack([reference, query]) @ whitening).sum() - before for query in queries]
    np.testing.assert_allclose(
        Novelty().set_reference(reference).insert(queries), expected, rtol=1e-4, atol=1e-5
    )


def test_novelty_with_constant_features_is_the_distance():
    queries = np.arange(8.0).reshape(2, 4)
    found = Novelty().set_reference(np.ones((9, 4))).insert(queries).numpy()
    np.testing.assert_allclose(found / found[0], cdist(queries, np.ones((1, 4)))[:, 0] / np.sqrt(6))


def test_novelty_has_the_numerical_gradient():
    points = np.random.default_rng(0).normal(size=(14, 4))
    assert torch.autograd.gradcheck(
        Novelty().set_reference(points[2:]).insert, torch.tensor(points[:2], requires_grad=True)
    )


SHARES = np.array([0.5, 0.3, 0.2])


def chances_of(classes):
    return softmax(3 * np.random.default_rng(0).normal(size=(6, 4, classes)), axis=2)


def observed_chances(chances):
    return Observations(
        None, None, None, leading_classes(torch.tensor(chances).log()), torch.tensor(SHARES), {}
    )


def observed_pixels(images, labels):
    vectors = SecondOpinion().measure(None, channels_first(images), None, [])
    return Observations(torch.tensor(labels)[:, None], None, None, None, None, {"second_opinion": vectors})


def test_divergence_is_scipys_both_ways():
    chances = chances_of(10)
    own, views = chances[:, 0], np.average(chances[:, 1:], axis=1, weights=SHARES)
    expected = entropy(own, views, axis=1) + entropy(views, own, axis=1)
    np.testing.assert_allclose(PredictionChange().score(observed_chances(chances)) ** 2, expected)


@pytest.mark.parametrize("classes", [2, 10, 1_000])
def test_odds_drop_is_that_of_the_predicted_class(classes):
    chances = chances_of(classes)
    odds = logit([passes[:, passes[0].argmax()] for passes in chances])
    found = ConfidenceDrop().score(observed_chances(chances))
    np.testing.assert_allclose(found, odds[:, 0] - odds[:, 1:] @ SHARES, rtol=1e-6)


def test_the_pixel_opinion_is_close_to_the_exact_kernels(digits):
    images, labels = digits.images[:200], digits.labels[:200]
    points = images.reshape(200, -1) / 255
    (opinion := SecondOpinion()).fit(observed_pixels(images[:150], labels[:150]))
    ridge = KernelRidge(alpha=0.1, kernel="rbf", gamma=1 / opinion.scale.item())
    votes = ridge.fit(points[:150], np.eye(10)[labels[:150]]).predict(points[150:])
    expected = [np.delete(row, own).max() - row[own] for row, own in zip(votes, labels[150:], strict=True)]
    np.testing.assert_allclose(
        opinion.score(observed_pixels(images[150:], labels[150:])), expected, atol=0.15
    )


@pytest.mark.parametrize("classes", [1, 4])
def test_pixels_that_say_nothing_of_the_class_give_no_opinion(classes):
    assert SecondOpinion().fit(observed_pixels(noise_images(80), np.arange(80) % classes)) is None


def test_fit_drops_the_views_that_digits_do_not_survive(sentry, clean):
    kept = sentry.fitted.detector.views
    assert (CROP in kept, JPEG in kept) == (False, True)
    assert len(sentry.scan(clean[:1]).cards[0].cloud) == 1 + len(kept)
    assert "second_opinion" in sentry.check(clean[0]).evidence


def test_calibration_scores_are_those_that_a_scan_gives(sentry, digits):
    scanned = np.array([image.score for image in sentry.scan(digits.images[:400]).images])
    assert np.abs(sentry.fitted.calibration.main_scores[:, None] - scanned).min(axis=1).max() < 1e-3


def test_chosen_views_survive_the_file(digits, clean, tmp_path):
    sentry = Sentry(digits.model, views=[View(median=3)]).fit(digits.images[:100])
    sentry.save(tmp_path / "a.sentry")
    loaded = Sentry.load(tmp_path / "a.sentry", digits.model)
    assert loaded.scan(clean[:5]) == sentry.scan(clean[:5])
    assert "Persistence of" in render_html(loaded.scan(clean[:5]))
    assert loaded.fit(digits.images[:100]).fitted.detector.views == (View(median=3),)


def test_clip_names_attacked_cifar_images_but_not_noisy_ones(clip, data):
    images = np.load(data / "cifar10-train-10k.npz")["images"][-120:]
    precision = choose_precision("auto", clip.device)
    recipe = replace(clip.recipe, precision=precision, int8_views=precision == "bfloat16")
    clip = Model(clip.network, recipe, clip.class_vectors)
    sentry = Sentry(clip, key=b"tests").fit(images[20:])
    attacked = [result.image for result in attack(clip, images[:8]) if result.success]
    noisy = (images[8:20] + np.random.default_rng(0).choice([-4, 4], images[8:20].shape)).clip(0, 255)
    report = sentry.scan(attacked)
    assert report.verdict == "attacked"
    assert report.count("attacked") >= 7
    assert sentry.scan(noisy.astype(np.uint8)).count("attacked") <= 2


def test_view_agreement_is_the_cosine_of_the_two_strongest_views_moves():
    points = torch.randn(5, 4, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    observed = Observations(None, None, points, None, torch.tensor([0.2, 0.5, 0.3]), {})
    expected = [1 - cosine(one[1] - one[0], one[3] - one[0]) for one in points.numpy()]
    np.testing.assert_allclose(ViewAgreement().fit(observed), expected)
    assert ViewAgreement().fit(replace(observed, view_weights=torch.ones(1))) is None
