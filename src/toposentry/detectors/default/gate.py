"""Decides which images get the views and the other costly passes.

Every image gets the guarded model's own pass and the second model's. Each signal from those two has a limit,
which a small fraction of clean images exceed. An image that stays within all the limits is cleared, and its
costly evidence counts as that of an average clean image. Any other image is examined in full.

The calibration images go through the same gate, so it does not change the false positive rate. The second
model and its own test are never gated.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays
from toposentry.detectors.default.passes import Tensors

# This measurement marks the images whose costly passes were skipped.
CLEARED = "cleared"
# These name the second model's two doubts among the signals.
DOUBTS = "answer_doubt", "embedding_doubt"
# The doubt about the answer opens the gate for as many clean images as the two models disagree on, and for
# this fraction more.
_EXTRA_SHARE = 0.07
# If that comes to more than this fraction, more attacks get past the second model. Every other signal's
# fraction then grows in proportion.
_USUAL_SHARE = 0.1
# The doubt about the embedding opens it for this fraction of them.
_EMBEDDING_SHARE = 0.03
# Cleared images have low scores, so the tail is fitted to a smaller fraction of the scores than without a
# gate.
TAIL_SHARE = 0.07


@dataclass(frozen=True)
class Gate:
    """The fitted gate.

    Attributes:
        limits: The highest value of each signal at which an image can be cleared, in standard deviations.
        layouts: The dtype and the shape of each gated evidence's measurement of one image.
        open_share: The fraction of the calibration images that were examined in full.
    """

    limits: Mapping[str, float]
    layouts: Mapping[str, tuple[str, Sequence[int]]]
    open_share: float

    @classmethod
    def fit(
        cls,
        clean: Tensors,
        shares: Mapping[str, float],
        agreement: float,
        layouts: Mapping[str, tuple[str, Sequence[int]]],
    ) -> Self:
        """Set the limits from the `clean` images' signals.

        Args:
            clean: Their standardised evidence and doubts, by name.
            shares: The fraction of them for which each kind of evidence may open the gate.
            agreement: The fraction on which the two models agree.
            layouts: The dtype and the shape of each gated evidence's measurement of one image.
        """
        doubted = 1 - agreement + _EXTRA_SHARE
        widening, others = max(1, doubted / _USUAL_SHARE), {**shares, DOUBTS[1]: _EMBEDDING_SHARE}
        shares = {**{name: min(1, widening * share) for name, share in others.items()}, DOUBTS[0]: doubted}
        limits = {name: float(clean[name].quantile(1 - share)) for name, share in shares.items()}
        return cls(limits, layouts, float((~cls(limits, layouts, 1).clears(clean)).double().mean()))

    def clears(self, signals: Tensors) -> Tensor:
        """Return a mask of the images whose signals are all within their limits. A NaN is not."""
        return torch.stack([signals[name] <= limit for name, limit in self.limits.items()]).all(dim=0)

    def placeholders(self, count: int) -> Arrays:
        """Return zeros in place of the gated evidence's measurements of `count` images."""
        return {name: np.zeros((count, *shape), dtype) for name, (dtype, shape) in self.layouts.items()}
