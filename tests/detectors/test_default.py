import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import logit, softmax
from scipy.stats import entropy
from sklearn.covariance import ledoit_wolf
from torch import tensor

from helpers import gudhi_deaths
from toposentry import Sentry, attack
from toposentry.detectors.default import _divergence, _odds_drop
from toposentry.detectors.novelty import Novelty


@pytest.mark.parametrize("shape", [(30, 5), (12, 40)])
def test_novelty_is_insertion_under_the_shrunk_covariance(shape):
    random = np.random.default_rng(0)
    points = random.normal(size=(shape[0] + 3, shape[1])) @ random.normal(size=(shape[1],) * 2) + 7
    reference, queries = points[3:], points[:3]
    whitening = np.linalg.cholesky(np.linalg.inv(ledoit_wolf(reference)[0]))
    before = gudhi_deaths(reference @ whitening).sum()
    expected = [gudhi_deaths(np.vstack([reference, query]) @ whitening).sum() - before for query in queries]
    np.testing.assert_allclose(Novelty.fit(reference)(queries), expected, rtol=1e-4, atol=1e-5)


def test_novelty_with_constant_features_is_the_distance():
    queries = np.arange(8.0).reshape(2, 4)
    found = Novelty.fit(np.ones((9, 4)))(queries)
    np.testing.assert_allclose(found / found[0], cdist(queries, np.ones((1, 4)))[:, 0] / np.sqrt(6))


CHANCES = softmax(3 * np.random.default_rng(0).normal(size=(6, 4, 10)), axis=2)


def test_divergence_is_scipys_both_ways():
    own, views = CHANCES[:, 0], CHANCES[:, 1:].mean(axis=1)
    expected = entropy(own, views, axis=1) + entropy(views, own, axis=1)
    np.testing.assert_allclose(_divergence(tensor(CHANCES).log()), expected)


def test_odds_drop_is_that_of_the_predicted_class():
    odds = logit([passes[:, passes[0].argmax()] for passes in CHANCES])
    np.testing.assert_allclose(_odds_drop(tensor(CHANCES).log()), odds[:, 0] - odds[:, 1:].mean(axis=1))


def test_clip_names_attacked_cifar_images_but_not_noisy_ones(clip, data):
    images = np.load(data / "cifar10-train-10k.npz")["images"][-120:]
    sentry = Sentry(clip, key=b"tests").fit(images[20:])
    attacked = [result.image for result in attack(clip, images[:8]) if result.success]
    noisy = (images[8:20] + np.random.default_rng(0).choice([-4, 4], images[8:20].shape)).clip(0, 255)
    report = sentry.scan(attacked)
    assert report.verdict == "attacked"
    assert report.count("attacked") >= 7
    assert sentry.scan(noisy.astype(np.uint8)).count("attacked") <= 2
