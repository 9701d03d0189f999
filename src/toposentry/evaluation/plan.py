"""What an experiment varies."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Literal

from toposentry.attacks.run import AttackSettings
from toposentry.detectors import BATCH_DETECTORS
from toposentry.errors import ToposentryError
from toposentry.graphs.selection import RULES, check_selection
from toposentry.sentry.reference import MIN_BATCH_SIZE
from toposentry.topology import Loss

MIN_SET_SIZE = 10


@dataclass(frozen=True)
class Plan:
    """Each of the `attacks` makes a cell of `images` successes.

    A batch test runs `trials` times on each cell, size and attacked share, and `clean_trials` times on clean
    batches. The trials are shared among up to `folds` parts of the images, each with `training` images from
    the others.

    Pruning removes each of the `pruned` shares by each of the `rules`, and trains for `epochs` more or, with
    `rewind`, from the initial weights.
    """

    attacks: tuple[AttackSettings, ...]
    images: int = 200
    order: float = 1.0
    sigma: float | None = None
    max_dim: int = 0
    detectors: tuple[str, ...] = tuple(BATCH_DETECTORS)
    batch_sizes: tuple[int, ...] = (5, 10, 20, 50)
    shares: tuple[float, ...] = (1.0,)
    trials: int = 200
    clean_trials: int = 1_000
    training: int = 50
    folds: int = 5
    permutations: int = 199
    alpha: float = 0.05
    rules: tuple[str, ...] = RULES
    pruned: tuple[float, ...] = (0.33, 0.67, 0.9)
    epochs: int = 2
    rewind: bool = False

    def __post_init__(self) -> None:
        self.loss("mk")
        for rule, share in product(self.rules, self.pruned):
            check_selection(share, rule)
        if not all(0 < share <= 1 for share in self.shares):
            raise ToposentryError(f"the attacked shares are {self.shares}; give numbers above 0, up to 1")
        least = {
            "epochs": (self.epochs, 0),
            "images": (self.images, MIN_SET_SIZE),
            "the batch size": (min(self.batch_sizes, default=0), 1),
            "trials": (min(self.trials, self.clean_trials), 2),
            "training, unless it is 0,": (self.training or MIN_BATCH_SIZE, MIN_BATCH_SIZE),
            "the number of detectors": (len(self.detectors), 1),
        }
        for name, (value, bound) in least.items():
            if value < bound:
                raise ToposentryError(f"{name} must be at least {bound}, and is {value}")

    def loss(self, kind: Literal["tp", "mk"]) -> Loss:
        return Loss(kind, self.order, self.sigma, self.max_dim)


def attack_grid(
    names: Iterable[str], budgets: Sequence[float | str], steps: int | None, *, at_input_size: bool, seed: int
) -> tuple[AttackSettings, ...]:
    """Each attack with each budget, or with its own if it is named as in `pgd:1/255`."""
    attacks = (
        AttackSettings.parse(name.strip(), budget, steps, at_input_size=at_input_size, seed=seed)
        for name, _, own in (text.partition(":") for text in names)
        for budget in ([own] if own else budgets)
    )
    if not (grid := tuple(dict.fromkeys(attacks))):
        raise ToposentryError("no attack or no budget was given; name at least one of each")
    return grid
