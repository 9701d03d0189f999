"""A sequential test for the start of high scores in a stream (Shin, Ramdas and Rinaldo, 2024).

The test is an e-detector: it bets that scores will exceed the thresholds of a `Tail`, and its winnings are
the evidence. A `Tail` has several high thresholds, called depths, each with a bound on the fraction of clean
scores above it. A stake is the fraction of the winnings that is bet. The evidence has a row for each depth
and a column for each stake.
"""

import numpy as np

from toposentry.arrays import Floats
from toposentry.stats.tail import Tail

# The best stake is about the share of the stream that is attacked. That is unknown, so all of these are tried
# at every depth.
STAKES = np.array([0.01, 0.04, 0.12, 0.4])


def no_evidence(tail: Tail) -> Floats:
    """Return the (depths, stakes) evidence at the start of a stream, which is zero."""
    return np.zeros((len(tail.bounds), len(STAKES)))


def add_evidence(evidence: Floats, score: float, tail: Tail) -> Floats:
    """Return the `evidence` R after one more independent `score`.

    This is the Shiryaev-Roberts recursion `R <- (R + 1) * (1 - stake + stake * passed / bound)`, where
    `passed` is 1 if the score is above the depth's threshold. While the `tail`'s bounds are true, the second
    factor has a mean of at most 1 for a clean score. The mean of R then grows by at most 1 per score, so it
    takes on average at least L clean scores to reach L.
    """
    odds = (score > tail.thresholds) / tail.bounds
    grown: Floats = (evidence + 1) * (1 - STAKES + STAKES * odds[:, None])
    return grown


def add_copy(evidence: Floats, score: float, tail: Tail) -> Floats:
    """Return the `evidence` after the `score` of a near copy of an earlier image.

    A copy is not an independent observation, so it must not multiply the evidence. It adds its e-value
    `passed / bound`, which has a mean of at most 1, and only at the depths at or above the highest clean
    score. A group of k copies thus adds k times the mean of its members' e-values.
    """
    is_past = (score > tail.thresholds) & (tail.thresholds >= tail.thresholds[0])
    grown: Floats = evidence + (is_past / tail.bounds)[:, None]
    return grown
