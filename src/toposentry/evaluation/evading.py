"""Attackers who know the default detector, and how they fare as their steps grow."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, join, take
from toposentry.attacks.evasion import DEFAULT_STEPS, Evasion, evasion_batch_size
from toposentry.attacks.run import classes_named, whole_levels
from toposentry.attacks.task import AttackTask
from toposentry.detectors.default import DefaultDetector
from toposentry.errors import ToposentryError
from toposentry.evaluation.calibrated import CalibratedDetector
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.results import EvasionRow
from toposentry.evaluation.scoring import KEY, measure_pixels
from toposentry.evaluation.study import Study
from toposentry.sentry import calibration
from toposentry.stats.intervals import share

_ATTACKERS_KEY = b"attacker"
# From the attacker's best outcome to the worst.
_OUTCOMES = ("clean", "altered", "attacked", "failed")


@dataclass(frozen=True)
class Evader:
    """Attacks `images` within `eps` for `steps`. One attacker may `resubmit` that many versions of each."""

    eps: float | str = "4/255"
    images: int = 50
    steps: int = DEFAULT_STEPS
    resubmit: int = 5

    def __post_init__(self) -> None:
        whole_levels(self.eps)
        if min(self.images, self.steps, self.resubmit) < 1:
            raise ToposentryError("evasion needs at least 1 image, 1 step and 1 submission")

    @property
    def checkpoints(self) -> list[int]:
        return sorted({max(1, self.steps * part // 8) for part in (1, 2, 4, 6, 8)})


def evasion_rows(
    study: Study, calibrated: CalibratedDetector, evader: Evader, at_input_size: bool
) -> Iterator[EvasionRow]:
    """One search serves all three attackers.

    No key is better than another, so the search's own stands for a stolen one, and the protocol's for one
    that stayed secret.
    """
    detector = calibrated.detector
    if not isinstance(detector, DefaultDetector):
        raise ToposentryError("evasion aims at the default detector, but 'default' names another")
    evasion = Evasion(detector, calibrated.calibration, _ATTACKERS_KEY, calibrated.alpha)
    originals, size = study.originals(evader.images), evasion_batch_size(study.model, detector)
    fitted = hashlib.sha256(calibrated.calibration.scores.round(4).tobytes()).hexdigest()
    recipe = study.identity, replace(evader, images=1), fitted, calibrated.alpha, at_input_size
    code = code_digest(
        _outcomes,
        Evader,
        Evasion,
        CalibratedDetector,
        type(detector),
        calibration,
        type(study.model.preprocess),
    )
    parts = []
    with study.progress("Evading", len(originals["numbers"])) as show:
        for start in range(0, len(originals["numbers"]), size):
            group = take(originals, slice(start, start + size))
            search = partial(_outcomes, study, calibrated, evasion, evader, group, at_input_size)
            parts.append(study.cache.get(recipe, group["pixels"], search, code=code))
            show(start + len(group["numbers"]))
    titles = "Without the key", f"Without the key, {evader.resubmit} submissions", "With the key"
    for title, outcomes in zip(titles, join(parts)["outcomes"].transpose(2, 1, 0), strict=True):
        for steps, own in zip(evader.checkpoints, np.array(_OUTCOMES)[outcomes], strict=True):
            fooled = own[own != "failed"]
            verdicts = (share(fooled == name) if len(fooled) else None for name in _OUTCOMES[2::-1])
            yield EvasionRow(
                title, f"{whole_levels(evader.eps)}/255", steps, share(own != "failed"), *verdicts
            )


def _outcomes(
    study: Study,
    calibrated: CalibratedDetector,
    evasion: Evasion,
    evader: Evader,
    group: Arrays,
    at_input_size: bool,
) -> Arrays:
    """(images, checkpoints, attackers) places in `_OUTCOMES`."""
    model, before = study.model, study.predictions(group)

    def best(images: Sequence[Tensor], row: int, key: bytes) -> Array:
        """The best outcome among the first image, the first two, and so on."""
        measured = measure_pixels(model, evasion.detector, study.resized(iter(images)), key)
        verdicts = calibrated.verdicts(
            calibrated.calibration.judge_images(evasion.detector.score(measured).both())
        )
        failed = np.array(model.labels)[measured["predictions"][:, 0]] == before[row]
        return np.minimum.accumulate([_OUTCOMES.index(name) for name in np.where(failed, "failed", verdicts)])

    sources, own = list(study.sources(group, at_input_size)), classes_named(model, before.tolist())
    task = AttackTask(model, sources, own, whole_levels(evader.eps), evader.steps, False, torch.Generator())
    found = [
        [
            [*best(one.submissions(), row, KEY)[[0, -1]], *best([one.checked[1]], row, _ATTACKERS_KEY)]
            for row, one in enumerate(attempts)
        ]
        for step, attempts in enumerate(evasion.search(task, evader.resubmit))
        if step in evader.checkpoints
    ]
    return {"outcomes": np.array(found).swapaxes(0, 1)}
