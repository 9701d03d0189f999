import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from torch.nn.functional import normalize

import fixed_digits
import helpers
from toposentry import Model, Sentry, attack, load_model
from toposentry.demo.digits import digit_setup
from toposentry.demo.photographs import MODEL
from toposentry.models.loaders.checkpoints import limit_hub_timeouts

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
# Some tests download a checkpoint through its own library.
limit_hub_timeouts()
# Some tests start ONNX Runtime themselves, and its official builds would report to Microsoft.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The default second model costs a thousand times as much as the digits' network. Its tests name it.
os.environ["TOPOSENTRY_SECOND_MODEL"] = "none"
# A shell ignores SIGINT in its background jobs, and some tests stop a command with it.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Workers that each took every core would spend their time waiting for one another.
torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))


@pytest.fixture(scope="session")
def data():
    """The folder of real images, which is not part of the project."""
    folder = Path(os.environ.get("TOPOSENTRY_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real images; set TOPOSENTRY_TEST_DATA")
    return folder


@pytest.fixture(scope="session", autouse=True)
def saved_digit_weights():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("toposentry.demo.digits._trained_network", fixed_digits.network)
        yield


@pytest.fixture(scope="session")
def digits():
    """A trained CNN, and 597 digits that it has not seen."""
    return digit_setup(597)


@pytest.fixture(scope="session")
def zero_shot(digits):
    """The digits' CNN in the form of a zero-shot model, its last layer's rows standing in for prompts."""
    network, recipe = digits.model.network, digits.model.recipe
    recipe = replace(recipe, layers=replace(recipe.layers, embedding=""), template="{}")
    return Model(network[:-1], recipe, 30 * normalize(network[-1].weight.detach()))


@pytest.fixture(scope="session")
def sentry(digits):
    return Sentry(digits.model, key=b"tests").fit(digits.images[:400])


@pytest.fixture(scope="session")
def clean(digits):
    return digits.images[400:560]


@pytest.fixture(scope="session")
def attacked(digits, sentry):
    """Every successful attack, with the highest score first."""
    results = attack(digits.model, digits.images[560:], eps=digits.eps)
    return sorted(
        (result.image for result in results if result.success), key=lambda image: -sentry.check(image).score
    )


@pytest.fixture(scope="session")
def clip():
    return load_model(MODEL, labels=helpers.CIFAR_CLASSES, device="cpu", precision="float32")


@pytest.fixture(scope="session")
def resnet():
    return load_model(helpers.RESNET, device="cpu", precision="float32")
