"""Gives one kind of evidence a test of its own, with a share of the false positive rate.

In a sum, evidence that reveals only one kind of attack would add noise for all the others, and an attacker
could pay for it by lowering the rest. So the score for `attacked` is the higher of the sum and this test's
score, on a scale where the test gets about its share of the clean images' high scores.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Floats
from toposentry.stats.extremes import outlier_limit
from toposentry.stats.rarity import rarity_line, share_line

# The two scales are matched where this fraction of clean images exceeds them, and where five times as many
# do.
_MATCHED_RATE = 0.01
# A rarity is minus the logarithm of a fraction of clean images. It counts up to this limit, so that a few odd
# clean images cannot raise the threshold far.
_MAX_RARITY = 9.0
# From this rarity on, the test explains why an image was flagged, even if another score is higher.
_TELLING_RARITY = 4.0
_MAX_OUTLIER_SHARE = 0.03


@dataclass(frozen=True)
class OwnTest:
    """The fitted test. It reads the evidence in standard deviations from the clean images' mean.

    Attributes:
        floor: The evidence up to which the test has no say.
        evidence_line: The offset and the slope that turn a rarity into the evidence that has it.
        score_line: The same for this test's score.
    """

    floor: float
    evidence_line: tuple[float, float]
    score_line: tuple[float, float]

    @classmethod
    def matched(cls, evidence: Floats, floor: float, others: Floats, share: float) -> Self:
        """Give the test this `share`, from clean images' `evidence` and from their other scores."""
        # A few attacks among the clean images would stretch the scale until no attack looked rare.
        limit = max(outlier_limit(evidence), float(np.quantile(evidence, 1 - _MAX_OUTLIER_SHARE)))
        evidence_line = rarity_line(evidence[evidence <= limit], _MATCHED_RATE)
        return cls(floor, evidence_line, share_line(others, _MATCHED_RATE, share))

    def raised(self, scores: Tensor, evidence: Tensor) -> Tensor:
        """Return the higher of each image's other score and this test's, with their gradients."""
        rarities = self._rarities(evidence)
        own = self.score_line[0] + self.score_line[1] * (rarities - (rarities.detach() - _MAX_RARITY).relu())
        return torch.where((evidence > self.floor) & (own > scores), own, scores)

    def is_telling(self, evidence: Tensor) -> Tensor:
        """Return a mask of the images whose evidence is rare enough to be named as the reason for a flag."""
        return (evidence > self.floor) & (self._rarities(evidence) >= _TELLING_RARITY)

    def _rarities(self, evidence: Tensor) -> Tensor:
        return (evidence - self.evidence_line[0]) / self.evidence_line[1]
