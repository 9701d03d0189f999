"""A user's own detector is fitted, saved, loaded and scanned with. Its file never imports anything."""

import json

import numpy as np
import pytest
import torch
from sklearn.neighbors import NearestNeighbors
from typer.testing import CliRunner

from helpers import save_images
from toposentry import Monitor, Sentry, ToposentryError, wrap
from toposentry.cli.app import app
from toposentry.detectors import ImageDetector, Scores

MODEL = ["--model", "toposentry.demo.digits:trained_model"]


class FarFromCentre(ImageDetector):
    def __init__(self, power=2):
        self.power = power

    @torch.no_grad()
    def measure(self, model, pixels, seeds):
        features = model(pixels)
        return {
            "predictions": features.logits.argmax(1, keepdim=True).numpy(),
            "hidden": features.hidden.numpy(),
        }

    def fit(self, reference, attacked=None):
        self.centre = reference["hidden"].mean(axis=0)
        return self

    def score(self, measured):
        return Scores(altered=(np.abs(measured["hidden"] - self.centre) ** self.power).sum(axis=1))


def test_it_scans_alike_after_loading(digits, clean, tmp_path):
    sentry = Sentry(digits.model, given := FarFromCentre(power=1)).fit(digits.images[:200])
    assert not hasattr(given, "centre")
    sentry.save(path := tmp_path / "a.sentry")
    loaded = Sentry.load(path, digits.model, detector=FarFromCentre)
    assert loaded.scan(clean) == sentry.scan(clean)
    assert (loaded.scan(clean).verdict, loaded.scan(255 - clean).verdict) == ("clean", "altered")
    assert Monitor(loaded).observe(255 - clean[0])[0].verdict == "altered"
    assert loaded.fit(digits.images[:120]).fitted.detector.power == 1


def test_changed_code_is_refused(digits, tmp_path, monkeypatch):
    Sentry(digits.model, FarFromCentre()).fit(digits.images[:110]).save(path := tmp_path / "a.sentry")
    score = FarFromCentre.score
    monkeypatch.setattr(FarFromCentre, "score", lambda *both: Scores(altered=2 * score(*both).altered))
    with pytest.raises(ToposentryError, match="gives other scores"):
        Sentry.load(path, digits.model, detector=FarFromCentre)


class HoldsAnEstimator(FarFromCentre):
    def fit(self, reference, attacked=None):
        self.index = NearestNeighbors().fit(reference["hidden"])
        return super().fit(reference)


class ForgetsItsCentre(FarFromCentre):
    def state(self):
        return {"power": self.power, "centre": 0}, {}


@pytest.mark.parametrize(
    ("kind", "message"), [(HoldsAnEstimator, "attribute 'index'"), (ForgetsItsCentre, "gives other scores")]
)
def test_a_state_that_would_be_lost_is_not_saved(kind, message, digits, tmp_path):
    sentry = Sentry(digits.model, kind()).fit(digits.images[:110])
    with pytest.raises(ToposentryError, match=message):
        sentry.save(tmp_path / "a.sentry")
    assert not list(tmp_path.iterdir())


def test_scores_of_the_wrong_form_are_refused(digits):
    class Unscored(FarFromCentre):
        def score(self, measured):
            return Scores(altered=np.full(len(measured["hidden"]), np.nan))

    with pytest.raises(ToposentryError, match="no NaN"):
        Sentry(digits.model, Unscored()).fit(digits.images[:110])


def test_the_commands_need_its_class_each_time(digits, clean, tmp_path, monkeypatch):
    def run(*words):
        return CliRunner().invoke(app, [*words, *MODEL])

    monkeypatch.chdir(tmp_path)
    save_images(tmp_path / "clean", digits.images[:110])
    save_images(tmp_path / "incoming", 255 - clean[:20])
    own = "--detector", f"{__name__}:FarFromCentre"
    assert run("fit", "clean", *own, "-o", "a.sentry").exit_code == 0
    assert __name__.encode() not in (tmp_path / "a.sentry").read_bytes()
    refused = run("scan", "a.sentry", "incoming")
    assert (refused.exit_code, "--detector" in refused.output) == (2, True)
    assert run("scan", "a.sentry", "incoming", *own).exit_code == 3
    run("watch", "a.sentry", "incoming", *own, "--once", "--settle", "0", "-o", "log")
    assert [json.loads(line)["verdict"] for line in (tmp_path / "log").open()] == ["altered"] * 20


def test_a_nan_that_the_detector_hides_leaves_the_image_unscored(digits, clean):
    class Mirrored(ImageDetector):
        @torch.no_grad()
        def measure(self, model, pixels, seeds):
            passes = [model(pixels).logits, model(pixels.flip(3)).logits]
            return {"predictions": torch.stack(passes, dim=1).argmax(dim=2).numpy()}

        def score(self, measured):
            return Scores(altered=np.diff(measured["predictions"]).astype(bool)[:, 0].astype(float))

    class Scaled(torch.nn.Module):
        def forward(self, pixels):
            return pixels / pixels.amax(dim=(1, 2, 3), keepdim=True)

    model = wrap(
        torch.nn.Sequential(Scaled(), *digits.model.network), size=32, mean=0, std=1, outputs="logits"
    )
    report = Sentry(model, Mirrored()).fit(clean[:60]).scan([clean[60], 0 * clean[0], clean[61]])
    assert (report.verdict, len(report.images)) == ("incomplete", 2)
    assert [file.path for file in report.unreadable] == ["images[1]"]
