from dataclasses import astuple

import numpy as np
import pytest
from scipy.stats import ttest_1samp
from sklearn.metrics import roc_auc_score

from toposentry.stats.intervals import auc, jackknife, mean, share_gain


def test_the_jackknife_of_a_mean_is_students_interval():
    values = np.random.default_rng(0).normal(size=10)
    (found,) = jackknife(lambda kept: values[kept].mean(keepdims=True), 10)
    expected = (values.mean(), *ttest_1samp(values, 0).confidence_interval(0.95))
    assert astuple(found) == pytest.approx(expected)
    assert astuple(mean(values)) == pytest.approx(expected)


def test_auc_counts_ties_as_scikit_learn_does():
    scores = np.random.default_rng(0).integers(5, size=50)
    assert auc(scores[:20], scores[20:]).value == pytest.approx(roc_auc_score(np.arange(50) >= 20, scores))


def test_intervals_cover_the_truth_in_95_of_100():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        draws = random.random(100)
        gain = share_gain(draws < 0.6, (draws > 0.1) & (draws < 0.55))
        # A uniform score on [0.5, 1.5] beats one on [0, 1] in 7 of 8.
        area = auc(random.random(150), random.random(100) + 0.5)
        covered.append([gain.low <= 0.15 <= gain.high, area.low <= 7 / 8 <= area.high])
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.03)
