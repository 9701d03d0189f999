"""Fits and calibrates a per-image detector as `Sentry.fit` does, and counts how often it flags images.

The pool is the clean test set. A changed image is one that was attacked, or was altered harmlessly. A group
is a dict of arrays with one row per image, as `Study` returns it.
"""

from collections.abc import Callable, Sequence
from itertools import cycle, islice

import numpy as np
from sklearn.metrics import roc_curve

from toposentry.arrays import Array, Arrays, Floats, Integers, Mask
from toposentry.detectors import ImageDetector
from toposentry.detectors.protocol import checked_scores
from toposentry.evaluation.plan import MIN_SET_SIZE, Plan
from toposentry.evaluation.results import BatchRow, ImageRow
from toposentry.evaluation.scoring import measure_group, whole_image_scores
from toposentry.evaluation.study import Study
from toposentry.sentry.batch_test import judge_batches
from toposentry.sentry.calibration import PValues
from toposentry.sentry.clean_set import calibrate
from toposentry.stats import conformal_p_values
from toposentry.stats.intervals import Estimate, auc, jackknife, share

# Takes the indices of the clean and of the changed images that may be sampled. Returns the scores of random
# batches of them, of shape (2, trials, batch size).
_DrawBatches = Callable[[Integers, Integers], Floats]


class CalibratedDetector:
    """A detector, fitted and calibrated on the group `fitted`. `clean` is its scores of the pool."""

    def __init__(self, name: str, detector: ImageDetector, study: Study, plan: Plan, fitted: Arrays) -> None:
        self.name, self.detector, self._study, self._plan = name, detector, study, plan
        self.alpha = plan.alpha
        measured = measure_group(study, detector, fitted, name)
        self.calibration = calibrate(detector, measured, study.splits.seed)
        self.calibration.check_alpha(plan.alpha, detector)
        self.clean = self.scores(study.pool)

    def scores(self, group: Arrays) -> Floats:
        """Return the (2, N) scores of a group of N images.

        The first row decides the verdict `attacked`, and the second the verdict `altered`.
        """
        if "whole" in group:
            return whole_image_scores(self._study, self.detector, self.calibration.policy, group["whole"])
        measured = measure_group(self._study, self.detector, group, self.name)
        return checked_scores(self.detector, measured).both()

    def verdicts(self, judgements: Sequence[PValues]) -> Array:
        """Return the verdict that each set of p-values gets at `alpha`."""
        return np.array([judgement.verdict(self.alpha) for judgement in judgements])

    def image_row(self, title: str, scores: Floats) -> ImageRow:
        """Return the rates at which single images with these `scores` are caught."""
        calibration = self.calibration
        main = int(calibration.main_verdict == "altered")
        clean, changed = self.clean[main], scores[main]
        p_values, ranks = conformal_p_values(changed, calibration.main_scores), calibration.size + 1
        caught = [share(p_values <= rate) if rate * ranks >= 1 else None for rate in (0.05, 0.01)]
        verdicts = self.verdicts(calibration.judge_images(scores))
        rates = caught[0], caught[1], share(verdicts == "attacked"), share(verdicts != "clean")
        if scores is self.clean:
            return ImageRow(title, self.name, None, *rates, ())
        is_changed = np.repeat([False, True], [len(clean), len(changed)])
        false_positives, true_positives, _ = roc_curve(is_changed, np.concatenate([clean, changed]))
        curve = zip(false_positives.round(4).tolist(), true_positives.round(4).tolist(), strict=True)
        return ImageRow(title, self.name, auc(clean, changed), *rates, tuple(curve))

    def batch_row(self, title: str, scores: Floats, size: int, changed: int) -> BatchRow:
        """Return the rates for batches of `size` images, of which `changed` are sampled from `scores`."""

        def draw(clean_rows: Integers, changed_rows: Integers) -> Floats:
            random, trials = self._random(size), self._plan.trials
            drawn = scores[:, random.choice(changed_rows, (trials, changed))]
            rest = self.clean[:, random.choice(clean_rows, (trials, size - changed))]
            return np.concatenate([drawn, rest], axis=2)

        return BatchRow(title, size, changed, self.name, *self._rates(draw, scores.shape[1]))

    def one_class_row(self, size: int) -> BatchRow | None:
        """Return the rates for clean batches in which all images have the same predicted class.

        Only classes with at least ten images in the pool are used. The result is None if there is no such
        class.
        """
        classes = self._study.predictions(self._study.pool)
        names, counts = np.unique(classes, return_counts=True)
        if len(common := names[counts >= MIN_SET_SIZE]) == 0 or not self._study.model.labels:
            return None

        def draw(clean: Integers, _: Integers) -> Floats:
            random, members = self._random(size), [clean[classes[clean] == name] for name in common]
            members = [rows for rows in members if len(rows)]
            batches = [random.choice(rows, size) for rows in islice(cycle(members), self._plan.trials)]
            return self.clean[:, batches]

        return BatchRow("One class", size, size, self.name, *self._rates(draw, 0))

    def _random(self, size: int) -> np.random.Generator:
        return np.random.default_rng([self._study.splits.seed, size])

    def _rates(self, draw: _DrawBatches, count: int) -> list[Estimate]:
        """Return the share of batches that are called attacked, and the share with any verdict but clean.

        `draw` samples the batches from the pool and from `count` changed images. Batches share images, and so
        are not independent. Each confidence interval is therefore widened to include a second one, from a
        jackknife over the images.
        """
        pool = self.clean.shape[1]

        def hits(kept: Mask) -> Array:
            batches = draw(np.flatnonzero(kept[:pool]), np.flatnonzero(kept[pool:]))
            verdicts = self.verdicts(judge_batches(self.calibration, batches))
            return np.array([verdicts == "attacked", verdicts != "clean"])

        across = jackknife(lambda kept: hits(kept).mean(axis=1), pool + count)
        within = map(share, hits(np.ones(pool + count, bool)))
        return [
            Estimate(one.value, max(0, min(one.low, other.low)), min(1, max(one.high, other.high)))
            for one, other in zip(within, across, strict=True)
        ]
