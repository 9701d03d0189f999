"""A per-image detector, fitted and calibrated as `fit` does, and its figures on sets of images."""

from collections.abc import Callable, Sequence

import numpy as np
from sklearn.metrics import roc_curve

from toposentry.arrays import Array, Arrays, Floats, Integers, Mask
from toposentry.detectors import ImageDetector
from toposentry.detectors.protocol import checked_scores
from toposentry.evaluation.plan import MIN_SET_SIZE, Plan
from toposentry.evaluation.results import BatchRow, ImageRow
from toposentry.evaluation.scoring import measure_group
from toposentry.evaluation.study import Study
from toposentry.sentry.batch_test import judge_batches
from toposentry.sentry.calibration import PValues
from toposentry.sentry.clean_set import calibrate
from toposentry.stats import conformal_p_values
from toposentry.stats.intervals import Estimate, auc, jackknife, share

# Which clean and which changed images may be drawn, to the (2, trials, size) scores of batches.
_Draw = Callable[[Integers, Integers], Floats]


class CalibratedDetector:
    def __init__(self, name: str, detector: ImageDetector, study: Study, plan: Plan, fitted: Arrays) -> None:
        self.name, self.detector, self._study, self._plan = name, detector, study, plan
        self.alpha = plan.alpha
        self.calibration = calibrate(
            detector, measure_group(study, detector, fitted, name), study.splits.seed
        )
        self.calibration.check_alpha(plan.alpha, detector)
        self.clean = self.scores(study.pool)

    def scores(self, group: Arrays) -> Floats:
        """(2, n), for `attacked` and for `altered`."""
        return checked_scores(
            self.detector, measure_group(self._study, self.detector, group, self.name)
        ).both()

    def verdicts(self, judgements: Sequence[PValues]) -> Array:
        return np.array([judgement.verdict(self.alpha) for judgement in judgements])

    def image_row(self, title: str, scores: Floats) -> ImageRow:
        main = int(self.calibration.main_verdict == "altered")
        clean, own = self.clean[main], scores[main]
        p_values = conformal_p_values(own, self.calibration.main_scores)
        caught = (
            share(p_values <= rate) if rate * (self.calibration.size + 1) >= 1 else None
            for rate in (0.05, 0.01)
        )
        verdicts = self.verdicts(self.calibration.judge_images(scores))
        alarms, hits, _ = roc_curve(
            np.arange(len(clean) + len(own)) >= len(clean), np.concatenate([clean, own])
        )
        return ImageRow(
            title,
            self.name,
            None if scores is self.clean else auc(clean, own),
            next(caught),
            next(caught),
            share(verdicts == "attacked"),
            share(verdicts != "clean"),
            ()
            if scores is self.clean
            else tuple(zip(alarms.round(4).tolist(), hits.round(4).tolist(), strict=True)),
        )

    def batch_row(self, title: str, scores: Floats, size: int, changed: int) -> BatchRow:
        def draw(clean: Integers, own: Integers) -> Floats:
            random, trials = self._random(size), self._plan.trials
            parts = (
                scores[:, random.choice(own, (trials, changed))],
                self.clean[:, random.choice(clean, (trials, size - changed))],
            )
            return np.concatenate(parts, axis=2)

        return BatchRow(title, size, changed, self.name, *self._rates(draw, scores.shape[1]))

    def one_class_row(self, size: int) -> BatchRow | None:
        """Each batch is of one predicted class, among those with ten images or more in the pool."""
        classes = self._study.predictions(self._study.pool)
        names, counts = np.unique(classes, return_counts=True)
        if len(common := names[counts >= MIN_SET_SIZE]) == 0:
            return None

        def draw(clean: Integers, _: Integers) -> Floats:
            random, members = self._random(size), [clean[classes[clean] == name] for name in common]
            members = [rows for rows in members if len(rows)]
            return self.clean[
                :, [random.choice(members[trial % len(members)], size) for trial in range(self._plan.trials)]
            ]

        return BatchRow("One class", size, size, self.name, *self._rates(draw, 0))

    def _random(self, size: int) -> np.random.Generator:
        return np.random.default_rng([self._study.splits.seed, size])

    def _rates(self, draw: _Draw, count: int) -> list[Estimate]:
        """Batches called attacked, and flagged. Trials share images, so intervals also leave images out."""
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
