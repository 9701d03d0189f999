"""The queries that attacks without gradients send to a model, in order.

Square, Boundary and HopSkipJump come from their libraries. NES and SimBA are short enough to write here.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import torch
from scipy.fft import idctn
from torch import Tensor

from toposentry import Model, attack
from toposentry.attacks.goals import Goal
from toposentry.attacks.libraries import AsSaved
from toposentry.images.convert import to_levels
from toposentry.models.model import Features

LEVELS = 8
NES_PAIRS, NES_LEVELS = 10, 2.0


class Enough(BaseException):
    """Stops an attack once it has sent the queries that were asked for."""


class Listener(Model):
    """A model that keeps each distinct image which it is asked about."""

    def __init__(self, model: Model, count: int) -> None:
        super().__init__(model.backend, model.recipe, model.class_vectors)
        self.count, self.asked = count, {}

    def __call__(self, pixels: Tensor, *arguments: object) -> Features:
        for image in to_levels(pixels.detach()):
            self.asked.setdefault(image.numpy().tobytes(), image)
            if len(self.asked) == self.count:
                raise Enough
        return super().__call__(pixels, *arguments)


def _lead(model: Model, image: Tensor) -> Callable[[Tensor], float]:
    """Return a function that gives the lead of the class of `image` on a version of it, in levels."""
    goal = Goal.of(model, model(image[None]))
    return lambda levels: float(goal.lead(model(levels.clamp(0, 255).round().byte()[None])))


def _library(name: str) -> Callable[[Model, Tensor, int], None]:
    def run(model: Model, image: Tensor, seed: int) -> None:
        attack(model, image[None], attack=name, eps=f"{LEVELS}/255", at_input_size=True, seed=seed)

    return run


def _hop_skip_jump(model: Model, image: Tensor, seed: int) -> None:
    from foolbox import PyTorchModel
    from foolbox.attacks import HopSkipJumpAttack

    goal = Goal.of(model, model(image[None]))
    # The library raises an assertion error if no noise has another class.
    with suppress(AssertionError):
        HopSkipJumpAttack().run(PyTorchModel(AsSaved(model, goal), (0, 1)), image[None] / 255, goal.own_group)


def _nes(model: Model, image: Tensor, seed: int) -> None:
    """Estimate the gradient from pairs of opposite Gaussian noise (Ilyas et al., 2018)."""
    lead, best = _lead(model, image), image.float()
    while True:
        noises = NES_LEVELS * torch.randn(NES_PAIRS, *image.shape)
        gradient = sum(noise * (lead(best + noise) - lead(best - noise)) for noise in noises)
        best = image + (best - gradient.sign() - image).clamp(-LEVELS, LEVELS)


def _simba(directions: Callable[[torch.Size], Iterator[Tensor]]) -> Callable[[Model, Tensor, int], None]:
    """Try one direction after another, and keep the steps that help (Guo et al., 2019)."""

    def run(model: Model, image: Tensor, seed: int) -> None:
        lead, best = _lead(model, image), image.float()
        lowest = lead(best)
        for step in directions(image.shape):
            for tried in (best + step, best - step):
                if (value := lead(tried)) < lowest:
                    best, lowest = tried, value
                    break

    return run


def _pixels(shape: torch.Size) -> Iterator[Tensor]:
    for index in torch.randperm(shape.numel()):
        yield torch.zeros(shape.numel()).index_fill(0, index, 4 * LEVELS).view(shape)


def _cosines(shape: torch.Size) -> Iterator[Tensor]:
    for _ in range(shape.numel()):
        weights = np.zeros(shape, np.float32)
        weights[tuple(int(torch.randint(side, ())) for side in (shape[0], *(n // 4 for n in shape[1:])))] = 1
        wave = torch.from_numpy(idctn(weights, axes=(1, 2), norm="ortho"))
        yield 2 * wave / wave.abs().max()


ATTACKS = {
    "Square": _library("square"),
    "SimBA on pixels": _simba(_pixels),
    "SimBA on cosines": _simba(_cosines),
    "NES": _nes,
    "Boundary": _library("boundary"),
    "HopSkipJump": _hop_skip_jump,
}


@torch.no_grad()
def queries(name: str, model: Model, image: Tensor, count: int, seed: int) -> list[Tensor]:
    """Return the first `count` distinct queries of an attack on a uint8 (C, H, W) `image`.

    There are fewer if the attack ends earlier.
    """
    torch.manual_seed(seed)
    with suppress(Enough):
        ATTACKS[name](listener := Listener(model, count), image, seed)
    return list(listener.asked.values())
