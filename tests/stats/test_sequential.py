import numpy as np

from toposentry.stats.sequential import STAKES, add_evidence, no_evidence
from toposentry.stats.tail import Tail

EXACT = Tail(thresholds=np.array([0.99, 0.9]), bounds=np.array([0.01, 0.1]))


def test_the_recursion_adds_up_a_bet_from_every_start():
    scores, evidence = np.random.default_rng(0).random(30) ** 0.2, no_evidence(EXACT)
    for score in scores:
        evidence = add_evidence(evidence, score, EXACT)
    factors = 1 - STAKES[2] + STAKES[2] * (scores > 0.9) / 0.1
    np.testing.assert_allclose(evidence[1, 2], sum(factors[start:].prod() for start in range(30)))


def test_the_run_length_holds_even_when_the_bounds_are_tight():
    evidence, alarms = no_evidence(EXACT), 0
    for score in np.random.default_rng(0).random(60_000):
        evidence = add_evidence(evidence, score, EXACT)
        if evidence.mean() >= 100:
            evidence, alarms = no_evidence(EXACT), alarms + 1
    assert 100 <= 60_000 / alarms <= 400
