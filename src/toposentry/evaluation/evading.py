"""Tests attackers who know the default detector, and search for images that it calls clean.

The detector transforms each image at random, seeded by a secret key. Only an attacker who has the key can
predict those transformations.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, join, take
from toposentry.attacks.evasion import DEFAULT_STEPS, Evasion, evasion_batch_size
from toposentry.attacks.goals import Goal
from toposentry.attacks.settings import whole_levels
from toposentry.attacks.task import AttackTask, features_of
from toposentry.detectors.default import DefaultDetector
from toposentry.errors import ToposentryError
from toposentry.evaluation.calibrated import CalibratedDetector
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.identity import identify
from toposentry.evaluation.results import EvasionRow
from toposentry.evaluation.scoring import KEY, measure_pixels
from toposentry.evaluation.study import Study
from toposentry.images.convert import channels_first
from toposentry.models.loaders.second_models import SecondModel
from toposentry.sentry import calibration
from toposentry.stats.intervals import share

_ATTACKERS_KEY = b"attacker"
# These run from the attacker's best outcome to the worst. "failed" means that the model was not fooled.
_OUTCOMES = ("clean", "altered", "attacked", "failed")


@dataclass(frozen=True)
class Evader:
    """The settings of the attackers who know the default detector. Give one to `evaluate` as `evade`.

    A sentry's secret key seeds the detector's random transformations of each image, so that an attacker
    cannot predict them. Three attackers are tested. The first lacks the key, the second lacks it but may
    submit several versions of each image, and the third has the key. Only the third has a private second
    model. The others aim at stand-ins for it.

    Args:
        eps: The budget: the most that any pixel may change, as a share of the pixel range.
        images: The number of images to attack.
        steps: The number of gradient steps that the attack takes.
        resubmit: The number of versions of each image that the second attacker may submit.
        stand_ins: Those stand-ins, as for `attack`.

    Example:
        >>> Evader("8/255", images=20, steps=80).checkpoints
        [10, 20, 40, 60, 80]
    """

    eps: float | str = "4/255"
    images: int = 50
    steps: int = DEFAULT_STEPS
    resubmit: int = 5
    stand_ins: Sequence[SecondModel] | None = None

    def __post_init__(self) -> None:
        whole_levels(self.eps)
        if min(self.images, self.steps, self.resubmit) < 1:
            raise ToposentryError("evasion needs at least 1 image, 1 step and 1 submission")

    @property
    def checkpoints(self) -> list[int]:
        """The numbers of steps after which the attackers' images are scored."""
        return sorted({max(1, self.steps * part // 8) for part in (1, 2, 4, 6, 8)})


def evasion_rows(
    study: Study, calibrated: CalibratedDetector, evader: Evader, at_input_size: bool
) -> Iterator[EvasionRow]:
    """Yield one row for each attacker and checkpoint.

    One search serves all three attackers, unless only the third has the second model.

    The search uses a key of its own, and all keys are equally good. Scoring its images under that same key
    therefore simulates a stolen key, and scoring them under another simulates a key that stayed secret.
    """
    detector = calibrated.detector
    if not isinstance(detector, DefaultDetector):
        raise ToposentryError("evasion aims at the default detector, but 'default' names another")
    with_file = Evasion(detector, calibrated.calibration, _ATTACKERS_KEY, calibrated.alpha, has_detail=False)
    without_file = with_file.without_file()
    outcomes = _all_outcomes(study, calibrated, without_file, evader, at_input_size)
    if not without_file.has_second:
        outcomes[:, :, -1] = _all_outcomes(study, calibrated, with_file, evader, at_input_size)[:, :, -1]
    titles = "Without the key", f"Without the key, {evader.resubmit} submissions", "With the key"
    eps = f"{whole_levels(evader.eps)}/255"
    for title, by_step in zip(titles, outcomes.transpose(2, 1, 0), strict=True):
        for steps, names in zip(evader.checkpoints, np.array(_OUTCOMES)[by_step], strict=True):
            fooled = names[names != "failed"]
            verdicts = (share(fooled == name) if len(fooled) else None for name in _OUTCOMES[2::-1])
            yield EvasionRow(title, eps, steps, share(names != "failed"), *verdicts)


def _all_outcomes(
    study: Study, calibrated: CalibratedDetector, evasion: Evasion, evader: Evader, at_input_size: bool
) -> Array:
    """Return the `_outcomes` of all the images, from the cache where it has them."""
    detector = evasion.detector
    own_images = partial(channels_first, study.holdout["pixels"])
    evasion = evasion.with_stand_ins(study.cached_model, evader.stand_ins, own_images)
    originals = study.attackable_originals(evader.images, detector.protected)
    size = evasion_batch_size(study.model, detector)
    fit_digest = hashlib.sha256(calibrated.calibration.scores.round(4).tobytes()).hexdigest()
    opponents = evasion.has_second, [identify(one.model, study.cache) for one in evasion.stand_ins]
    settings = replace(evader, images=1, stand_ins=None)
    recipe = study.identity, settings, opponents, fit_digest, calibrated.alpha, at_input_size
    classes = Evader, Evasion, CalibratedDetector, type(detector), type(study.model.preprocess)
    code = code_digest(_outcomes, calibration, *classes)
    parts = []
    with study.progress("Evading", len(originals["numbers"])) as show:
        for start in range(0, len(originals["numbers"]), size):
            group = take(originals, slice(start, start + size))
            search = partial(_outcomes, study, calibrated, evasion, evader, group, at_input_size)
            parts.append(study.cache.get(recipe, group["pixels"], search, code=code))
            show(start + len(group["numbers"]))
    return join(parts)["outcomes"]


def _outcomes(
    study: Study,
    calibrated: CalibratedDetector,
    evasion: Evasion,
    evader: Evader,
    group: Arrays,
    at_input_size: bool,
) -> Arrays:
    """Attack a group of images, and return how each attacker fared.

    The outcomes are indices into `_OUTCOMES`, of shape (images, checkpoints, attackers).
    """
    model, sources = study.model, list(study.sources(group, at_input_size))
    with torch.no_grad():
        goal = Goal.of(model, features_of(model, sources), evasion.detector.protected)

    def best(images: Sequence[Tensor], row: int, key: bytes) -> Array:
        """Return the attacker's best outcome after submitting the first image, the first two, and so on."""
        measured = measure_pixels(model, evasion.detector, study.resized(images), key)
        scores = evasion.detector.score(measured).both()
        verdicts = calibrated.verdicts(calibrated.calibration.judge_images(scores))
        with torch.no_grad():
            failed = ~goal[[row]].is_reached(features_of(model, images)).cpu().numpy()
        return np.minimum.accumulate([_OUTCOMES.index(name) for name in np.where(failed, "failed", verdicts)])

    task = AttackTask(model, sources, goal, whole_levels(evader.eps), evader.steps, False, torch.Generator())
    found = [
        [
            [*best(one.submissions(), row, KEY)[[0, -1]], *best([one.checked[1]], row, _ATTACKERS_KEY)]
            for row, one in enumerate(attempts)
        ]
        for step, attempts in enumerate(evasion.search(task, evader.resubmit))
        if step in evader.checkpoints
    ]
    return {"outcomes": np.array(found).swapaxes(0, 1)}
