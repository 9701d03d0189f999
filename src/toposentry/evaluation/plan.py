"""The settings of an evaluation, with checks and attack lists that `toposentry.papers` also uses."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from toposentry.attacks.settings import AttackSettings
from toposentry.errors import ToposentryError
from toposentry.sentry.reference import MIN_BATCH_SIZE

MIN_SET_SIZE = 10


@dataclass(frozen=True)
class Plan:
    """How `evaluate` tests its detectors.

    Attributes:
        batch_sizes: The sizes of the batches to test.
        shares: The shares of a batch that are attacked.
        trials: The number of random batches to test for each set of images, batch size and attacked share.
        alpha: The false positive rate at which verdicts are given.
    """

    batch_sizes: Sequence[int]
    shares: Sequence[float]
    trials: int
    alpha: float

    def __post_init__(self) -> None:
        if not all(0 < share <= 1 for share in self.shares):
            raise ToposentryError(f"the attacked shares are {self.shares}; give numbers above 0, up to 1")
        check_at_least("the batch size", min(self.batch_sizes, default=0), 1)
        check_at_least("trials", self.trials, 2)


def check_at_least(name: str, value: int, minimum: int) -> None:
    """Raise an error that names the setting, if its value is below the minimum."""
    if value < minimum:
        raise ToposentryError(f"{name} must be at least {minimum}, and is {value}")


def check_counts(images: int, training: int = 0) -> None:
    """Refuse too few attacked `images` to estimate a rate, or too few `training` examples to train on."""
    check_at_least("images", images, MIN_SET_SIZE)
    check_at_least("training, unless it is 0,", training or MIN_BATCH_SIZE, MIN_BATCH_SIZE)


def attack_grid(
    names: Iterable[str], budgets: Sequence[float | str], steps: int | None, *, at_input_size: bool, seed: int
) -> tuple[AttackSettings, ...]:
    """Return each attack with each budget (`eps`). A name such as `pgd:1/255` gets only its own budget."""
    attacks = (
        AttackSettings.parse(name.strip(), budget, steps, at_input_size=at_input_size, seed=seed)
        for name, _, own in (text.partition(":") for text in names)
        for budget in ([own] if own else budgets)
    )
    if not (grid := tuple(dict.fromkeys(attacks))):
        raise ToposentryError("no attack or no budget was given; name at least one of each")
    return grid
