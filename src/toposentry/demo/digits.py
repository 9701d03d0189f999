"""A small CNN that is trained on the spot, on the handwritten digits that scikit-learn ships."""

from copy import deepcopy
from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from toposentry.demo.setup import DemoSetup
from toposentry.models import Model, wrap
from toposentry.models.preprocess import Preprocess

_PREPROCESS = Preprocess((32, 32), mean=(0.3,), std=(0.3,))
_TRAINING_IMAGES = 1_200
_EPOCHS = 12


def digit_setup(count: int) -> DemoSetup:
    """Return the trained CNN, with up to `count` images of digits that it was not trained on."""
    images, labels = (values[_TRAINING_IMAGES:][:count] for values in digit_images())
    options = f" --model {__name__}:{trained_model.__name__}"
    return DemoSetup(trained_model(), images.permute(0, 2, 3, 1).numpy(), labels.numpy(), "32/255", options)


def trained_model() -> Model:
    """Return a new copy of the digit classifier, which is trained only once per process.

    Training is seeded, so one machine gets the same weights each time.
    """
    network = deepcopy(_trained_network())
    return wrap(network, size=32, mean=_PREPROCESS.mean, std=_PREPROCESS.std, precision="float32")


def untrained_network() -> nn.Module:
    """Return the classifier's architecture, with random weights."""
    network = nn.Sequential()
    for channels in ((1, 16), (16, 32), (32, 32)):
        network.extend([nn.Conv2d(*channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)])
    return network.extend([nn.Flatten(), nn.Linear(32 * 4 * 4, 64), nn.ReLU(), nn.Linear(64, 10)])


@cache
def _trained_network() -> nn.Module:
    images, labels = (values[:_TRAINING_IMAGES] for values in digit_images())
    inputs = _PREPROCESS.normalise(images / 255)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = untrained_network()
        optimiser = torch.optim.Adam(network.parameters(), lr=2e-3)
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(inputs)).split(32):
                optimiser.zero_grad()
                cross_entropy(network(inputs[rows]), labels[rows]).backward()
                optimiser.step()
    return network


def digit_images() -> tuple[Tensor, Tensor]:
    """Return all 1,797 images and their true classes, shuffled, and enlarged from 8 x 8 to 32 x 32."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    small = torch.from_numpy((digits.images[order, None] * 255 / 16).round().astype(np.uint8))
    return _PREPROCESS.resize(small), torch.from_numpy(digits.target[order])
