"""Gives a verdict on a whole batch, from the scores of its images.

Some clean images score high by chance, so one flagged image says little about a large batch. The question is
whether the batch has more high scores than a clean batch of its size plausibly would. Two tests ask it, and
alpha (the false positive rate) is split between them:

The *count test* finds many mildly high scores. It counts the scenes that score above each of a few
thresholds, and compares the counts with binomial distributions. A scene is a group of copies or near copies,
and counts as one independent observation.

The *row test* finds a few very high scores. It applies Simes's test to every row, copies included. A row is
one image, or one frame of an animated file.

`toposentry.sentry.calibration` explains `kind`, the tail depths that set the thresholds, and the fitted tail.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toposentry.arrays import Floats, Integers, Mask
from toposentry.sentry.calibration import Calibration, PValues
from toposentry.stats.conformal import conformal_p_values, simes
from toposentry.stats.tail import Tail

# The row test gets this fraction of alpha.
_ROW_TEST_SHARE = 0.25


@dataclass(frozen=True)
class Grouping:
    """Says which rows of a batch belong together, and so are not independent.

    Attributes:
        is_first: For each row, whether it begins a file. The other rows are later frames of that file.
        scenes: For each file, the number of its scene, counting from 0.
    """

    is_first: Mask
    scenes: Integers

    @property
    def size(self) -> int:
        """The number of independent scenes."""
        return int(self.scenes.max(initial=-1)) + 1

    @property
    def weights(self) -> Floats:
        """Each row's weight in the row test. Half of the total goes to first frames, and half to all rows."""
        return np.where(self.is_first, 1 + len(self.is_first) / max(1, len(self.scenes)), 1.0)

    def p_value(self, tail: Tail, scores: Floats) -> float:
        """Return the count test's p-value for one batch, given a score for each row.

        At each threshold, a file counts 1 if its first frame scores above it, and otherwise the fraction of
        its frames that do. A scene counts as the mean over its files.
        """
        if self.size == len(scores):
            return float(tail.p_values(scores[None])[0])
        starts, passed = np.flatnonzero(self.is_first), (scores[:, None] > tail.thresholds).astype(float)
        frames = np.diff(starts, append=len(scores))
        files = np.maximum(passed[starts], np.add.reduceat(passed, starts) / frames[:, None])
        counts = (files / np.bincount(self.scenes)[self.scenes, None]).sum(axis=0)
        # A file with several frames can count by its first frame or by all, so its scene adds two trials.
        return tail.grouped_p_value(counts, self.size + len(set(self.scenes[frames > 1].tolist())))


def judge_batches(
    calibration: Calibration, scores: Floats, groupings: Sequence[Grouping] = ()
) -> list[PValues]:
    """Return the p-values of each of several batches of m rows.

    Args:
        calibration: The clean scores to compare with.
        scores: The rows' scores, of shape (2, batches, m).
        groupings: The plausible ways to group the rows into scenes. The count test finds too many high scores
            only if it does so under each of them. Without any, the rows are independent.
    """
    size = scores.shape[2]
    weights = groupings[0].weights if groupings else np.ones(size)
    scenes = min((grouping.size for grouping in groupings), default=size)

    def p_values_for(kind: int, *, lenient: bool = False) -> Floats:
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
        # With independent images and no fitted tail, the row test would add nothing to the count test.
        if tail.fitted is not None or scenes < size:
            row_test = simes(_row_p_values(calibration, kind, tail, scores[kind]), weights)
            p_values = np.minimum(p_values / (1 - _ROW_TEST_SHARE), row_test / _ROW_TEST_SHARE)
        return calibration.per_share(kind, p_values)

    # A batch is `attacked` only if the test also rejects with the policy's leeway, which tolerates some extra
    # high scores. An excess within the leeway makes it `altered` instead, so the leeway changes neither the
    # false positive rate nor the overall p-value.
    strict = p_values_for(0)
    p_values = np.maximum(strict, p_values_for(0, lenient=True)), np.minimum(strict, p_values_for(1))
    return [PValues(*pair) for pair in np.transpose(p_values).tolist()]


def _row_p_values(calibration: Calibration, kind: int, tail: Tail, scores: Floats) -> Floats:
    """Bound the fraction of clean images that score as high as each score, with copies counted or not."""
    chances = tail.chances(scores)
    if (clean := calibration.scores_with_copies) is None:
        return chances
    with_copies = conformal_p_values(scores.ravel(), clean[kind]).reshape(scores.shape)
    return np.where(scores > tail.thresholds[0], chances, np.maximum(chances, with_copies))
