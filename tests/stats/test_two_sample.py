from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist, pdist

from toposentry import ToposentryError
from toposentry.stats import mmd_test, permutation
from toposentry.stats.kernels import median_parameters, power_criterion, product_kernel, train_kernel
from toposentry.stats.mmd import squared_distances
from toposentry.stats.witnesses import hotelling


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def plain_mmd(x, y, bandwidth):
    def kernel(squared):
        return np.exp(-squared / (2 * bandwidth**2)).mean()

    return kernel(pdist(x) ** 2) + kernel(pdist(y) ** 2) - 2 * kernel(cdist(x, y) ** 2)


@given(st.integers(2, 12), st.integers(2, 12), st.integers(0, 99))
def test_the_statistic_is_the_unbiased_estimate_at_the_median_distance(first, second, seed):
    points = normal(first + second, 3, seed=seed)
    median = np.quantile(pdist(points), 0.5, method="higher")
    found = mmd_test(points[:first], torch.tensor(points[first:]), permutations=9)
    assert found.statistic == pytest.approx(plain_mmd(points[:first], points[first:], median), abs=1e-12)


@pytest.mark.parametrize("first", [3, 4, 6])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_p_value_nears_that_of_every_split_with_ties_counted(first, dtype, monkeypatch):
    monkeypatch.setattr(permutation, "_ENTRIES_AT_ONCE", 8_000)
    points = np.array([0, 0, 1, 1, 3, 3, 2, 4], dtype)[:, None]
    splits = [np.isin(range(8), chosen) for chosen in combinations(range(8), first)]
    values = np.array([plain_mmd(points[split], points[~split], 1.5) for split in splits])
    found = mmd_test(points[:first], points[first:], permutations=20_000, bandwidth=1.5)
    assert found.p_value == pytest.approx(np.mean(values >= values[0] - 1e-12), abs=0.008)


def test_the_level_holds_and_a_shift_is_found():
    pairs = [np.split(normal(50, 16, seed=seed), [40]) for seed in range(400)]
    assert 0.02 < np.mean([mmd_test(x, y, permutations=99).p_value <= 0.05 for x, y in pairs]) < 0.08
    assert mmd_test(pairs[0][0], pairs[0][1] + 1).p_value == 1 / 1_000


def test_identical_points_are_no_evidence():
    assert mmd_test(np.ones((5, 2)), np.ones((9, 2))).p_value == 1


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        (((5, 2), (5, 3)), {}, "columns"),
        (((5, 2), (1, 2)), {}, "at least 2"),
        (((20_000, 1), (5, 1)), {}, "at most 20,000"),
        (((5, 2), (5, 2)), {"permutations": 0}, "at least 1"),
        (((5, 2), (5, 2)), {"bandwidth": 0}, "positive"),
    ],
)
def test_bad_samples_are_refused(shapes, options, message):
    with pytest.raises(ToposentryError, match=message):
        mmd_test(*(normal(*shape) for shape in shapes), **options)


def test_pixel_distances_add_up_over_columns(monkeypatch):
    monkeypatch.setattr("toposentry.stats.mmd._LEVELS_AT_ONCE", 100)
    pixels = np.random.default_rng(0).integers(256, size=(7, 90), dtype=np.uint8)
    np.testing.assert_allclose(
        squared_distances(torch.from_numpy(pixels)), cdist(pixels, pixels) ** 2, rtol=1e-5
    )


def test_the_training_criterion_is_the_papers_and_training_raises_it():
    points = normal(2, 24, 3)
    points[1, 12:, 0] += 1
    squared = [squared_distances(torch.tensor(space)) for space in points]
    start = median_parameters(squared, 0.1)
    base, guide = (
        np.exp(-(cdist(space, space) ** 2) / (2 * np.quantile(pdist(space), 0.5, method="higher") ** 2))
        for space in points
    )
    kernel, n = (0.9 * guide + 0.1) * base, 12
    terms = np.array(
        [
            [kernel[i, j] + kernel[n + i, n + j] - kernel[i, n + j] - kernel[n + i, j] for j in range(n)]
            for i in range(n)
        ]
    )
    variance = 4 / n**3 * np.sum(terms.sum(axis=1) ** 2) - 4 / n**4 * terms.sum() ** 2
    expected = terms[~np.eye(n, dtype=bool)].mean() / np.sqrt(variance + 1e-8)
    assert float(power_criterion(product_kernel(squared, start))) == pytest.approx(expected, rel=1e-4)
    assert power_criterion(product_kernel(squared, train_kernel(squared, 0.1))) > 1.1 * expected > 0


def test_hotellings_statistic():
    differences = normal(30, 4) + 0.3
    mean = differences.mean(axis=0)
    expected = 30 * mean @ np.linalg.inv(np.cov(differences.T) + 0.1 * np.eye(4)) @ mean
    assert float(hotelling(torch.tensor(differences))) == pytest.approx(expected, rel=1e-3)
