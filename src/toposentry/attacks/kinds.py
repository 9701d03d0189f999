"""What every attack declares about itself, and the kind of attack that is trained before it is used."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

from torch import Tensor

from toposentry.arrays import Arrays
from toposentry.attacks.task import AttackTask
from toposentry.models.preprocess import Preprocess

# This returns one uint8 (C, H, W) image for each of the task's originals.
AttackRun = Callable[[AttackTask], list[Tensor]]


class Attack(ABC):
    """One way to craft images. The table in `registry.py` gives each its name.

    Attributes:
        default_steps: The number of steps if the user gives none.
        can_spare_black: Whether the attack can leave black pixels unchanged. Changes to a black background,
            as in MNIST, are easy to detect, so that option makes a harder test for a detector.
        is_minimal: Whether the attack seeks the smallest change, and not the strongest one within the budget.
        has_budget: Whether `eps` limits the attack. It does not limit one that pastes something on the image.
    """

    default_steps: int
    can_spare_black: bool = False
    is_minimal: bool = False
    has_budget: ClassVar[bool] = True

    def served(self, preprocess: Preprocess, image: Tensor, original: Tensor) -> Tensor:
        """Return the model's input for the attacked `image` of `original`, in the targeted service."""
        return preprocess.resize(image)


class DirectAttack(Attack, ABC):
    """An attack that needs nothing but the model and the images to change."""

    @abstractmethod
    def __call__(self, task: AttackTask) -> list[Tensor]:
        """Return a uint8 (C, H, W) version of each of the task's originals."""


class TrainedAttack(Attack, ABC):
    """An attack that is trained once on the attacker's own images, and then applied to any image.

    Attributes:
        learns_from_all: Whether it also learns from images outside any protected classes.
    """

    learns_from_all: ClassVar[bool] = False

    @staticmethod
    @abstractmethod
    def train(task: AttackTask, protect: tuple[int, ...]) -> Arrays:
        """Return what is learnt from the task's originals, which have the model's input size.

        `protect` holds the indices of the classes to push images out of, if any.
        """

    @abstractmethod
    def apply(self, learnt: Arrays, task: AttackTask) -> list[Tensor]:
        """Return a uint8 (C, H, W) version of each of the task's originals, given the result of `train`."""
