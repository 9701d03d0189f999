"""The settings of the experiments of Vu et al."""

from dataclasses import dataclass
from itertools import islice
from typing import Literal

from toposentry.attacks.settings import AttackSettings
from toposentry.detectors import BATCH_DETECTORS
from toposentry.evaluation.plan import check_at_least, check_counts
from toposentry.evaluation.study import ImageSet, Study
from toposentry.topology import Loss


@dataclass(frozen=True)
class VuSettings:
    """What the experiments of Vu et al. vary.

    Attributes:
        attacks: The attacks. Each one makes a set of images.
        images: The number of successful images wanted from each attack.
        training: The number of attacked examples that the batch detectors train on, or 0 for none.
        detectors: The names of the batch detectors to test.
        batch_sizes: The sizes of the batches to test.
        trials: The number of batches for each set of images and size.
        clean_trials: The number of clean batches for each size.
        order: The exponent to which the total persistence loss raises each bar's length.
        sigma: The multi-scale kernel's scale, or None to choose it from the clean images.
        max_dim: The highest homology degree: 0 for connected components, 1 for loops, and so on.
    """

    attacks: tuple[AttackSettings, ...]
    images: int = 200
    training: int = 50
    detectors: tuple[str, ...] = tuple(BATCH_DETECTORS)
    batch_sizes: tuple[int, ...] = (5, 10, 20, 50)
    trials: int = 200
    clean_trials: int = 1_000
    order: float = 1.0
    sigma: float | None = None
    max_dim: int = 0

    def __post_init__(self) -> None:
        self.loss("mk")  # This checks order, sigma and max_dim.
        check_counts(self.images, self.training)
        check_at_least("the batch size", min(self.batch_sizes, default=0), 1)
        check_at_least("trials", min(self.trials, self.clean_trials), 2)
        check_at_least("the number of detectors", len(self.detectors), 1)

    def loss(self, kind: Literal["tp", "mk"]) -> Loss:
        """Return the total persistence (tp) or multi-scale kernel (mk) loss with these settings."""
        return Loss(kind, self.order, self.sigma, self.max_dim)

    def image_sets(self, study: Study) -> list[ImageSet]:
        """Return each attack's images, and then sets under noise of the largest budget, JPEG and a blur."""
        levels = max(attack.levels for attack in self.attacks)
        harmless = study.controls([levels], 1.0, self.images, self.attacks[0].at_input_size)
        return [*(study.image_set(attack, self.images) for attack in self.attacks), *islice(harmless, 3)]
