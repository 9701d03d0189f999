"""An adaptive attack, which aims both to fool the model and to get the verdict `clean` from a sentry.

The attack knows the sentry's default detector. That detector compares an image with its views, which are
harmless copies such as random crops. The random choices are seeded by the image's pixels and a secret key, so
that an attacker without the key cannot predict the views.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import softplus

from toposentry.attacks.task import AttackTask, as_saved, gradients_of
from toposentry.detectors.default import DefaultDetector
from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels
from toposentry.models import Model
from toposentry.sentry import Sentry
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration, check_rate
from toposentry.sentry.measuring import keyed_digest

DEFAULT_STEPS = 100
# The attack pushes the original class this many logits behind the best other class.
_LOGIT_MARGIN = 0.25
# The attack aims this many standard deviations below each score at which the detector flags an image, because
# other views give other scores.
_SLACK = 1.0
_MOMENTUM = 0.75
# The step size falls from the first share of the budget to the second, on a cosine schedule.
_STEP_SIZES = (0.25, 0.03)


@dataclass
class Attempts:
    """The best versions of one image found so far that fool the model.

    Each version is paired with its excess: how far its worst score is above the threshold at which the
    detector flags an image, in standard deviations. An image with a negative excess is called `clean`.

    Attributes:
        checked: The version with the lowest excess under the key that the attacker used. It starts as the
            original image, with an infinite excess.
        likeliest: The versions with the lowest excess on average over recent steps, best first. An attacker
            without the real key has nothing better to go by.
    """

    checked: tuple[float, Tensor]
    likeliest: list[tuple[float, Tensor]] = field(default_factory=list)

    def submissions(self) -> list[Tensor]:
        """Return the images that an attacker without the key would submit, best first."""
        return [image for _, image in self.likeliest] or [self.checked[1]]

    def add(self, image: Tensor, excess: float, recent: float, keep: int) -> None:
        """Record an `image` that fools the model, with its own `excess` and the `recent` average excess.

        At most `keep` images stay in `likeliest`.
        """
        if excess < self.checked[0]:
            self.checked = excess, image
        if not any(torch.equal(image, other) for _, other in self.likeliest):
            self.likeliest = sorted([*self.likeliest, (recent, image)], key=lambda pair: pair[0])[:keep]


@dataclass(frozen=True)
class Evasion:
    """PGD against both the model and a fitted default detector at the false positive rate `alpha`.

    If `key` is None, the attacker seeds the views with a random key of their own. The views also depend on
    the pixels, so they differ at each step, and momentum averages the gradient over them.
    """

    detector: DefaultDetector
    calibration: Calibration
    key: bytes | None = field(repr=False)
    alpha: float = DEFAULT_ALPHA

    @classmethod
    def against(cls, sentry: Sentry, *, with_key: bool, alpha: float) -> Self:
        """Return the attack on a fitted `sentry`. The attack gets the secret key only if `with_key`."""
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
        bounds = [task.bounds(original) for original in task.originals]
        images = [original.to(task.model.device, torch.float32) for original in task.originals]
        attempts = [Attempts((math.inf, original)) for original in task.originals]
        momenta, recent = [torch.zeros_like(image) for image in images], torch.zeros(len(images))
        for step in range(task.steps + 1):
            inputs = [(image / 255).requires_grad_() for image in images]
            leads, excesses = self._losses(task, inputs)
            worst = excesses.detach().amax(dim=0)
            recent = worst if step == 0 else (recent + worst) / 2
            for row in torch.nonzero(leads.cpu() < -_LOGIT_MARGIN / 2).flatten().tolist():
                saved = to_levels(inputs[row].detach()).cpu()
                attempts[row].add(saved, float(worst[row]), float(recent[row]), submissions)
            yield attempts
            if step == task.steps:
                return
            fooling = gradients_of(leads, inputs, retain=True)
            hiding = gradients_of(softplus(excesses + _SLACK, beta=2), inputs)
            decay = (1 + math.cos(math.pi * step / task.steps)) / 2
            step_size = task.levels * (_STEP_SIZES[1] + (_STEP_SIZES[0] - _STEP_SIZES[1]) * decay)
            for row, (low, high) in enumerate(bounds):
                direction = _direction(fooling[row], hiding[row], float(leads[row].detach()))
                momenta[row] = _MOMENTUM * momenta[row] + direction
                images[row] = (images[row] - step_size * momenta[row].sign()).clamp(low, high)

    def _losses(self, task: AttackTask, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the two quantities that the attack lowers.

        The first is the (n,) lead of the original class: its logit minus the highest other logit. The second
        is the (thresholds, n) excess over each of the detector's thresholds, in standard deviations.
        """
        model, detector, calibration = task.model, self.detector, self.calibration
        pixels = torch.stack([as_saved(model, image) for image in inputs])
        seeds = [keyed_digest(self.key or b"", to_levels(image.detach()).cpu()) for image in pixels]
        own = model(pixels)
        evidence = detector.standardised_evidence(detector.measure_tensors(model, pixels, own, seeds))
        attacked = detector.attacked_score(evidence) - calibration.threshold(self.alpha, "attacked")
        altered = detector.altered_evidence(evidence) - calibration.threshold(self.alpha, "altered")
        spread = float(calibration.scores[0].std()) or 1
        return task.goal.lead(own), torch.stack([attacked / spread, *altered])


def evasion_batch_size(model: Model, detector: DefaultDetector) -> int:
    """Return how many images to attack at once. An image's gradient needs all its views in memory."""
    return max(1, model.batch_size // detector.passes)


def evasion_steps(attack: str, steps: int | None) -> int:
    """Return the number of steps for an evasion, and refuse any `attack` other than PGD."""
    if attack.lower() != "pgd":
        raise ToposentryError(
            f"evasion is a form of pgd, and cannot be combined with {attack}; leave that out"
        )
    return DEFAULT_STEPS if steps is None else steps


def _direction(fooling: Tensor, hiding: Tensor, own_lead: float) -> Tensor:
    """Return a unit direction that lowers one loss without raising the other (Bryniarski et al., 2022).

    The direction follows `fooling`, the gradient of the original class's lead, until that class is
    `_LOGIT_MARGIN` behind. It then follows `hiding`, the gradient of the detector's scores.
    """
    first, second = map(_unit, (fooling, hiding) if own_lead > -_LOGIT_MARGIN else (hiding, fooling))
    return _unit(first - (first * second).sum().clamp(max=0) * second)


def _unit(values: Tensor) -> Tensor:
    return values / values.square().sum().sqrt().clamp(min=1e-20)
