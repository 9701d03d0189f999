"""What an experiment varies."""

from dataclasses import dataclass
from typing import Literal

from toposentry.attacks.run import AttackSettings
from toposentry.detectors import BATCH_DETECTORS
from toposentry.errors import ToposentryError
from toposentry.sentry.reference import FEWEST_IN_BATCH
from toposentry.topology import Loss

FEWEST_IN_CELL = 10


@dataclass(frozen=True)
class Plan:
    """Each of the `attacks` makes a cell of `images` successes.

    A batch test runs `trials` times on each cell and size, and `clean_trials` times on clean batches. The
    trials are shared among up to `folds` parts of the images, each with `training` images from the others.
    """

    attacks: tuple[AttackSettings, ...]
    images: int = 200
    order: float = 1.0
    sigma: float | None = None
    max_dim: int = 0
    detectors: tuple[str, ...] = tuple(BATCH_DETECTORS)
    batch_sizes: tuple[int, ...] = (5, 10, 20, 50)
    trials: int = 200
    clean_trials: int = 1_000
    training: int = 50
    folds: int = 5
    permutations: int = 199
    alpha: float = 0.05

    def __post_init__(self) -> None:
        self.loss("mk")
        least = {
            "images": (self.images, FEWEST_IN_CELL),
            "the batch size": (min(self.batch_sizes, default=0), FEWEST_IN_BATCH),
            "trials": (min(self.trials, self.clean_trials), 2),
            "training, unless it is 0,": (self.training or FEWEST_IN_BATCH, FEWEST_IN_BATCH),
            "the number of attacks and of detectors": (min(len(self.attacks), len(self.detectors)), 1),
        }
        for name, (value, bound) in least.items():
            if value < bound:
                raise ToposentryError(f"{name} must be at least {bound}, and is {value}")

    def loss(self, kind: Literal["tp", "mk"]) -> Loss:
        return Loss(kind, self.order, self.sigma, self.max_dim)
