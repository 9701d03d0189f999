"""The gate skips the views of most clean images, and changes no score of an image that it lets through."""

import numpy as np
import pytest
import torch
from torch import nn

import second_digits
from toposentry import Sentry, ToposentryError, attack, wrap
from toposentry.detectors import DefaultDetector, Evidence
from toposentry.detectors.default.disagreement import measure_second
from toposentry.images.convert import channels_first
from toposentry.report.html import render_html
from toposentry.sentry.measuring import measure_batch


class Enlarged(nn.Module):
    """The digits' network for 96 pixels, which is large enough for a gate. It counts its images."""

    def __init__(self, network):
        super().__init__()
        self.network, self.seen = network, 0

    def forward(self, images):
        self.seen += len(images)
        return self.network(nn.functional.avg_pool2d(images, 3))


@pytest.fixture(scope="module")
def model(digits):
    own = digits.model.preprocess
    return wrap(Enlarged(digits.model.network), size=96, mean=own.mean, std=own.std, precision="float32")


def fitted(model, digits, *detector, **options):
    options = {"second_model": second_digits.extractor(), "key": b"tests"} | options
    return Sentry(model, *detector, **options).fit(digits.images[:400])


@pytest.fixture(scope="module")
def gated(model, digits):
    return fitted(model, digits)


@pytest.fixture(scope="module")
def ungated(model, digits):
    return fitted(model, digits, cascade=False)


@pytest.fixture(scope="module")
def fooling(model, digits):
    return [one.image for one in attack(model, digits.images[560:], eps=digits.eps) if one.success]


def is_examined(report):
    return np.array([image.evidence["view_insertion"] is not None for image in report.images])


def test_only_the_examined_images_cost_further_passes(model, gated, clean):
    model.network.seen = 0
    examined = is_examined(report := gated.scan(clean))
    assert model.network.seen == len(clean) + examined.sum() * (gated.fitted.detector.passes - 1)
    assert 1 - examined.mean() == pytest.approx(gated.summary.second_model.cleared, abs=0.1)
    assert 0.05 < examined.mean() < 0.35
    assert len(report.flagged()) <= 0.1 * len(clean)


def test_an_examined_image_keeps_its_score_and_attacks_are_still_caught(gated, ungated, clean, fooling):
    reports = [one.scan([clean, fooling]) for one in (gated, ungated)]
    assert is_examined(reports[1]).all()
    scores = np.array([[image.score for image in report.images] for report in reports])
    np.testing.assert_allclose(*scores[:, is_examined(reports[0])], atol=1e-3)
    assert gated.scan(fooling).count("attacked") >= max(ungated.scan(fooling).count("attacked") - 1, 20)


@torch.no_grad()
def test_calibration_replays_the_gate_of_a_scan(model, gated, clean):
    """A fit measures everything, and a scan skips. Both must give the same scores."""
    detector, crops = (
        gated.fitted.detector,
        [model.preprocess.resize(one) for one in channels_first(clean[:60])],
    )
    pixels, seeds = torch.stack(crops), [bytes([number]) for number in range(len(crops))]
    second = measure_second(detector.second_model, model.recipe, crops)
    everything = {
        **detector.measure(model, pixels, seeds),
        **{name: one.numpy() for name, one in second.items()},
    }
    skipping = measure_batch(model, detector, pixels, crops, seeds)
    assert 0 < skipping["cleared"].sum() < len(pixels)
    np.testing.assert_allclose(detector.score(skipping).both(), detector.score(everything).both(), atol=1e-3)


def test_the_gate_survives_the_file_and_the_reports_show_what_was_measured(model, gated, clean, tmp_path):
    gated.save(tmp_path / "a.sentry")
    report = Sentry.load(tmp_path / "a.sentry", model, second_model=gated.second_model).scan(clean)
    assert report == gated.scan(clean)
    cleared = clean[~is_examined(report)][:1]
    header, first, *_ = gated.scan(cleared).to_csv().splitlines()
    assert first.split(",")[header.split(",").index('"view_insertion"')] == '""'
    assert "Persistence of" not in render_html(gated.scan(cleared))


def test_an_image_with_a_nan_is_never_cleared(model, gated, clean):
    def spoil(_, inputs, outputs):
        return outputs.masked_fill((inputs[0].flatten(1).std(dim=1) < 1e-6)[:, None], torch.nan)

    with model.network.register_forward_hook(spoil):
        report = gated.scan([clean[:3], clean[3:4] * 0 + 9])
    assert (len(report.images), len(report.unreadable)) == (3, 1)


def test_an_image_that_is_still_in_a_protected_class_is_cleared_and_one_pushed_out_is_caught(
    model, digits, clean
):
    protect = ["0", "1", "2", "3", "4"]
    sentry = fitted(model, digits, protect=protect)
    is_inside = np.isin([image.prediction for image in sentry.scan(clean).images], protect)
    assert not is_examined(sentry.scan(clean[is_inside])).any()
    results = attack(model, clean[is_inside][:20], eps=digits.eps, protect=protect)
    report = sentry.scan([one.image for one in results if one.success])
    assert report.count("attacked") >= max(5, 0.8 * len(report.images))


def test_your_own_evidence_is_never_skipped_unless_it_says_so(model, digits):
    class Changed(Evidence):
        name = "changed"

        def score(self, observed):
            return observed.log_probabilities[:, 1:, 0].mean(dim=1)

    class Skippable(Changed):
        stage = "gated"

    def gate_with(kind):
        (detector := DefaultDetector()).candidates = (*DefaultDetector.candidates, kind)
        return fitted(model, digits, detector).fitted.detector.gate

    assert gate_with(Changed(weight=0.1)) is None
    assert gate_with(Skippable(weight=0.1)) is not None
    with pytest.raises(ToposentryError, match="stage"):
        Changed(gate_share=0.1)


def test_there_is_no_gate_without_a_second_model_or_for_small_inputs(model, digits):
    assert fitted(model, digits, second_model=None).fitted.detector.gate is None
    assert fitted(digits.model, digits).fitted.detector.gate is None


def test_an_attacker_with_the_file_is_cleared_far_more_often_than_an_unaware_one(model, gated, clean):
    options = {"eps": "80/255", "steps": 40}
    informed, unaware = (attack(model, clean[:8], evade=evade, **options) for evade in (gated, None))
    reports = [gated.scan([one.image for one in results if one.success]) for results in (informed, unaware)]
    assert (~is_examined(reports[0])).sum() >= 4 + (~is_examined(reports[1])).sum()
