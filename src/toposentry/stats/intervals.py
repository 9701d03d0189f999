"""Estimates with 95% confidence intervals."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from toposentry.arrays import Array, Floats, Mask


@dataclass(frozen=True)
class Estimate:
    """A measured `value`, with a 95% confidence interval from `low` to `high`."""

    value: float
    low: float
    high: float


def share(hits: Mask) -> Estimate:
    """Estimate the share of `hits` that are true, with Wilson's interval."""
    interval = stats.binomtest(int(np.sum(hits)), len(hits)).proportion_ci(method="wilson")
    return Estimate(float(np.mean(hits)), interval.low, interval.high)


def share_gain(first: Mask, second: Mask) -> Estimate:
    """Estimate by how much the share of true values in `first` exceeds that in `second`.

    Both arrays describe the same trials. The interval adds half a trial to each of the four paired outcomes,
    so that it never has a width of zero.
    """
    wins, losses, trials = np.sum(first & ~second) + 0.5, np.sum(second & ~first) + 0.5, len(first) + 2
    margin = stats.norm.ppf(0.975) * np.sqrt(wins + losses - (wins - losses) ** 2 / trials) / trials
    centre = (wins - losses) / trials
    return Estimate(float(first.mean() - second.mean()), max(-1, centre - margin), min(1, centre + margin))


def mean(values: Floats) -> Estimate:
    """Estimate the mean of `values`, with Student's t interval."""
    return _t_interval(float(values.mean()), values.std(ddof=1) / np.sqrt(len(values)), len(values))


def widen(estimate: Estimate, parts: Floats, lowest: float, highest: float) -> Estimate:
    """Widen the interval of `estimate` to cover the t interval for the mean of the independent `parts`.

    The result is clipped to the range from `lowest` to `highest`.
    """
    across = mean(parts) if len(parts) > 1 else estimate
    low, high = min(estimate.low, across.low), max(estimate.high, across.high)
    return Estimate(estimate.value, max(lowest, low), min(highest, high))


def jackknife(statistics: Callable[[Mask], Floats], count: int, *, groups: int = 10) -> list[Estimate]:
    """Estimate several statistics of `count` rows, with intervals from the grouped jackknife.

    `statistics` takes a mask of the rows to use. The rows are dealt into `groups`, and each group is left out
    in turn.
    """
    groups = min(groups, count)
    values = np.array([statistics(np.arange(count) % groups != group) for group in range(groups)])
    estimates, errors = statistics(np.ones(count, bool)).tolist(), np.sqrt((groups - 1) * values.var(axis=0))
    return [_t_interval(estimate, error, groups) for estimate, error in zip(estimates, errors, strict=True)]


def auc(clean: Array, suspect: Array) -> Estimate:
    """Estimate the area under the ROC curve, with DeLong's interval.

    The area is the probability that a `suspect` score is above a `clean` one. A tie counts as one half.
    """
    ranks = np.split(stats.rankdata(np.concatenate([clean, suspect])), [len(clean)])
    below = (ranks[1] - stats.rankdata(suspect)) / len(clean)
    above = (ranks[0] - stats.rankdata(clean)) / len(suspect)
    found = _t_interval(
        float(below.mean()), np.hypot(stats.sem(below), stats.sem(above)), min(map(len, ranks))
    )
    return Estimate(found.value, max(0, found.low), min(1, found.high))


def _t_interval(value: float, error: float, count: int) -> Estimate:
    """Return `value` with the t interval for a standard `error` from `count` observations."""
    margin = float(stats.t.ppf(0.975, count - 1) * error)
    return Estimate(value, value - margin, value + margin)
