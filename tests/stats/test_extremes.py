import numpy as np
import pytest
from scipy.stats import binom, false_discovery_control, genpareto

from toposentry.stats import tail_test
from toposentry.stats.conformal import simes
from toposentry.stats.extremes import FittedTail, outlier_limit
from toposentry.stats.tail import Tail


def test_the_tail_is_scipys_generalised_pareto():
    tail, scores = FittedTail(1.0, 0.2, 1.5), np.array([1.5, 4, 12])
    np.testing.assert_allclose(tail.chances(scores), 0.2 * genpareto.sf(scores, 0.05, 1.0, 1.5))
    assert tail.chances(np.array(tail.threshold(1e-4))) == pytest.approx(1e-4)


@pytest.mark.parametrize("size", [88, 1_000])
def test_the_tail_overstates_the_chances_of_exponential_scores(size):
    samples = np.random.default_rng(0).exponential(size=(300, size))
    true = np.exp([-FittedTail.of(clean, clean.max()).threshold(1e-4) for clean in samples])
    assert np.mean(true) <= 1e-4
    assert np.mean(true <= 1e-4) >= 0.95


def test_tied_scores_have_no_tail():
    assert FittedTail.of(np.repeat([0.0, 1], [97, 3])) is None


def test_the_size_of_three_scores_among_a_hundred_counts():
    clean, batch = np.split(np.random.default_rng(0).normal(size=417), [320])
    mild, far = (tail_test([*batch, *[score] * 3], clean, extend=True) for score in (clean.max() + 0.01, 50))
    assert far.p_value < 1e-6
    assert mild.p_value > 0.05


@pytest.mark.parametrize("count", [1, 12, 150])
def test_outliers_do_not_hide_one_another(count):
    random = np.random.default_rng(0)
    clean, far = random.gumbel(size=400), random.uniform(20, 60, count)
    assert np.quantile(clean, 0.99) < outlier_limit(np.concatenate([clean, far])) < far.min()


def test_clean_scores_lose_almost_nothing():
    samples = np.random.default_rng(0).gumbel(size=(100, 400))
    assert np.mean([clean > outlier_limit(clean) for clean in samples]) < 0.001


def test_simes_is_the_least_of_benjamini_and_hochbergs_p_values():
    p_values = np.random.default_rng(0).random((20, 9)) ** 3
    np.testing.assert_allclose(
        simes(p_values, np.ones(9)), false_discovery_control(p_values, axis=1).min(axis=1)
    )


def test_the_bound_for_groups_covers_any_shares_with_that_mean():
    tail, size = Tail(np.zeros(1), np.array([0.05])), 40
    for share in (1, 0.6, 0.3):
        for count in range(1, 12):
            bound = tail.grouped_p_value(np.array([share * count]), size)
            exact = binom.sf(count - 1, size, 0.05 / share)
            assert exact * (1 - 1e-9) <= bound <= (np.e * exact if share == 1 else 1)
