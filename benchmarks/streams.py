"""False alarms and delays of the stream's alarm on real scores, as docs/tables/streams.md.

    python benchmarks/streams.py DATA

`splits.py` says what DATA holds. A stopped run resumes.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from subjects import Subject, own_size, write_tables
from tiny import sized
from toposentry.arrays import join, take
from toposentry.evaluation.scoring import measure_group
from toposentry.report.tables import Table
from toposentry.sentry.clean_set import calibrate
from toposentry.serving.alarm import Alarm

FITS, CLEAN, ONSETS, ATTACKED = sized((20, 50_000, 10, 32), (1, 200, 1, 12))
BEFORE, AFTER = 300, 1_000
INTRODUCTION = f"""# Streams

`python benchmarks/streams.py DATA` writes this page. The run length is set to 10,000. Each of {FITS} fits
takes a random 1,400 of 2,000 clean images. Its streams are drawn, with replacement, from the scores of the
other 600.

False alarms are counted on {CLEAN:,} clean images per fit. The highest of 600 scores differ by chance from
their source's, and a long stream of them shows that. The second row of each table removes this effect, by
drawing the calibration from the same 600.

Delays come from {ONSETS} streams per fit and attack, which draw on {ATTACKED} attacked images. After
{BEFORE} clean images, each image is attacked with a chance of one in ten. The delay is the number of images
from there to the first `attacked` alarm.
"""


def delay(alarm: Alarm, clean: np.ndarray, attacked: np.ndarray, random: np.random.Generator) -> float:
    is_attacked = (random.random(BEFORE + AFTER) < 0.1) & (np.arange(BEFORE + AFTER) >= BEFORE)
    stream = np.where(
        is_attacked[:, None], *(random.choice(part, len(is_attacked)) for part in (attacked, clean))
    )
    alarms = (
        place for place, scores in enumerate(stream, 1 - BEFORE) if alarm.count(scores)[1] == "attacked"
    )
    return next((place for place in alarms if place > 0), AFTER)


def tables(subject: Subject) -> Iterator[Table]:
    study, random = subject.study(), np.random.default_rng(0)
    clean = join([measure_group(study, subject.detector(), group) for group in (study.holdout, study.pool)])
    # An attack gets ten tries per image wanted, and the weaker one seldom fools LeNet.
    wanted = subject.count if subject.is_lenet else ATTACKED
    attacks = {
        settings.title: measure_group(
            study, subject.detector(), take(study.image_set(settings, wanted).changed, slice(ATTACKED))
        )
        for settings in own_size("pgd", 3 if subject.is_lenet else 1, subject.levels)
    }
    false_alarms, delays = {"The fit's": [], "Drawn from the 600": []}, {title: [] for title in attacks}
    for seed in range(FITS):
        fitted, left = np.split(random.permutation(len(clean["predictions"])), [subject.holdout])
        calibration = calibrate(detector := subject.detector(), take(clean, fitted), seed)
        scores = detector.score(take(clean, left)).both().T
        drawn = replace(calibration, scores=random.choice(scores, calibration.size).T)
        for counts, alarm in zip(false_alarms.values(), map(Alarm, (calibration, drawn)), strict=True):
            counts.append(sum(alarm.count(pair)[1] is not None for pair in random.choice(scores, CLEAN)))
        for title, measured in attacks.items():
            attacked = detector.score(measured).both().T
            delays[title] += [delay(Alarm(calibration), scores, attacked, random) for _ in range(ONSETS)]
    rows = [
        [title, sum(counts), sum(count > CLEAN / 10_000 for count in counts), max(counts)]
        for title, counts in false_alarms.items()
    ]
    columns = ["Calibration", "False alarms", "Fits with more than their share", "Most in one fit"]
    yield Table(f"{FITS * CLEAN:,} clean images, which allow {FITS * CLEAN // 10_000} alarms", columns, rows)
    rows = [[title, *map(round, np.quantile(found, [0.5, 0.9]))] for title, found in delays.items()]
    yield Table(f"Delays in images, up to {AFTER:,}", ["Attack", "Median", "90th percentile"], rows, digits=0)


if __name__ == "__main__":
    write_tables(__doc__, "streams", INTRODUCTION, tables)
