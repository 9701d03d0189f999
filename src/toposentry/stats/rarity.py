"""Turns a score into its rarity, which is minus the logarithm of the fraction of clean scores above it.

Clean images' rarities follow an exponential distribution, whatever the shape of their scores.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from toposentry.arrays import Floats

# Rarity is interpolated between the scores that these fractions of clean images exceed.
_RATES = (0.99, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001, 0.0005, 0.0002)
_MIN_ABOVE = 3
# A score above all the clean ones adds at most this much rarity.
_MAX_EXTRA = 1.0


def rarity_line(clean: Floats, rate: float) -> tuple[float, float]:
    """Return the offset and the slope of the line that gives the score with each rarity, for a light tail.

    The line passes through the scores that the fraction `rate` of the `clean` ones exceeds, and that five
    times as many do. The rate is raised if there are too few scores for it.
    """
    rate = min(0.1, max(rate, _MIN_ABOVE / len(clean)))
    low, high = np.quantile(clean, [1 - 5 * rate, 1 - rate]).tolist()
    slope = max(high - low, 1e-3) / math.log(5)
    return high + slope * math.log(rate), slope


def share_line(others: Floats, rate: float, share: float) -> tuple[float, float]:
    """Return the line that turns a further test's rarity into a score on the scale of the `others`.

    If the higher of the two scores counts, that test gives about this `share` of the clean images' high
    scores.
    """
    offset, slope = rarity_line(others, rate)
    return offset + slope * math.log(share / (1 - share)), slope


@dataclass(frozen=True)
class RarityScale:
    """Increasing `values` of a score and their rarities, the `levels`, with the clean mean and spread."""

    values: Sequence[float]
    levels: Sequence[float]
    mean: float
    spread: float

    @classmethod
    def of(cls, clean: Floats) -> Self:
        """Take a few quantiles of the (n,) `clean` scores."""
        rates = [rate for rate in _RATES if rate * len(clean) >= _MIN_ABOVE]
        # Equal scores get the lowest of their rarities, and one that is just above them all gets the highest.
        values, first = np.unique([*np.quantile(clean, 1 - np.array(rates)), clean.max()], return_index=True)
        levels = -np.log([*rates, 1 / (len(clean) + 1)])[first]
        moments = float(clean.mean()), max(float(clean.std()), 1e-6)
        return cls(
            [*values.tolist(), float(values[-1]) + 1e-3],
            [*levels.tolist(), math.log(len(clean) + 1)],
            *moments,
        )

    def rarities(self, scores: Floats) -> Floats:
        """Return the rarity of each score. It levels off past the highest clean score."""
        beyond = np.tanh(np.maximum(scores - self.values[-1], 0) / self.spread)
        return np.asarray(np.interp(scores, self.values, self.levels) + _MAX_EXTRA * beyond)

    def value_at(self, rarity: float) -> float:
        """Return the score with this `rarity`, or at most the highest clean score."""
        return float(np.interp(rarity, self.levels, self.values))
