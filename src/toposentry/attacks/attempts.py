"""Keeps the best versions of an image that an adaptive attack has found so far."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Attempts:
    """The best versions of one image found so far that fool the model.

    Each version is paired with its excess: how far its worst score is above the threshold at which the
    detector flags an image, in standard deviations. An image with a negative excess is called `clean`.

    Attributes:
        checked: The version with the lowest excess under the key that the attacker used. It starts as the
            original image, with an infinite excess.
        likeliest: The versions with the lowest excess on average over recent steps, best first. An attacker
            without the real key has nothing better to go by.
    """

    checked: tuple[float, Tensor]
    likeliest: list[tuple[float, Tensor]] = field(default_factory=list)

    @classmethod
    def of(cls, original: Tensor) -> Attempts:
        """Return the record for an image that has not been attacked yet."""
        return cls((math.inf, original))

    def submissions(self) -> list[Tensor]:
        """Return the images that an attacker without the key would submit, best first."""
        return [image for _, image in self.likeliest] or [self.checked[1]]

    def add(self, image: Tensor, excess: float, recent: float, keep: int) -> None:
        """Record an `image` that fools the model, with its own `excess` and the `recent` average excess.

        At most `keep` images stay in `likeliest`.
        """
        if excess < self.checked[0]:
            self.checked = excess, image
        if not any(torch.equal(image, other) for _, other in self.likeliest):
            self.likeliest = sorted([*self.likeliest, (recent, image)], key=lambda pair: pair[0])[:keep]
