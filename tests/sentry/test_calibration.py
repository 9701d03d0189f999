import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toposentry import ToposentryError
from toposentry.detectors import Scores
from toposentry.sentry.calibration import Calibration, Policy, calibrate, round_up


class Passthrough:
    def fit(self, reference):
        self.seen = reference["predictions"]
        return self

    def score(self, measured):
        return Scores(measured["predictions"], measured["predictions"], {})


def calibration_on(count):
    return calibrate(Passthrough(), {"predictions": np.arange(count)}, seed=0)


def test_calibration_images_are_those_that_the_fit_did_not_see():
    detector = Passthrough()
    calibration = calibrate(detector, {"predictions": np.arange(100)}, seed=0)
    assert sorted([*detector.seen, *calibration.attacked]) == list(range(100))


@given(st.floats(0.0002, 0.15))
def test_the_advice_on_too_few_images_is_exact(alpha):
    needed = calibration_on(25).images_needed(alpha)
    calibration_on(needed).check_alpha(alpha)
    too_few = calibration_on(needed - 1)
    with pytest.raises(ToposentryError, match=f"at least {needed:,}"):
        too_few.check_alpha(alpha)
    too_few.check_alpha(round_up(too_few.smallest_alpha))


@given(st.integers(0, 10**6), st.floats(0.05, 0.5))
def test_both_verdicts_together_spend_at_most_alpha(seed, alpha):
    scores = np.random.default_rng(seed).random((100, 2))
    judged = (
        Calibration(*np.delete(scores, row, axis=0).T, Policy()).judge_images(*scores[[row]].T)[0]
        for row in range(100)
    )
    verdicts = [judgement.verdict(alpha) for judgement in judged]
    assert 100 - verdicts.count("clean") <= 100 * alpha + 1e-6
    assert verdicts.count("attacked") >= 75 * alpha - 1
