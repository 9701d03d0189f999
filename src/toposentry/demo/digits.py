"""A small CNN, trained on the spot on the handwritten digits that scikit-learn ships."""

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
    images, labels = (values[_TRAINING_IMAGES:][:count] for values in digit_images())
    options = f" --model {__name__}:{trained_model.__name__}"
    return DemoSetup(trained_model(), images.permute(0, 2, 3, 1).numpy(), labels.numpy(), "32/255", options)


def trained_model() -> Model:
    """Training is seeded, so one machine gets the same weights each time."""
    images, labels = (values[:_TRAINING_IMAGES] for values in digit_images())
    inputs = _PREPROCESS.normalise(images / 255)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = nn.Sequential(
            *(layer for channels in ((1, 16), (16, 32), (32, 32)) for layer in _stage(*channels)),
            nn.Flatten(),
            nn.Linear(32 * 4 * 4, 64),
            nn.ReLU(),
            nn.Linear(64, 10),
        )
        optimiser = torch.optim.Adam(network.parameters(), lr=2e-3)
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(inputs)).split(32):
                optimiser.zero_grad()
                cross_entropy(network(inputs[rows]), labels[rows]).backward()
                optimiser.step()
    return wrap(
        network, size=_PREPROCESS.size, mean=_PREPROCESS.mean, std=_PREPROCESS.std, precision="float32"
    )


def _stage(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]


def digit_images() -> tuple[Tensor, Tensor]:
    """All 1,797, shuffled and enlarged from 8 x 8."""
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    small = torch.from_numpy((digits.images[order, None] * 255 / 16).round().astype(np.uint8))
    return _PREPROCESS.resize(small), torch.from_numpy(digits.target[order])
