"""Calls a small object on a plain ground `altered` where it would be `attacked`, if such images are unusual.

A model is unsteady on a small object, and a second model may not make it out. Both look like a weak attack.
The flag is moved to `altered`, and not dropped, because an attacker can choose a plain ground too. It is
still lost at an alpha that is too low for the verdict `altered`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Mask
from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.default.novelty import Novelty
from toposentry.detectors.default.tally import Tally
from toposentry.detectors.protocol import Scores
from toposentry.detectors.regions import PLAIN_EDGE, edge_map
from toposentry.models import Features, Model
from toposentry.stats.rarity import rarity_line

# An image is unusually plain if more than this fraction of it is plain, and more than in this fraction of the
# clean images.
_MIN_PLAIN_SHARE, _USUAL_QUANTILE = 0.7, 0.98
# A rarity is minus the logarithm of the fraction of clean images with a higher score. Such an image's rarity
# for `attacked` falls by the first number. Its rarity for `altered` is at least the old one plus the second,
# which makes up for that verdict's smaller share of alpha.
_ALLOWANCE, _SHIFT = 6.0, 1.5
_MATCHED_RATE = 0.01


class PlainGround(Evidence):
    """Measures the fraction of the image that has no edges. It has no weight in either score."""

    name = "plain_ground"
    stage = "first"

    def measure(self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]) -> Tensor:
        return (edge_map(pixels.detach()) < PLAIN_EDGE).float().mean(dim=(1, 2))

    def score(self, observed: Observations) -> Tensor:
        return observed.measured[self.name]


@dataclass(frozen=True)
class PlainAllowance:
    """The fitted rule that moves a flag from `attacked` to `altered`.

    Attributes:
        limit: The plain fraction above which an image is unusually plain.
        attacked_line: The offset and the slope that turn a rarity into the score for `attacked` that has it.
        altered_line: The same for `altered`.
    """

    limit: float
    attacked_line: tuple[float, float]
    altered_line: tuple[float, float]

    @classmethod
    def fit(cls, plain_shares: Tensor, scores: Scores, is_tested: Mask) -> Self:
        """Fit the rule to the clean images that `is_tested` marks."""
        limit = max(_MIN_PLAIN_SHARE, float(np.quantile(plain_shares, _USUAL_QUANTILE)))
        return cls(limit, *(rarity_line(row[is_tested], _MATCHED_RATE) for row in scores.both()))

    def move(self, tally: Tally, plain_shares: Tensor) -> None:
        """Lower the unusually plain images' scores for `attacked`, and raise those for `altered`."""
        attacked, altered = tally.scores["attacked"], tally.scores["altered"]
        is_plain, (offset, slope) = plain_shares > self.limit, self.attacked_line
        as_altered = self.altered_line[0] + self.altered_line[1] * ((attacked - offset) / slope + _SHIFT)
        is_moved = is_plain & (as_altered > altered)
        tally.scores["attacked"] = attacked - is_plain * _ALLOWANCE * slope
        tally.scores["altered"] = torch.where(is_moved, as_altered, altered)
        tally.blame("altered", is_moved, Novelty.altered_reason)
