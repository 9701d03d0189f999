"""A backend without gradients or hidden layers, as an exported model would be."""

import hashlib

import numpy as np
import pytest
import torch
from sklearn.neural_network import MLPClassifier
from typer.testing import CliRunner

from helpers import save_images
from toposentry import Sentry, ToposentryError, attack, evaluate, wrap
from toposentry.cli.app import app
from toposentry.demo.digits import digit_images
from toposentry.models import Backend

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class ScikitBackend(Backend):
    def __init__(self, classifier):
        self.classifier = classifier

    def forward(self, inputs, request):
        return {"output": torch.from_numpy(self.classifier.predict_proba(inputs.flatten(1).numpy()))}

    def weights_digest(self):
        return hashlib.sha256(b"".join(weights.tobytes() for weights in self.classifier.coefs_)).hexdigest()


def scikit_model(seed=0):
    images, labels = (values[:600].numpy() for values in digit_images())
    classifier = MLPClassifier([16], max_iter=30, learning_rate_init=0.005, random_state=seed)
    classifier.fit(images.reshape(600, -1).astype(np.float32) / 255, labels)
    return wrap(ScikitBackend(classifier), size=32, mean=0, std=1, outputs="probabilities")


@pytest.fixture(scope="module")
def guard(digits):
    return Sentry(scikit_model(), key=b"tests").fit(digits.images[:400])


def test_predictions_are_the_backends_and_the_rate_holds(guard, clean):
    report = guard.scan(clean)
    expected = guard.model.backend.classifier.predict(clean.reshape(len(clean), -1).astype(np.float32) / 255)
    assert [image.prediction for image in report.images] == list(map(str, expected))
    assert report.verdict == "clean"
    assert len(report.flagged()) <= 16
    assert "novelty" not in report.images[0].evidence


def test_an_attack_made_from_its_weights_is_caught(guard, clean):
    classifier = guard.model.backend.classifier
    twin = torch.nn.Sequential(
        torch.nn.Flatten(), torch.nn.Linear(1024, 16), torch.nn.ReLU(), torch.nn.Linear(16, 10)
    )
    for layer, weights, bias in zip(twin[1::2], classifier.coefs_, classifier.intercepts_, strict=True):
        layer.load_state_dict({"weight": torch.tensor(weights.T), "bias": torch.tensor(bias)})
    results = attack(wrap(twin, size=32, mean=0, std=1, precision="float32"), clean[:40], eps="24/255")
    report = guard.scan([result.image for result in results if result.success])
    assert report.verdict == "attacked"
    assert report.count("attacked") >= 0.8 * len(report.images) >= 16


def test_it_is_saved_and_loaded_with_the_same_weights_alone(guard, clean, tmp_path):
    guard.save(path := tmp_path / "a.sentry")
    for given in (guard.model, guard.model.backend):
        assert Sentry.load(path, given).scan(clean) == guard.scan(clean)
    with pytest.raises(ToposentryError, match="its weights differ"):
        Sentry.load(path, scikit_model(seed=1))


def test_the_command_takes_it_from_a_function(digits, clean, tmp_path):
    save_images(tmp_path / "clean", digits.images[:110])
    model, file = ["--model", f"{__name__}:scikit_model"], str(tmp_path / "a.sentry")
    assert CliRunner().invoke(app, ["fit", str(tmp_path / "clean"), *model, "-o", file]).exit_code == 0
    result = CliRunner().invoke(app, ["scan", file, str(tmp_path / "clean"), *model])
    assert result.exit_code == 0, result.output


def test_what_it_cannot_do_is_refused_by_name(guard, clean):
    with pytest.raises(ToposentryError, match="gradient"):
        attack(guard.model, clean[:2], attack="pgd")
    with pytest.raises(ToposentryError, match="gradient"):
        attack(guard.model, clean[:2], evade=guard)
    with pytest.raises(ToposentryError, match=r"layers of a torch\.nn\.Module"):
        Sentry(guard.model, "lid").fit(clean)
    with pytest.raises(ToposentryError, match="outputs= in Python"):
        wrap(guard.model.backend, size=32, mean=0, std=1)


def test_an_attack_by_queries_evaluates_it(guard, digits):
    sizes = {"holdout": 110, "pool": 30, "count": 10, "batch_sizes": [10], "trials": 2}
    options = {"detectors": ["default"], "attacks": ["square:100/255"], "steps": 100}
    found = evaluate(guard.model, digits.images[:300], **options, **sizes)
    assert found.row("SQUARE 100/255", "default").auc.value > 0.7


class ReusesItsBuffer(Backend):
    buffer = np.zeros((512, 3), np.float32)

    def forward(self, inputs, request):
        self.buffer[: len(inputs)] = inputs.mean(dim=(2, 3))
        return {"output": self.buffer[: len(inputs)]}

    def weights_digest(self):
        return "none"


def test_a_reused_output_buffer_mixes_no_images_up():
    model = wrap(ReusesItsBuffer(), size=8, mean=[0] * 3, std=[1] * 3, outputs="logits")
    pixels = torch.rand(1_100, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(model(pixels).logits, pixels.mean(dim=(2, 3)))


def test_hidden_features_that_are_declared_must_come():
    (backend := ReusesItsBuffer()).has_hidden_layers = True
    with pytest.raises(ToposentryError, match="must return 'hidden'"):
        wrap(backend, size=8, mean=[0] * 3, std=[1] * 3, outputs="logits")
