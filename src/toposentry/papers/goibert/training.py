"""Trains a small network. Its initial weights can be rebuilt, and every epoch is cached."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, pad

from toposentry.arrays import Arrays
from toposentry.evaluation.cache import Cache
from toposentry.evaluation.code_hash import code_digest
from toposentry.models import Model, wrap
from toposentry.papers.goibert.networks import is_lenet_input, lenet, resnet
from toposentry.progress import progress_bar

EPOCHS = 15
_BATCH_SIZE = 128
_MAX_SHIFT = 3


@dataclass(frozen=True)
class Trainer:
    """Trains on uint8 (N, C, H, W) `images`. Their shape decides between LeNet and the ResNet."""

    images: Tensor
    labels: Tensor
    cache: Cache
    device: torch.device
    seed: int = 0
    progress: bool = False

    def untrained(self) -> nn.Module:
        """Return the network with its initial weights, which the seed decides."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(self.seed)
            network = (lenet if is_lenet_input(self.images) else resnet)(int(self.labels.max()) + 1)
        return network.to(self.device)

    def wrapped(self, network: nn.Module) -> Model:
        """Wrap the network with its preprocessing.

        LeNet's pixels are not normalised, as in the code of Goibert et al. A black pixel then has the value
        zero, and so gives no edges in the network's induced graph.
        """
        channels, side = self.images.shape[1:3]
        mean, std = (0.0, 1.0) if is_lenet_input(self.images) else (0.5, 0.25)
        return wrap(network, size=side, mean=[mean] * channels, std=[std] * channels, precision="float32")

    def trained(self, network: nn.Module, epochs: int = EPOCHS) -> nn.Module:
        """Train `network` in place and return it. Weights under a pruning mask stay zero."""
        optimiser = torch.optim.Adam(network.parameters(), lr=1e-3)
        normalise = self.wrapped(network).preprocess.normalise
        weights = [values.cpu().numpy().ravel().view(np.uint8) for values in network.state_dict().values()]
        inputs = np.concatenate([self.images.numpy().ravel(), self.labels.numpy().view(np.uint8), *weights])
        code = code_digest(Trainer, normalise, without=[wrap, progress_bar])
        with progress_bar("Training", epochs, shown=self.progress) as show:
            for epoch in range(epochs):
                run = partial(self._epoch, network, optimiser, normalise, epoch, epochs)
                saved = self.cache.get(("epoch", self.seed, epoch, epochs), inputs, run, code=code)
                _restore(network, optimiser, saved)
                show(epoch + 1)
        return network.eval().requires_grad_(False)

    @torch.enable_grad()
    def _epoch(
        self,
        network: nn.Module,
        optimiser: torch.optim.Optimizer,
        normalise: Callable[[Tensor], Tensor],
        epoch: int,
        epochs: int,
    ) -> Arrays:
        """Train for one epoch, and return the network's weights and the optimiser's state."""
        seed = int(np.random.default_rng([self.seed, epoch]).integers(2**62))
        generator = torch.Generator().manual_seed(seed)
        batches = torch.randperm(len(self.images), generator=generator).split(_BATCH_SIZE)
        network.train()
        for step, rows in enumerate(batches):
            images = self.images[rows]
            if not is_lenet_input(images):
                images = _shifted_and_mirrored(images, generator)
                done = (epoch + (step + 1) / len(batches)) / epochs
                optimiser.param_groups[0]["lr"] = 5e-3 * min(10 * done, (1 + math.cos(math.pi * done)) / 2)
            inputs = normalise(images.to(self.device) / 255).contiguous(memory_format=torch.channels_last)
            optimiser.zero_grad()
            cross_entropy(network(inputs), self.labels[rows].to(self.device)).backward()
            optimiser.step()
        states = optimiser.state_dict()["state"].items()
        moments = {f"{number} {name}": values for number, state in states for name, values in state.items()}
        return {name: values.cpu().numpy() for name, values in (network.state_dict() | moments).items()}


def _restore(network: nn.Module, optimiser: torch.optim.Optimizer, saved: Arrays) -> None:
    """Load what `Trainer._epoch` returned into the network and the optimiser."""
    tensors = {name: torch.tensor(values) for name, values in saved.items()}
    weights = {name: tensors.pop(name).view_as(old) for name, old in network.state_dict().items()}
    network.load_state_dict(weights)
    state: dict[int, dict[str, Tensor]] = {}
    for key, values in tensors.items():
        number, name = key.split()
        state.setdefault(int(number), {})[name] = values[0] if name == "step" else values
    optimiser.load_state_dict({**optimiser.state_dict(), "state": state})


def _shifted_and_mirrored(images: Tensor, generator: torch.Generator) -> Tensor:
    """Augment a batch: shift each image at random, and mirror every second one."""
    padded, side = pad(images, [_MAX_SHIFT] * 4, mode="reflect"), images.shape[2]
    corners = torch.randint(2 * _MAX_SHIFT + 1, (len(images), 2), generator=generator).tolist()
    crops = [padded[row, :, y : y + side, x : x + side] for row, (y, x) in enumerate(corners)]
    return torch.stack([crop.flip(-1) if row % 2 else crop for row, crop in enumerate(crops)])
