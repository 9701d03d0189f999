"""Fits a batch detector, and keeps the sample of clean images that it compares each batch with.

The comparison is a permutation test. It shuffles the images of both samples together many times, and its
p-value is about the fraction of shuffles that differ as much as the real samples do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toposentry.arrays import Arrays, Floats, take
from toposentry.detectors import BatchDetector
from toposentry.errors import ToposentryError
from toposentry.sentry.clean_set import check_enough, check_examples
from toposentry.stats.permutation import PERMUTATIONS

MIN_BATCH_SIZE = 5
_MAX_REFERENCE = 1_000
_MAX_TRAINING = 500


@dataclass(frozen=True)
class Reference:
    """The clean sample in a batch detector's two-sample test.

    Attributes:
        sample: What the detector's `describe` gave for the reference images.
        permutations: The number of permutations in each test.
    """

    sample: Arrays
    permutations: int = PERMUTATIONS

    def __post_init__(self) -> None:
        if not 1 <= self.permutations <= 10**6:
            raise ToposentryError(f"got {self.permutations} permutations; give from 1 to a million")

    @property
    def size(self) -> int:
        """The number of reference images."""
        return len(self.sample["embeddings"])

    @property
    def smallest_alpha(self) -> float:
        """The lowest p-value that this many permutations can give."""
        return 1 / (1 + self.permutations)

    def check_alpha(self, alpha: float) -> None:
        """Raise an error if the false positive rate `alpha` is below the lowest possible p-value.

        That p-value is 1 / (1 + permutations). A batch is flagged when its p-value is at most `alpha`, so
        with a lower `alpha` no batch could ever be flagged.
        """
        if alpha < self.smallest_alpha:
            raise ToposentryError(
                f"{self.permutations} permutations cannot reach alpha {alpha:g}; give "
                f"{self.smallest_alpha:g} or more"
            )


def _split_sizes(detector: BatchDetector, clean: int, attacked: int) -> Sequence[int]:
    """Return how many of the `clean` images go to each of the three parts that `fit_reference` describes."""
    holdout = min(detector.holdout_size, clean // 2)
    training = min(attacked, _MAX_TRAINING, (clean - holdout) // 2, detector.max_images // 2)
    return holdout, training, min(clean - holdout - training, _MAX_REFERENCE, detector.max_images // 2)


def fit_reference(
    detector: BatchDetector, clean: Arrays, attacked: Arrays | None, class_vectors: Floats | None, seed: int
) -> tuple[Reference, Sequence[int]]:
    """Fit `detector` on independent clean images, which are split at random into three parts.

    The holdout is what a topological detector computes its features against. The training images tune the
    test against the `attacked` examples, if there are any. The reference is the sample that each batch is
    compared with.

    Returns:
        The reference sample, and the sizes of the parts: the holdout, the training images and the reference.
    """
    count, examples = len(clean["predictions"]), 0 if attacked is None else len(attacked["predictions"])
    check_enough(count)
    check_examples(attacked)
    rng, sizes = np.random.default_rng(seed), _split_sizes(detector, count, examples)
    holdout, training, reference, _ = np.split(rng.permutation(count), np.cumsum(sizes))
    detector.set_holdout(take(clean, holdout), class_vectors)
    if attacked is not None:
        chosen = take(attacked, rng.permutation(examples)[: len(training)])
        detector.train(detector.describe(take(clean, training)), detector.describe(chosen), seed)
    return Reference(detector.describe(take(clean, reference))), sizes
