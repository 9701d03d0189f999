"""Tests every detector on every set of images: on single images, on batches, and for its speed.

The pool is the clean test set. Each other set is made by one attack or one harmless change.
"""

import time
from collections.abc import Iterable, Iterator, Mapping

from toposentry.arrays import Arrays
from toposentry.attacks.patch import PatchAttack
from toposentry.attacks.registry import find_attack
from toposentry.attacks.settings import AttackSettings
from toposentry.attacks.words import WordsAttack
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


def harmless_sets(
    study: Study, attacks: Iterable[AttackSettings], count: int, at_input_size: bool
) -> Iterator[ImageSet]:
    """Yield sets of `count` images under noise, JPEG compression, a mild blur, and brightening.

    There is one set with noise of 4/255, and one for each larger `eps` among the `attacks`. Attacks that seek
    the smallest change add no set, because they need not use all of their `eps`. A patch or written words
    add sets with a harmless caption, watermark, logo and emoji.
    """
    kinds = [(find_attack(settings.attack), settings.levels) for settings in attacks]
    budgets = {levels for attack, levels in kinds if attack.has_budget and not attack.is_minimal}
    levels = sorted({_USUAL_NOISE, *(budget for budget in budgets if budget > _USUAL_NOISE)})
    size = next(study.sources(study.originals(1), at_input_size)).shape[1:]
    yield from study.controls(levels, 0.5 if is_small(size) else 1.0, count, at_input_size)
    if any(isinstance(attack, PatchAttack | WordsAttack) for attack, _ in kinds):
        yield from study.overlays(count, at_input_size)


def examine(
    study: Study, plan: Plan, detectors: Mapping[str, Detector], pending: Iterable[ImageSet], fitted: Arrays
) -> tuple[Evaluation, dict[str, CalibratedDetector]]:
    """Fit the detectors on the images `fitted`, and test them on the pool and on each `pending` set.

    The detectors are fitted before the sets are made, so that an error does not wait for a slow attack.

    Returns:
        The evaluation, without its rows on evasion, and the fitted per-image detectors by name.
    """
    calibrated = {
        name: CalibratedDetector(name, detector, study, plan, fitted)
        for name, detector in detectors.items()
        if not isinstance(detector, BatchDetector)
    }
    tests = {name: detector for name, detector in detectors.items() if isinstance(detector, BatchDetector)}
    for test in tests.values():
        test.set_holdout(fitted, study.texts if isinstance(test, TopologicalMMD) else None)
    image_sets, pool = list(pending), len(study.pool["numbers"])
    sources = [ImageSetRow("Clean", True, pool, pool)]
    sources += [ImageSetRow(one.title, one.is_harmless, one.size, one.tried) for one in image_sets]
    titles = ["One class", *(source.images for source in sources)]
    if len(set(titles)) < len(titles):
        raise ToposentryError(f"two sets of images are called '{max(titles, key=titles.count)}'; rename one")
    trials = Trials(study, tests, image_sets[0], image_sets, plan.alpha)

    def test_rows(title: str, source: BatchSource, size: int, changed: int) -> list[BatchRow]:
        """Return a row for each batch detector, or no rows if there are too few images to test."""
        if not tests or size < MIN_BATCH_SIZE:
            return []
        found = trials.rejections(source, size, plan.trials, 0 if source == "clean" else size - changed)
        return [BatchRow(title, size, changed, name, None, found.share(name)) for name in tests if found]

    images = [one.image_row("Clean", one.clean) for one in calibrated.values()]
    batches = list[BatchRow]()
    # A batch that is larger than its set of images is skipped, as it would count copies as independent.
    for size in (size for size in plan.batch_sizes if size <= pool):
        batches += [one.batch_row("Clean", one.clean, size, 0) for one in calibrated.values()]
        batches += test_rows("Clean", "clean", size, 0)
        batches += filter(None, (one.one_class_row(size) for one in calibrated.values()))
        batches += test_rows("One class", "one class", size, size)
    for image_set in image_sets:
        title, shares = image_set.title, [1] if image_set.is_harmless else plan.shares
        scored = [(one, one.scores(image_set.changed)) for one in calibrated.values()]
        images += [one.image_row(title, scores) for one, scores in scored]
        for size in plan.batch_sizes:
            for changed in sorted({max(1, int(size * share + 1e-9)) for share in shares}):
                if changed <= image_set.size and size - changed <= pool:
                    batches += [one.batch_row(title, scores, size, changed) for one, scores in scored]
                    batches += test_rows(title, image_set, size, changed)

    costs = tuple(_cost(name, detector, study.model, study.pool) for name, detector in detectors.items())
    rows = tuple(sources), tuple(images), tuple(batches)
    return Evaluation(study.title, plan.alpha, len(fitted["numbers"]), *rows, (), costs), calibrated


def _cost(name: str, detector: Detector, model: Model, pool: Arrays) -> Cost:
    """Time the model passes and the scoring of one batch, without the cache and without reading files."""
    images, start = pool["pixels"][: model.inference_batch_size], time.perf_counter()
    measured = measure_pixels(model, detector, images)
    (detector.describe if isinstance(detector, BatchDetector) else detector.score)(measured)
    return Cost(name, detector.passes, 1000 * (time.perf_counter() - start) / len(images))
