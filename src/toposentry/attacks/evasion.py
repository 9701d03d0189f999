"""An attacker who knows the default detector, and aims at the model and at both verdicts at once."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from toposentry.attacks.task import AttackTask, as_saved, gradients_of, lead
from toposentry.detectors.default import DefaultDetector
from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels
from toposentry.models import Model
from toposentry.sentry import Sentry
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration, check_rate
from toposentry.sentry.measuring import keyed_digest

DEFAULT_STEPS = 100
# In logits: how far the right class is pushed behind.
_LEAD = 0.25
# How far below each threshold the attacker aims, in standard deviations, as other views will score otherwise.
_SLACK = 1.0
_MOMENTUM = 0.75
# The stride falls from the first share of the budget to the second.
_STRIDES = (0.25, 0.03)


@dataclass
class Attempts:
    """Versions of one image that fool the model, each with its excess over the detector's thresholds.

    `checked` is the lowest under the key that the attacker used. `likeliest` are the lowest on average over
    recent steps, which is all that an attacker without the right key can go by.
    """

    checked: tuple[float, Tensor]
    likeliest: list[tuple[float, Tensor]] = field(default_factory=list)

    def submissions(self) -> list[Tensor]:
        return [image for _, image in self.likeliest] or [self.checked[1]]

    def note(self, image: Tensor, excess: float, recent: float, most: int) -> None:
        if excess < self.checked[0]:
            self.checked = excess, image
        if not any(torch.equal(image, other) for _, other in self.likeliest):
            self.likeliest = sorted([*self.likeliest, (recent, image)], key=lambda pair: pair[0])[:most]


@dataclass(frozen=True)
class Evasion:
    """Without the `key`, views are drawn under one of the attacker's own.

    The views follow the pixels, so each step meets new ones, and momentum averages over them.
    """

    detector: DefaultDetector
    calibration: Calibration
    key: bytes | None = field(repr=False)
    alpha: float = DEFAULT_ALPHA

    @classmethod
    def against(cls, sentry: Sentry, *, with_key: bool, alpha: float) -> Self:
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
        return cls(detector, calibration, sentry.fitted.key if with_key else None, alpha)

    def __call__(self, task: AttackTask) -> list[Tensor]:
        found, key = list[Tensor](), self.key or torch.rand(8, generator=task.generator).numpy().tobytes()
        size = evasion_batch_size(task.model, self.detector)
        for start in range(0, len(task.originals), size):
            rows = slice(start, start + size)
            part = replace(task, originals=task.originals[rows], own_classes=task.own_classes[rows])
            *_, attempts = replace(self, key=key).search(part, 1)
            found += [one.checked[1] if self.key else one.submissions()[0] for one in attempts]
        return found

    @torch.inference_mode(False)
    @torch.enable_grad()
    def search(self, task: AttackTask, submissions: int) -> Iterator[Sequence[Attempts]]:
        """The attempts at each image so far, after 0 steps and then after each."""
        bounds = [task.bounds(original) for original in task.originals]
        images = [original.to(task.model.device, torch.float32) for original in task.originals]
        attempts = [Attempts((math.inf, original)) for original in task.originals]
        momenta, recent = [torch.zeros_like(image) for image in images], torch.zeros(len(images))
        for step in range(task.steps + 1):
            inputs = [(image / 255).requires_grad_() for image in images]
            leads, excesses = self._standing(task, inputs)
            worst = excesses.detach().amax(dim=0)
            recent = worst if step == 0 else (recent + worst) / 2
            for row in torch.nonzero(leads.cpu() < -_LEAD / 2).flatten().tolist():
                saved = to_levels(inputs[row].detach()).cpu()
                attempts[row].note(saved, float(worst[row]), float(recent[row]), submissions)
            yield attempts
            if step == task.steps:
                return
            fooling = gradients_of(leads, inputs, again=True)
            hiding = gradients_of(softplus(excesses + _SLACK, beta=2), inputs)
            fall = (1 + math.cos(math.pi * step / task.steps)) / 2
            stride = task.levels * (_STRIDES[1] + (_STRIDES[0] - _STRIDES[1]) * fall)
            for row, (low, high) in enumerate(bounds):
                direction = _direction(fooling[row], hiding[row], float(leads[row].detach()))
                momenta[row] = _MOMENTUM * momenta[row] + direction
                images[row] = (images[row] - stride * momenta[row].sign()).clamp(low, high)

    def _standing(self, task: AttackTask, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The right class's (n,) lead, and a row of excesses for each threshold, in standard deviations."""
        model, detector, calibration = task.model, self.detector, self.calibration
        pixels = torch.stack([as_saved(model, image) for image in inputs])
        seeds = [keyed_digest(self.key or b"", to_levels(image.detach()).cpu()) for image in pixels]
        own = model(pixels)
        evidence = detector.standardised_evidence(detector.measure_tensors(model, pixels, own, seeds))
        attacked = detector.attacked_score(evidence) - calibration.threshold(self.alpha, "attacked")
        altered = detector.altered_evidence(evidence) - calibration.threshold(self.alpha, "altered")
        spread = float(calibration.scores[0].std()) or 1
        return lead(own.logits, task.own_classes), torch.stack([attacked / spread, *altered])


def evasion_batch_size(model: Model, detector: DefaultDetector) -> int:
    """The gradient needs all of an image's passes in memory at once."""
    return max(1, model.batch_size // detector.passes)


def evasion_steps(attack: str, steps: int | None) -> int:
    if attack.lower() != "pgd":
        raise ToposentryError(
            f"evasion is a form of pgd, and cannot be combined with {attack}; leave that out"
        )
    return DEFAULT_STEPS if steps is None else steps


def _direction(fooling: Tensor, hiding: Tensor, ahead: float) -> Tensor:
    """Descend one loss without raising the other (Bryniarski et al., 2022): fool the model, then hide."""
    first, second = (_unit(part) for part in ((fooling, hiding) if ahead > -_LEAD else (hiding, fooling)))
    return _unit(first - (first * second).sum().clamp(max=0) * second)


def _unit(values: Tensor) -> Tensor:
    return values / values.square().sum().sqrt().clamp(min=1e-20)
