"""Every detector on every set of images: singly, in batches, and against the clock."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from toposentry.arrays import Arrays
from toposentry.attacks.registry import find_attack
from toposentry.detectors import BatchDetector, Detector
from toposentry.detectors.batch.topological import TopologicalMMD
from toposentry.detectors.views import is_small
from toposentry.errors import ToposentryError
from toposentry.evaluation.calibrated import CalibratedDetector
from toposentry.evaluation.plan import Plan
from toposentry.evaluation.results import BatchRow, Cost, Evaluation, ImageSetRow
from toposentry.evaluation.scoring import measure_pixels
from toposentry.evaluation.study import ImageSet, Study
from toposentry.evaluation.trials import BatchSource, Trials
from toposentry.models import Model
from toposentry.sentry.reference import MIN_BATCH_SIZE

_USUAL_NOISE = 4


def harmless_sets(study: Study, plan: Plan, at_input_size: bool) -> Iterator[ImageSet]:
    """Noise of 4/255 and of each larger budget that an attack uses up, JPEG, a mild blur, and brightening."""
    budgets = {settings.levels for settings in plan.attacks if not find_attack(settings.attack).is_minimal}
    levels = sorted({_USUAL_NOISE, *(budget for budget in budgets if budget > _USUAL_NOISE)})
    size = next(study.sources(study.originals(1), at_input_size)).shape[1:]
    return study.controls(levels, 0.5 if is_small(size) else 1.0, plan.images, at_input_size)


def examine(
    study: Study, plan: Plan, detectors: Mapping[str, Detector], made: Iterable[ImageSet], fitted: Arrays
) -> tuple[Evaluation, dict[str, CalibratedDetector]]:
    """Also gives the fitted per-image detectors. They come first, so that an error waits for no attack."""
    calibrated = {
        name: CalibratedDetector(name, detector, study, plan, fitted)
        for name, detector in detectors.items()
        if not isinstance(detector, BatchDetector)
    }
    tests = {name: detector for name, detector in detectors.items() if isinstance(detector, BatchDetector)}
    for test in tests.values():
        test.set_holdout(fitted, study.texts if isinstance(test, TopologicalMMD) else None)
    image_sets = list(made)
    titles, pool = (
        ["Clean", "One class", *(image_set.title for image_set in image_sets)],
        len(study.pool["numbers"]),
    )
    if len(set(titles)) < len(titles):
        raise ToposentryError(f"two sets of images are called '{max(titles, key=titles.count)}'; rename one")
    trials = Trials(study, plan, tests, image_sets[0], image_sets)

    def tested(title: str, source: BatchSource, size: int, changed: int) -> Iterator[BatchRow]:
        found = trials.rejections(source, size, size - changed) if tests and size >= MIN_BATCH_SIZE else None
        yield from (BatchRow(title, size, changed, name, None, found.share(name)) for name in tests if found)

    images = [one.image_row("Clean", one.clean) for one in calibrated.values()]
    batches = list[BatchRow]()
    # A batch that its images cannot fill would count copies as independent.
    for size in (size for size in plan.batch_sizes if size <= pool):
        batches += [one.batch_row("Clean", one.clean, size, 0) for one in calibrated.values()]
        batches += [replace(row, changed=0) for row in tested("Clean", "clean", size, size)]
        batches += filter(None, (one.one_class_row(size) for one in calibrated.values()))
        batches += tested("One class", "one class", size, size)
    for image_set in image_sets:
        scores = {one: one.scores(image_set.changed) for one in calibrated.values()}
        images += [one.image_row(image_set.title, own) for one, own in scores.items()]
        for size in plan.batch_sizes:
            for changed in sorted(
                {size} if image_set.is_harmless else {max(1, int(size * part + 1e-9)) for part in plan.shares}
            ):
                if changed > image_set.size or size - changed > pool:
                    continue
                batches += [one.batch_row(image_set.title, own, size, changed) for one, own in scores.items()]
                batches += tested(image_set.title, image_set, size, changed)

    sources = (
        ImageSetRow("Clean", True, pool, pool),
        *(
            ImageSetRow(image_set.title, image_set.is_harmless, image_set.size, image_set.tried)
            for image_set in image_sets
        ),
    )
    costs = tuple(_cost(name, detector, study.model, study.pool) for name, detector in detectors.items())
    count = len(fitted["numbers"])
    return Evaluation(
        study.title, plan.alpha, count, sources, tuple(images), tuple(batches), (), costs
    ), calibrated


def _cost(name: str, detector: Detector, model: Model, pool: Arrays) -> Cost:
    """Of one batch of real passes and its scoring, without reading files."""
    images, start = pool["pixels"][: model.inference_batch_size], time.perf_counter()
    measured = measure_pixels(model, detector, images)
    (detector.describe if isinstance(detector, BatchDetector) else detector.score)(measured)
    return Cost(name, detector.passes, 1000 * (time.perf_counter() - start) / len(images))
