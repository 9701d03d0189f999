"""The verdict on a batch, from the scores of its images.

Two tests share alpha. The first counts the independent scenes whose scores lie in the tail, and finds many
mildly high scores. The second looks at every row, copies and frames included, and finds a few very high ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toposentry.arrays import Floats, Integers, Mask
from toposentry.sentry.calibration import Calibration, PValues
from toposentry.stats.conformal import conformal_p_values, simes
from toposentry.stats.tail import Tail

# The second test's share of alpha.
_ROWS_SHARE = 0.25


@dataclass(frozen=True)
class Grouping:
    """Which rows are no independent evidence.

    `is_first` marks each file's first row, and the rows after it are its further frames. `scenes` numbers
    each file's group of copies, from 0 up.
    """

    is_first: Mask
    scenes: Integers

    @property
    def size(self) -> int:
        """The number of independent scenes."""
        return int(self.scenes.max(initial=-1)) + 1

    @property
    def weights(self) -> Floats:
        """Each row's weight in the second test. First frames get an extra half of the total between them."""
        return np.where(self.is_first, 1 + len(self.is_first) / max(1, len(self.scenes)), 1.0)

    def p_value(self, tail: Tail, scores: Floats) -> float:
        """Each scene counts as the mean over its files, and a file as its first frame or its frames' mean."""
        if self.size == len(scores):
            return float(tail.p_values(scores[None])[0])
        starts, passed = np.flatnonzero(self.is_first), (scores[:, None] > tail.thresholds).astype(float)
        frames = np.diff(starts, append=len(scores))
        files = np.maximum(passed[starts], np.add.reduceat(passed, starts) / frames[:, None])
        counts = (files / np.bincount(self.scenes)[self.scenes, None]).sum(axis=0)
        # Taking the larger of two shares gives a scene two chances.
        return tail.grouped_p_value(counts, self.size + len(set(self.scenes[frames > 1].tolist())))


def judge_batches(
    calibration: Calibration, scores: Floats, groupings: Sequence[Grouping] = ()
) -> list[PValues]:
    """From (2, batches, m) `scores`. Without `groupings`, the images of a batch are independent.

    Where it is unclear which of several groupings is right, the count must be too high under each.
    """
    size = scores.shape[2]
    weights = groupings[0].weights if groupings else np.ones(size)
    scenes = min((grouping.size for grouping in groupings), default=size)

    def tested(kind: int, *, lenient: bool = False) -> Floats:
        if not calibration.policy.shares[kind] or not size:
            return np.ones(scores.shape[1])
        if scenes == 1:
            # One scene is judged as one image is, so a lone image and its batch never disagree.
            return calibration.per_share(kind, simes(calibration.p_values(kind, scores[kind]), weights))
        tail = calibration.tail(kind, lenient=lenient)
        if scenes == size:
            p_values = tail.p_values(scores[kind])
        else:
            p_values = np.array([max(each.p_value(tail, row) for each in groupings) for row in scores[kind]])
        # On the ranks of independent images, the second test would add nothing.
        if tail.fitted is not None or scenes < size:
            of_rows = simes(_row_chances(calibration, kind, tail, scores[kind]), weights)
            p_values = np.minimum(p_values / (1 - _ROWS_SHARE), of_rows / _ROWS_SHARE)
        return calibration.per_share(kind, p_values)

    # Any excess still counts against `clean`, so the leeway changes neither the level nor the p-value.
    excess = tested(0)
    p_values = np.maximum(excess, tested(0, lenient=True)), np.minimum(excess, tested(1))
    return [PValues(*pair) for pair in np.transpose(p_values).tolist()]


def _row_chances(calibration: Calibration, kind: int, tail: Tail, scores: Floats) -> Floats:
    """For each score, a bound on the share of clean images that are as high, counting scenes or rows."""
    chances = tail.chances(scores)
    if calibration.rows is None:
        return chances
    among_rows = conformal_p_values(scores.ravel(), calibration.rows[kind]).reshape(scores.shape)
    return np.where(scores > tail.thresholds[0], chances, np.maximum(chances, among_rows))
