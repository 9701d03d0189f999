"""The queries that attacks without gradients send to a model, in order.

All come from `toposentry.attack`, except SimBA on single pixels.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from toposentry import Model, attack
from toposentry.attacks.goals import Goal
from toposentry.images.convert import to_levels
from toposentry.models.model import Features

LEVELS = 8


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


def _library(name: str) -> Callable[[Model, Tensor, int], None]:
    def run(model: Model, image: Tensor, seed: int) -> None:
        attack(model, image[None], attack=name, eps=f"{LEVELS}/255", at_input_size=True, seed=seed)

    return run


def _simba_on_pixels(model: Model, image: Tensor, seed: int) -> None:
    """Change one value after another, and keep the changes that help (Guo et al., 2019)."""
    goal, best = Goal.of(model, features := model(image[None])), image[None].float()
    lowest = goal.lead(features)
    for index in torch.randperm(image.numel()):
        step = torch.zeros(image.numel()).index_fill(0, index, 4 * LEVELS).view_as(image)
        for tried in (best + step, best - step):
            if (lead := goal.lead(model(tried.clamp(0, 255).byte()))) < lowest:
                best, lowest = tried, lead
                break


ATTACKS = {
    "Square": _library("square"),
    "SimBA on pixels": _simba_on_pixels,
    "SimBA on cosines": _library("simba"),
    "NES": _library("nes"),
    "Boundary": _library("boundary"),
    "HopSkipJump": _library("hopskipjump"),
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
