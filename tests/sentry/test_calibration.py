import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from toposentry import ToposentryError
from toposentry.detectors import ImageDetector, Scores
from toposentry.sentry.batch_test import judge_batches
from toposentry.sentry.calibration import Calibration, Policy, round_up
from toposentry.sentry.clean_set import calibrate


class Passthrough(ImageDetector):
    measure = None

    def fit(self, reference, attacked):
        self.seen = reference["predictions"]
        return self

    def score(self, measured):
        return Scores(measured["predictions"], measured["predictions"], {})


def calibration_on(count):
    return calibrate(Passthrough(), {"predictions": np.arange(count)}, seed=0)


def test_calibration_images_are_those_that_the_fit_did_not_see():
    detector = Passthrough()
    calibration = calibrate(detector, {"predictions": np.arange(100)}, seed=0)
    assert sorted([*detector.seen, *calibration.scores[0]]) == list(range(100))


@given(st.floats(0.0002, 0.15))
def test_the_advice_on_too_few_images_is_exact(alpha):
    with pytest.raises(ToposentryError, match="too few") as refusal:
        calibration_on(25).check_alpha(alpha, Passthrough())
    needed = int(re.search(r"at least ([\d,]+)", str(refusal.value))[1].replace(",", ""))
    calibration_on(needed).check_alpha(alpha, Passthrough())
    too_few = calibration_on(needed - 1)
    with pytest.raises(ToposentryError, match=f"at least {needed:,}"):
        too_few.check_alpha(alpha, Passthrough())
    too_few.check_alpha(round_up(too_few.smallest_alpha), Passthrough())


@given(st.integers(0, 10**6), st.floats(0.05, 0.5), st.sampled_from([0, 0.75, 1]))
def test_both_verdicts_together_spend_at_most_alpha(seed, alpha, share):
    scores = np.random.default_rng(seed).random((2, 100))
    judged = (
        Calibration(np.delete(scores, row, axis=1), Policy(share)).judge_images(scores[:, [row]])[0]
        for row in range(100)
    )
    verdicts = [judgement.verdict(alpha) for judgement in judged]
    assert 100 - verdicts.count("clean") <= 100 * alpha + 1e-6
    assert 100 * share * alpha - 1 <= verdicts.count("attacked") <= 100 * share * alpha + 1e-6


@pytest.mark.parametrize("law", ["standard_normal", "gumbel", "exponential"])
def test_a_fitted_tail_keeps_an_alpha_of_one_in_a_thousand(law):
    draw, rates = getattr(np.random.default_rng(0), law), []
    for _ in range(30):
        calibration = Calibration(draw(size=(2, 800)), Policy(has_light_tail=True))
        calibration.check_alpha(0.001, Passthrough())
        scores, threshold = draw(size=20_000), calibration.threshold(0.001)
        is_flagged = calibration.per_share(0, calibration.p_values(0, scores)) <= 0.001
        assert np.array_equal(is_flagged, scores > threshold)
        rates.append(is_flagged.mean())
    assert np.mean(rates) <= 0.001
    far_out = calibration.judge_images(np.array([[30.0, 0.0], [0.0, 30.0]]))
    assert [one.verdict(0.001) for one in far_out] == ["attacked", "clean"]
    assert calibration.threshold(0.001, "altered") == np.inf


def test_the_lowest_alpha_needs_a_fitted_tail_and_a_thousand_images():
    scores = np.random.default_rng(0).normal(size=(2, 800))
    for count, has_tail, advice in ((400, True, "at least 1,000"), (800, False, "at least 4,998")):
        with pytest.raises(ToposentryError, match=advice):
            Calibration(scores[:, :count], Policy(has_light_tail=has_tail)).check_alpha(0.001, Passthrough())


def test_a_mild_excess_in_a_batch_is_altered_and_a_large_one_attacked():
    clean = np.tile(np.arange(10_000) / 10_000, (2, 1))
    calibration, verdicts = Calibration(clean, Policy()), []
    for extra in (0, 40, 150):
        batch = clean[:, 5::10].copy()
        batch[0, :extra] = 0.97
        verdicts.append(judge_batches(calibration, batch[:, None])[0].verdict(0.05))
    assert verdicts == ["clean", "altered", "attacked"]
