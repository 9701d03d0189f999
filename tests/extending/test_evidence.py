"""A new kind of evidence is one class and one list. Everything else works with it unchanged."""

import numpy as np
import pytest
import torch

from toposentry import Sentry, ToposentryError, attack
from toposentry.detectors import DefaultDetector, Evidence
from toposentry.images.convert import to_unit_range


class Roughness(Evidence):
    """How much more neighbouring pixels differ than they do in the clean images."""

    name = "roughness"

    def measure(self, model, pixels, features, seeds):
        return to_unit_range(pixels).diff(dim=3).diff(dim=3).abs().mean(dim=(1, 2, 3))

    def fit(self, reference):
        self.usual = reference.measured[self.name].median()
        return self.score(reference)

    def score(self, observed):
        return observed.measured[self.name] / self.usual


class RoughnessDetector(DefaultDetector):
    candidates = (*DefaultDetector.candidates, Roughness(weight=2.0))


@pytest.fixture(scope="module")
def extended(digits):
    return Sentry(digits.model, RoughnessDetector(), key=b"tests").fit(digits.images[:400])


def evidence(sentry, images, name="roughness"):
    return np.array([image.evidence[name] for image in sentry.scan(images).images])


def test_it_is_standardised_and_joins_the_score(extended, sentry, clean):
    found = evidence(extended, clean)
    expected = np.abs(np.diff(clean / 255, n=2, axis=2)).mean(axis=(1, 2, 3))
    assert np.corrcoef(found, expected)[0, 1] == pytest.approx(1)
    assert abs(found.mean()) < 0.3
    assert 0.7 < found.std() < 1.4
    with_it, without = ([image.score for image in one.scan(clean).images] for one in (extended, sentry))
    # A pasted region has a test of its own, whose score can replace the sum.
    floor = sentry.fitted.detector.own_tests["pasted_region"].floor
    is_summed = np.array([image.evidence["pasted_region"] <= floor for image in sentry.scan(clean).images])
    assert is_summed.mean() > 0.5
    np.testing.assert_allclose(np.subtract(with_it, without)[is_summed], 2 * found[is_summed], atol=1e-3)


def test_it_is_saved_and_needs_its_class_to_load(extended, digits, clean, tmp_path):
    extended.save(path := tmp_path / "a.sentry")
    assert Sentry.load(path, digits.model, detector=RoughnessDetector).scan(clean) == extended.scan(clean)
    with pytest.raises(ToposentryError, match=r"your own detector \(RoughnessDetector\)"):
        Sentry.load(path, digits.model)
    with pytest.raises(ToposentryError):
        Sentry.load(path, digits.model, detector=DefaultDetector)


def test_the_evading_attacker_aims_at_it(extended, sentry, digits, clean):
    def roughness_against(target):
        results = attack(digits.model, clean[:8], eps="64/255", steps=30, evade=target)
        assert sum(result.success for result in results) >= 4
        return np.median(evidence(extended, [result.image for result in results if result.success]))

    assert roughness_against(extended) < roughness_against(sentry) - 3


def test_a_kind_that_does_not_suit_the_model_is_left_out(digits, clean):
    class Unsuitable(Roughness):
        def suits(self, model):
            return False

        def measure(self, model, pixels, features, seeds):
            return torch.full([len(pixels)], torch.nan)

    class Detector(DefaultDetector):
        candidates = (*DefaultDetector.candidates, Unsuitable(weight=1.0))

    assert "roughness" not in Sentry(digits.model, Detector()).fit(clean[1:]).check(clean[0]).evidence


def test_a_detector_may_have_one_kind_alone_but_no_two_of_one_name(digits, clean, tmp_path):
    class Alone(DefaultDetector):
        candidates = (Roughness(weight=1.0),)

        def __init__(self, bits):
            super().__init__(views=[{"bits": bits}])

    Sentry(digits.model, Alone(2)).fit(clean[:60]).save(tmp_path / "a.sentry")
    assert (
        Sentry.load(tmp_path / "a.sentry", digits.model, detector=Alone).check(clean[60]).altered_p_value == 1
    )
    Alone.candidates *= 2
    with pytest.raises(ToposentryError, match="'roughness' is taken"):
        Sentry(digits.model, Alone(2)).fit(clean[:60])
