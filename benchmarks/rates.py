"""False alarms of the default detector, its fitted tail, and its batch test, as docs/tables/rates.md.

    python benchmarks/rates.py DATA

`splits.py` says what DATA holds. A stopped run resumes.
"""

from collections.abc import Iterator

import numpy as np

import splits
from subjects import Subject, own_size, spread, write_tables
from tiny import sized
from toposentry.arrays import Arrays, join, take
from toposentry.detectors.default import DefaultDetector
from toposentry.evaluation.scoring import measure_group
from toposentry.report.tables import Table
from toposentry.sentry.batch_test import judge_batches
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration
from toposentry.sentry.clean_set import TooManyOutliersError, calibrate
from toposentry.stats.tail import FITTED_BOUNDS

FITS, TAIL_FITS, TRIALS = sized((40, 6, 400), (2, 1, 4))
ATTACKED, LENET_IMAGES = sized((64, 22_000), (12, 200))
MAX_POOLED = 8_000
SMALL_FIT, MEDIUM_FIT, POISONED_FIT = sized((110, 400, 600), (100, 105, 110))
INTRODUCTION = f"""# False positives and batches

`python benchmarks/rates.py DATA` writes this page. Alpha is 0.05 unless stated. Where a table covers
several fits, a percentage is their mean, with their 5th and 95th percentiles in brackets. Other brackets
hold 95% intervals. The attack is PGD with 10 steps, within 4/255 or, on LeNet, within 0.1. The tables that
cover several fits draw on {ATTACKED} images that it fooled.
"""


def refits(
    subject: Subject, clean: Arrays, size: int, count: int, planted: Arrays | None = None
) -> Iterator[tuple[DefaultDetector, Calibration | None, Arrays]]:
    """Fits on a random `size` of the images, each with the images that it left. A refused fit gives None."""
    for seed in range(count):
        fitted, left = np.split(np.random.default_rng(seed).permutation(len(clean["predictions"])), [size])
        images = take(clean, fitted) if planted is None else join([take(clean, fitted), planted])
        try:
            calibration = calibrate(detector := subject.detector(), images, seed)
        except TooManyOutliersError:
            calibration = None
        yield detector, calibration, take(clean, left)


def rate(judgements: list, verdict: str = "clean") -> float:
    return np.mean([one.verdict(DEFAULT_ALPHA) == verdict for one in judgements])


def false_alarms(subject: Subject, clean: Arrays) -> Table:
    sizes, found, random = (10, 100, subject.pool), [], np.random.default_rng(0)
    for detector, calibration, left in refits(subject, clean, subject.holdout, FITS):
        scores = detector.score(left).both()
        orders = np.argsort(random.random((TRIALS, scores.shape[1])), axis=1)
        judged = [calibration.judge_images(scores)]
        judged += [judge_batches(calibration, scores[:, orders[:, :size]]) for size in sizes]
        found.append([1 - rate(each) for each in judged])
    titles = ["Image", *(f"Batch of {size}" for size in sizes)]
    rows = [
        [title, spread(rates), f"{np.sum(rates <= DEFAULT_ALPHA)} of {FITS}"]
        for title, rates in zip(titles, np.array(found).T, strict=True)
    ]
    title = f"False alarms over {FITS} fits on {subject.holdout:,} images"
    return Table(title, ["Clean", "Not clean", "Fits at or under 5%"], rows, digits=1, scale=100)


def fitted_tail(subject: Subject, clean: Arrays) -> Table:
    """Also what the screening of a clean fit costs."""
    rows = []
    for size in (SMALL_FIT, MEDIUM_FIT, subject.holdout):
        fits = list(refits(subject, clean, size, TAIL_FITS))
        kept = [(detector, calibration, left) for detector, calibration, left in fits if calibration]
        chances = np.concatenate(
            [one.p_values(0, detector.score(left).attacked) for detector, one, left in kept]
        )
        rows.append(
            [
                size,
                len(chances),
                *(f"{np.sum(chances <= bound)} ({bound * len(chances):.1f})" for bound in FITTED_BOUNDS),
                f"{sum(len(one.set_aside) for _, one, _ in kept)} of {size * len(kept):,}",
                len(fits) - len(kept),
            ]
        )
    title = (
        f"The fitted tail on {len(clean['predictions']):,} clean images, over {TAIL_FITS} fits of "
        "each size. Brackets hold the number that the p-value allows"
    )
    columns = [
        "Fit on",
        "Scores",
        *(f"p up to {bound:g}" for bound in FITTED_BOUNDS),
        "Set aside",
        "Fits refused",
    ]
    return Table(title, columns, rows)


def small_fits(subject: Subject, clean: Arrays, attacked: Arrays) -> Table:
    rows, random = [], np.random.default_rng(0)
    for size, bad, total in ((SMALL_FIT, 1, 1), (MEDIUM_FIT, 2, 100), (MEDIUM_FIT, 5, 100)):
        rates = []
        for detector, calibration, left in refits(subject, clean, size, FITS // 2):
            parts = zip((attacked, take(left, slice(600))), (bad, total - bad), strict=True)
            scored = [(detector.score(images).both(), count) for images, count in parts]
            drawn = [
                scores[:, random.integers(scores.shape[1], size=(TRIALS, count))] for scores, count in scored
            ]
            rates += (
                [rate(judge_batches(calibration, np.concatenate(drawn, axis=2)), "attacked")]
                if calibration
                else []
            )
        rows.append([size, f"{bad} of {total}", spread(np.array(rates))])
    title = f"Batches with PGD images, over {FITS // 2} fits"
    return Table(title, ["Fit on", "Attacked images", "Batch called attacked"], rows, digits=1, scale=100)


def poisoned_fits(subject: Subject, clean: Arrays, attacked: Arrays) -> Table:
    """The planted images are never among those that detection is measured on."""
    rows, size, tested = [], POISONED_FIT, take(attacked, slice(ATTACKED // 2, None))
    for count in (0, round(0.03 * size), ATTACKED // 2):
        fits = list(refits(subject, clean, size - count, FITS // 2, take(attacked, slice(count))))
        caught = [
            np.mean(detector.score(tested).attacked > calibration.threshold(0.01))
            for detector, calibration, _ in fits
            if calibration
        ]
        rows.append(
            [f"{count} of {size}", len(fits) - len(caught), spread(np.array(caught)) if caught else None]
        )
    title = f"Fits that hold PGD images, {FITS // 2} of each"
    return Table(
        title, ["Attacked in the fit", "Fits refused", "Detection at alpha 0.01"], rows, digits=1, scale=100
    )


def batches(subject: Subject) -> Table:
    pgd, count = own_size("pgd", subject.levels), subject.count
    found = subject.evaluate(detectors="default", attacks=pgd, count=count, batch_sizes=[50], shares=[0.1])
    rows = [[row.images, row.changed, row.attacked, row.flagged] for row in found.batches]
    title = f"Batches of 50, drawn from {count} changed images, after one fit on {subject.holdout:,}"
    return Table(title, ["Images", "Changed", "Attacked", "Not clean"], rows, digits=0, scale=100)


def tables(subject: Subject) -> Iterator[Table]:
    study = subject.study()
    clean = join([measure_group(study, subject.detector(), group) for group in (study.holdout, study.pool)])
    many = clean
    if subject.is_lenet:
        # LeNet's clean scores have rare high values, and a few hundred images cannot show how rare. That the
        # network was trained on these images does not matter, as the fit and the test share them.
        pixels = splits.training_set(subject.data, subject.images)[0][:LENET_IMAGES]
        many = measure_group(study, subject.detector(), {"pixels": pixels})
    yield false_alarms(subject, take(many, slice(MAX_POOLED)))
    yield fitted_tail(subject, many)
    image_set = study.image_set(own_size("pgd", subject.levels)[0], ATTACKED)
    attacked = measure_group(study, subject.detector(), image_set.changed)
    yield small_fits(subject, clean, attacked)
    yield poisoned_fits(subject, clean, attacked)
    yield batches(subject)


if __name__ == "__main__":
    write_tables(__doc__, "rates", INTRODUCTION, tables)
