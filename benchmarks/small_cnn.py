"""A small convolutional network, as a user might train one, for CIFAR-10 or Fashion-MNIST."""

from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy, pad

import splits
from tiny import sized
from toposentry import Model, wrap
from toposentry.evaluation.cache import Cache
from toposentry.images.convert import channels_first

IMAGES, EPOCHS, BATCH_SIZE = 10_000, sized(15, 2), sized(100, 20)


def _network(channels: int) -> nn.Sequential:
    layers = []
    for inputs, outputs in ((channels, 24), (24, 48), (48, 96)):
        layers += [
            nn.Conv2d(inputs, outputs, 3, padding=1),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.MaxPool2d(2),
        ]
    head = nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(384, 128), nn.ReLU(), nn.Linear(128, 10)
    return nn.Sequential(*layers, *head)


def small_cnn(data: Path, name: str, cache: Path) -> Model:
    """Return the network after training on 10,000 images, with random shifts and mirroring."""
    images, labels = (values[:IMAGES] for values in splits.training_set(data, name))
    side, channels = images.shape[2:]
    torch.manual_seed(0)
    network = _network(channels)

    def train() -> dict:
        inputs, targets = pad(channels_first(images) / 127.5 - 1, (2,) * 4, "replicate"), torch.tensor(labels)
        optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
        batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(images)).split(BATCH_SIZE)]
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=len(batches))
        for rows in batches:
            top, left, mirror = torch.randint(5, (3,)).tolist()
            batch = inputs[rows, :, top : top + side, left : left + side]
            optimiser.zero_grad()
            cross_entropy(network(batch.flip(3) if mirror < 2 else batch), targets[rows].long()).backward()
            optimiser.step()
            schedule.step()
        return {key: values.numpy() for key, values in network.state_dict().items()}

    weights = Cache(cache).get((repr(network), EPOCHS), images, train, code="")
    network.load_state_dict({key: torch.tensor(values) for key, values in weights.items()})
    return wrap(network.eval().requires_grad_(False), size=side, mean=0.5, std=0.5)
