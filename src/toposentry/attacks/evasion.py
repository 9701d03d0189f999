"""An adaptive attack, which aims both to fool the model and to get the verdict `clean` from a sentry."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from toposentry.attacks.attempts import Attempts
from toposentry.attacks.direct_search import direct_search
from toposentry.attacks.knowledge import Knowledge
from toposentry.attacks.stand_ins import fit_stand_ins, load_stand_ins
from toposentry.attacks.task import AttackTask
from toposentry.attacks.transfer_search import transfer_search
from toposentry.detectors.default import DefaultDetector
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.models.loaders.second_models import SecondModel, is_public
from toposentry.sentry import Sentry
from toposentry.sentry.calibration import Calibration, check_rate

DEFAULT_STEPS = 100


class Evasion(Knowledge):
    """PGD against both the model and a fitted default detector. `Knowledge` lists its attributes."""

    @classmethod
    def against(cls, sentry: Sentry, *, with_key: bool, alpha: float) -> Self:
        """Return the attack on a fitted `sentry`. It gets the file's secrets only if `with_key`."""
        if not isinstance(sentry, Sentry):
            raise ToposentryError(
                f"cannot evade a {type(sentry).__name__}; give a Sentry, as from Sentry.load"
            )
        detector, calibration = sentry.fitted.detector, sentry.fitted.calibration
        if not isinstance(detector, DefaultDetector) or not isinstance(calibration, Calibration):
            raise ToposentryError(
                f"evasion aims at the default detector, and this sentry has {sentry.detector}"
            )
        check_rate(alpha)
        calibration.check_alpha(alpha, detector)
        evasion = cls(detector, calibration, sentry.fitted.key, alpha)
        return evasion if with_key else replace(evasion.without_file(), key=None)

    def without_file(self) -> Self:
        """Return the attack without the second model, unless that is a public one."""
        second = self.detector.second_model
        return replace(self, has_second=second is None or is_public(second))

    def with_stand_ins(
        self, model: Model, given: Sequence[SecondModel] | None, own_images: Callable[[], Iterable[Tensor]]
    ) -> Self:
        """Return the attack with the `given` stand-ins, if it cannot take the second model's gradients.

        `own_images` gives the attacker's clean images at the guarded `model`'s input size.
        """
        second = self.detector.second_model
        if second is None or (self.has_second and second.has_gradients):
            return self
        models = load_stand_ins(given, model)
        return replace(self, stand_ins=fit_stand_ins(model, models, own_images(), self.detector.protected))

    def __call__(self, task: AttackTask) -> list[Tensor]:
        """Return the best uint8 version of each image, or the original if no version fooled the model."""
        found, key = list[Tensor](), self.key or torch.rand(8, generator=task.generator).numpy().tobytes()
        size = evasion_batch_size(task.model, self.detector)
        for start in range(0, len(task.originals), size):
            rows = slice(start, start + size)
            part = replace(task, originals=task.originals[rows], goal=task.goal[rows])
            *_, attempts = replace(self, key=key).search(part, 1)
            found += [one.checked[1] if self.key else one.submissions()[0] for one in attempts]
        return found

    @torch.inference_mode(False)
    @torch.enable_grad()
    def search(self, task: AttackTask, submissions: int) -> Iterator[Sequence[Attempts]]:
        """Yield the attempts at each image so far, before the first step and then after every step.

        `submissions` is the number of candidates to keep for each image.
        """
        yield from (transfer_search if self.stand_ins or self.detector.gate else direct_search)(
            self, task, submissions
        )


def evasion_batch_size(model: Model, detector: DefaultDetector) -> int:
    """Return how many images to attack at once. An image's gradient needs all its views in memory."""
    second = detector.second_model
    limit = model.batch_size if second is None else second.batch_size // 2
    return max(1, min(limit, model.batch_size // detector.passes))


def evasion_steps(attack: str, steps: int | None) -> int:
    """Return the number of steps for an evasion, and refuse any `attack` other than a form of PGD."""
    if attack.lower() not in ("pgd", "targeted"):
        raise ToposentryError(
            f"evasion is a form of pgd, and cannot be combined with {attack}; leave that out"
        )
    return DEFAULT_STEPS if steps is None else steps
