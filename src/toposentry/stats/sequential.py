"""A sequential test for the onset of high scores: an e-detector (Shin, Ramdas and Rinaldo, 2024)."""

import numpy as np

from toposentry.arrays import Floats
from toposentry.stats.tail import Tail

# The shares of the stream that may have turned to the tail. Each is bet on at every depth.
STAKES = np.array([0.01, 0.04, 0.12, 0.4])


def no_evidence(tail: Tail) -> Floats:
    return np.zeros((len(tail.bounds), len(STAKES)))


def add_evidence(evidence: Floats, score: float, tail: Tail) -> Floats:
    """One step of the Shiryaev-Roberts recursion R <- (R + 1) * (1 - stake + stake * passed / bound).

    `evidence` is (depths, stakes), and `passed` says whether the score is above a depth's threshold. While
    the `tail`'s bounds are true, each factor has a mean of at most 1 for an independent clean score. The
    mean of R then grows by at most 1 a step, so it takes on average at least L steps to reach L.
    """
    odds = (score > tail.thresholds) / tail.bounds
    grown: Floats = (evidence + 1) * (1 - STAKES + STAKES * odds[:, None])
    return grown


def add_copy(evidence: Floats, score: float, tail: Tail) -> Floats:
    """Add the e-value of a near copy, at the depths past the highest clean score.

    A copy is no independent draw, so it cannot multiply the bets that are running. It only starts one of its
    own, with a mean of at most 1. A group of k copies thus adds k times the mean of its members' e-values.
    """
    is_past = (score > tail.thresholds) & (tail.thresholds >= tail.thresholds[0])
    grown: Floats = evidence + (is_past / tail.bounds)[:, None]
    return grown
