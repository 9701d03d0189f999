"""The settings of the experiments of Goibert et al."""

from dataclasses import dataclass
from itertools import product

from toposentry.attacks.settings import AttackSettings
from toposentry.evaluation.plan import check_at_least, check_counts
from toposentry.graphs.selection import RULES, check_selection


@dataclass(frozen=True)
class GoibertSettings:
    """What the experiments of Goibert et al. vary.

    Attributes:
        attacks: The attacks. Each one makes a set of images.
        images: The number of successful images wanted from each attack.
        training: The number of attacked examples that the supervised detectors train on, or 0 to skip them.
        rules: The rules that choose which weights to prune.
        pruned: The shares of each layer to prune, by each of the rules.
        epochs: The number of epochs of training after pruning.
        rewind: Whether that training starts from the initial weights, and not from the trained ones.
    """

    attacks: tuple[AttackSettings, ...]
    images: int = 250
    training: int = 80
    rules: tuple[str, ...] = RULES
    pruned: tuple[float, ...] = (0.33, 0.67, 0.9)
    epochs: int = 2
    rewind: bool = False

    def __post_init__(self) -> None:
        for rule, share in product(self.rules, self.pruned):
            check_selection(share, rule)
        check_at_least("epochs", self.epochs, 0)
        check_counts(self.images, self.training)
