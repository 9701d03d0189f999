from itertools import combinations_with_replacement

import numpy as np
import pytest
from scipy.stats import binomtest, multinomial

from toposentry.stats import tail_test

CLEAN = np.arange(1000.0)


def test_bounds_are_clopper_pearsons():
    depths = tail_test([0], CLEAN, depths=[0, 0.05], risk=0.04, tolerance=0.001).depths
    assert [depth.threshold for depth in depths] == [999, 949]
    for depth, above in zip(depths, (0, 50), strict=True):
        interval = binomtest(above, 1000, alternative="less").proportion_ci(0.98)
        assert depth.bound == pytest.approx(interval.high + 0.001)


def test_one_depth_is_a_binomial_test():
    result = tail_test([0] * 93 + [990] * 7, CLEAN, depths=[0.02])
    expected = binomtest(7, 100, result.depths[0].bound, alternative="greater").pvalue
    assert result.p_value == pytest.approx(expected)


def test_p_value_is_valid_when_every_bound_is_attained():
    clean, size = np.arange(100.0), 8
    depths = tail_test([0], clean).depths
    values = [depth.threshold + 0.5 for depth in depths] + [-1]
    cells = np.diff([0, *(depth.bound for depth in depths), 1])
    outcomes = [
        (
            tail_test(batch, clean).p_value,
            multinomial.pmf([batch.count(value) for value in values], size, cells),
        )
        for batch in combinations_with_replacement(values, size)
    ]
    for alpha, _ in outcomes:
        assert sum(chance for p_value, chance in outcomes if p_value <= alpha) <= alpha * (1 + 1e-9)


def test_level_holds_for_one_calibration_set_on_huge_batches():
    random = np.random.default_rng(0)
    batch = random.random(50_000)
    alarms = [tail_test(batch, random.random(300)).p_value <= 0.05 for _ in range(200)]
    assert np.mean(alarms) <= 0.05


def test_a_few_extreme_scores_show_among_many():
    ordinary = np.linspace(0, 999, 95)
    assert tail_test(ordinary, CLEAN).p_value > 0.5
    assert tail_test([*ordinary, *[2000] * 5], CLEAN).p_value < 0.005


def test_ties_with_the_calibration_are_not_evidence():
    assert tail_test(np.ones(500), np.ones(100)).p_value == 1
