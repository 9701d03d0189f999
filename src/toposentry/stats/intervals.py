"""Estimates with 95% intervals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from toposentry.arrays import Array, Floats, Mask


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def share(hits: Mask) -> Estimate:
    """With Wilson's interval."""
    interval = stats.binomtest(int(np.sum(hits)), len(hits)).proportion_ci(method="wilson")
    return Estimate(float(np.mean(hits)), interval.low, interval.high)


def share_gain(first: Mask, second: Mask) -> Estimate:
    """The first share less the second, in the same trials. The interval adds half a trial of each outcome."""
    wins, losses, trials = np.sum(first & ~second) + 0.5, np.sum(second & ~first) + 0.5, len(first) + 2
    margin = stats.norm.ppf(0.975) * np.sqrt(wins + losses - (wins - losses) ** 2 / trials) / trials
    centre = (wins - losses) / trials
    return Estimate(float(first.mean() - second.mean()), max(-1, centre - margin), min(1, centre + margin))


def mean(values: Floats) -> Estimate:
    """With Student's interval."""
    return _around(float(values.mean()), values.std(ddof=1) / np.sqrt(len(values)), len(values))


def widen(estimate: Estimate, parts: Floats, lowest: float, highest: float) -> Estimate:
    """`estimate`, also covering Student's interval for the mean of independent `parts`, within the bounds."""
    across = mean(parts) if len(parts) > 1 else estimate
    low, high = min(estimate.low, across.low), max(estimate.high, across.high)
    return Estimate(estimate.value, max(lowest, low), min(highest, high))


def jackknife(statistics: Callable[[Mask], Floats], count: int, *, groups: int = 10) -> list[Estimate]:
    """`statistics` of all `count` rows, with intervals from leaving each of `groups` of them out in turn."""
    groups = min(groups, count)
    values = np.array([statistics(np.arange(count) % groups != group) for group in range(groups)])
    wholes, errors = statistics(np.ones(count, bool)).tolist(), np.sqrt((groups - 1) * values.var(axis=0))
    return [_around(whole, error, groups) for whole, error in zip(wholes, errors, strict=True)]


def auc(clean: Array, suspect: Array) -> Estimate:
    """How often a `suspect` score is above a `clean` one, ties counting half. With DeLong's interval."""
    ranks = np.split(stats.rankdata(np.concatenate([clean, suspect])), [len(clean)])
    below = (ranks[1] - stats.rankdata(suspect)) / len(clean)
    above = (ranks[0] - stats.rankdata(clean)) / len(suspect)
    found = _around(float(below.mean()), np.hypot(stats.sem(below), stats.sem(above)), min(map(len, ranks)))
    return Estimate(found.value, max(0, found.low), min(1, found.high))


def _around(value: float, error: float, count: int) -> Estimate:
    margin = float(stats.t.ppf(0.975, count - 1) * error)
    return Estimate(value, value - margin, value + margin)
