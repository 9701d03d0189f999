"""An adaptive attack, which aims both to fool the model and to get the verdict `clean` from a sentry.

The attack knows the sentry's default detector. That detector compares an image with its views, which are
harmless copies such as random crops, and with the opinion of a second model. An attacker with the `.sentry`
file has the secret key that seeds the views, and the second model. An attacker without the file lacks the key
and a private second model, and aims at public stand-ins for it.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import one_hot, softplus

from toposentry.attacks.attempts import Attempts
from toposentry.attacks.goals import lead_of
from toposentry.attacks.stand_ins import (
    Opponent,
    fit_stand_ins,
    load_stand_ins,
    random_crop,
    standardised_rows,
)
from toposentry.attacks.task import AttackTask, as_saved, features_of, gradients_of
from toposentry.detectors.default import DefaultDetector
from toposentry.detectors.default.disagreement import confidences_of
from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels
from toposentry.models import Features, Model
from toposentry.models.loaders.second_models import SecondModel, is_public
from toposentry.models.second import detail_preprocess
from toposentry.sentry import Sentry
from toposentry.sentry.calibration import DEFAULT_ALPHA, Calibration, check_rate
from toposentry.sentry.measuring import keyed_digest

DEFAULT_STEPS = 100
# The attack pushes the original class this many logits behind the best other class.
_LOGIT_MARGIN = 0.25
# The attack aims this many standard deviations below each score at which the detector flags an image, because
# other views give other scores.
_SLACK = 1.0
_MOMENTUM, _TRANSFER_MOMENTUM = 0.75, 0.9
# The step size falls from the first share of the budget to the second, on a cosine schedule.
_STEP_SIZES = (0.25, 0.03)
# A gradient's weight grows by this factor while its aim is not met, and shrinks while it is, within these
# limits. The stand-ins' gradient has the weight 1.
_WEIGHT_FACTOR, _WEIGHT_LIMITS = 1.3, (0.05, 5.0)
# Among versions that pass the views, the attacker prefers those that the stand-ins doubt least.
_STAND_IN_PREFERENCE = 0.1


@dataclass(frozen=True)
class _Losses:
    """The quantities that the attack lowers, for n images.

    Attributes:
        own: The guarded model's results.
        leads: The (n,) lead, in logits, of the classes to leave over those to reach.
        excesses: The (thresholds, n) excess over each threshold on the guarded model's evidence, in standard
            deviations.
        disputes: The (1, n) excess of the second model's doubt. It has no rows if the attacker lacks that
            model.
    """

    own: Features
    leads: Tensor
    excesses: Tensor
    disputes: Tensor

    def gradient(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return each image's direction against the guarded model and its evidence."""
        fooling = gradients_of(self.leads, inputs, retain=True)
        hiding = gradients_of(softplus(self.excesses + _SLACK, beta=2), inputs)
        return list(map(_direction, fooling, hiding, self.leads.tolist(), strict=True))

    def is_failing(self) -> Tensor:
        """Return a mask of the images that do not yet fool the guarded model and pass its evidence."""
        return (self.leads.cpu() > -_LOGIT_MARGIN) | (self.excesses.amax(dim=0) > -_SLACK / 2)


@dataclass(frozen=True)
class Evasion:
    """PGD against both the model and a fitted default detector at the false positive rate `alpha`.

    Attributes:
        detector: The fitted detector.
        calibration: The clean scores that set its thresholds.
        key: The key that seeds the views. If it is None, the attacker takes a random one. The views also
            depend on the pixels, so they differ at each step, and momentum averages the gradient over them.
        alpha: The false positive rate of the scan.
        has_second: Whether the attacker has the detector's second model.
        stand_ins: The models to aim at if it does not, or if the second model gives no gradients.
        has_detail: Whether the second model reads the original image, as in a scan. In an evaluation it
            reads the guarded model's input.
        is_random: Whether each image must reach a random class, and not the easiest one.
    """

    detector: DefaultDetector
    calibration: Calibration
    key: bytes | None = field(repr=False)
    alpha: float = DEFAULT_ALPHA
    has_second: bool = True
    stand_ins: tuple[Opponent, ...] = ()
    has_detail: bool = True
    is_random: bool = False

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
        model, bounds = task.model, [task.bounds(original) for original in task.originals]
        images = [original.to(model.device, torch.float32) for original in task.originals]
        attempts = [Attempts((math.inf, original)) for original in task.originals]
        momenta, recent = [torch.zeros_like(image) for image in images], torch.zeros(len(images))
        weights, targets = torch.ones(2, len(images)), self._targets(task)
        momentum = _TRANSFER_MOMENTUM if self.stand_ins else _MOMENTUM
        for step in range(task.steps + 1):
            inputs = [(image / 255).requires_grad_() for image in images]
            losses = self._losses(task, inputs, targets)
            doubts = self._stand_in_doubts(task, inputs, losses.own, targets)
            merit = worst = torch.cat([losses.excesses, losses.disputes]).detach().amax(dim=0)
            if self.stand_ins:
                merit = worst.clamp(min=-_SLACK / 2) + _STAND_IN_PREFERENCE * doubts.detach()
            recent = merit if step == 0 else (recent + merit) / 2
            for row in torch.nonzero(losses.leads.cpu() < -_LOGIT_MARGIN / 2).flatten().tolist():
                saved = to_levels(inputs[row].detach()).cpu()
                attempts[row].add(saved, float(worst[row]), float(recent[row]), submissions)
            yield attempts
            if step == task.steps:
                return

            # Each term has a weight and a gradient for every image.
            terms = list[tuple[Tensor, Sequence[Tensor]]]()
            if self.stand_ins:
                terms.append((torch.ones(len(images)), gradients_of(doubts, inputs, retain=True)))
            elif len(losses.disputes):
                weights[1] = _adapted(weights[1], losses.disputes[0] > -_SLACK)
                terms.append((weights[1], gradients_of(losses.disputes, inputs, retain=True)))
            weights[0] = _adapted(weights[0], losses.is_failing()) if terms else 1
            terms.append((weights[0], losses.gradient(inputs)))
            decay = (1 + math.cos(math.pi * step / task.steps)) / 2
            step_size = task.levels * (_STEP_SIZES[1] + (_STEP_SIZES[0] - _STEP_SIZES[1]) * decay)
            for row, (low, high) in enumerate(bounds):
                direction = sum(float(weight[row]) * _unit(gradients[row]) for weight, gradients in terms)
                momenta[row] = momentum * momenta[row] + direction
                images[row] = (images[row] - step_size * momenta[row].sign()).clamp(low, high)

    @property
    def _known(self) -> Opponent | None:
        """The second model, if there is one and the attacker has it."""
        second, test = self.detector.second_model, self.detector.disagreement
        return Opponent(second, test) if second and test and self.has_second else None

    @torch.no_grad()
    def _targets(self, task: AttackTask) -> Tensor | None:
        """Return a mask of the score that each image must make the highest, or None if any other will do.

        The easiest class is the one that the guarded model and the opponents together find likeliest.
        """
        if self.is_random and task.goal.task != "embedding":
            return task.goal.random_target(task.generator)
        own = features_of(task.model, task.originals)
        opponents = [known] if (known := self._known) else self.stand_ins
        crops = [task.model.preprocess.resize(image) for image in task.originals]
        eases = (one.class_ease(one.compare(task.model, own, crops)) for one in opponents)
        if not (votes := [ease for ease in eases if ease is not None]):
            return None
        ease = torch.stack([standardised_rows(own.logits), *votes]).sum(dim=0).to(task.goal.own.device)
        return one_hot(ease.masked_fill(task.goal.own, -torch.inf).argmax(dim=1), ease.shape[1]).bool()

    def _losses(self, task: AttackTask, inputs: Sequence[Tensor], targets: Tensor | None) -> _Losses:
        model, detector, calibration = task.model, self.detector, self.calibration
        pixels = torch.stack([as_saved(model.preprocess, image) for image in inputs])
        seeds = [keyed_digest(self.key or b"", to_levels(image.detach()).cpu()) for image in pixels]
        own = model(pixels)
        measured = detector.measure_tensors(model, pixels, own, seeds)
        evidence = detector.standardised_evidence(measured)
        threshold, spread = (
            calibration.threshold(self.alpha, "attacked"),
            float(calibration.scores[0].std()) or 1,
        )
        if not self.has_second:
            # The unknown second model may add to the sum, so the attack aims at the clean images' mean of 0.
            threshold = min(threshold, _SLACK * spread)
        attacked = detector.attacked_score(evidence) - threshold
        altered = detector.altered_evidence(evidence) - calibration.threshold(self.alpha, "altered")
        disputes = torch.empty(0, len(inputs), dtype=torch.float64)
        if (known := self._known) is not None:
            seen, test = known.compare(model, own, self._crops(model, known.model, inputs)), known.test
            added = test.addition(test.doubts(seen), confidences_of(measured))
            attacked = attacked + added
            first, second = (known.doubt(seen, _classes(model, targets), index) for index in (0, 1))
            disputes = first[None] - test.limit(threshold)
            # The addition has no gradient. While it keeps the sum too high, both doubts count as too high.
            is_adding = (added > 0) & (attacked > -_SLACK * spread)
            raised = (-_SLACK / 2 - disputes.detach()).clamp(min=0) + (second - second.detach())
            disputes = disputes + raised * is_adding
        leads = task.goal.lead(own) if targets is None else -lead_of(task.goal.scores(own), targets)
        return _Losses(own, leads, torch.stack([attacked / spread, *altered]), disputes)

    def _stand_in_doubts(
        self, task: AttackTask, inputs: Sequence[Tensor], own: Features, targets: Tensor | None
    ) -> Tensor:
        """Return the stand-ins' mean doubt about each image, each under a new random crop."""
        doubts, model = torch.zeros(len(inputs), dtype=torch.float64), task.model
        for one in self.stand_ins:
            crops = [random_crop(crop, task.generator) for crop in self._crops(model, one.model, inputs)]
            doubts = doubts + one.doubt(one.compare(model, own, crops), _classes(model, targets))
        return doubts / max(1, len(self.stand_ins))

    def _crops(self, guarded: Model, second: Model, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Return the part of each image that both models see, in as much detail as `second` gets."""
        detail = detail_preprocess(guarded.preprocess, second.preprocess) if self.has_detail else None
        return [as_saved(detail or guarded.preprocess, image) for image in inputs]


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


def _classes(model: Model, targets: Tensor | None) -> Tensor | None:
    """Return the index of each image's target class, or None if the attack has no such class."""
    if targets is None or model.recipe.task != "single-label":
        return None
    return targets.int().argmax(dim=1).cpu()


def _adapted(weights: Tensor, is_failing: Tensor) -> Tensor:
    return (weights * torch.where(is_failing, _WEIGHT_FACTOR, 1 / _WEIGHT_FACTOR)).clamp(*_WEIGHT_LIMITS)


def _direction(fooling: Tensor, hiding: Tensor, own_lead: float) -> Tensor:
    """Return a unit direction that lowers one loss without raising the other (Bryniarski et al., 2022).

    The direction follows `fooling`, the gradient of the original class's lead, until that class is
    `_LOGIT_MARGIN` behind. It then follows `hiding`, the gradient of the detector's scores.
    """
    first, second = map(_unit, (fooling, hiding) if own_lead > -_LOGIT_MARGIN else (hiding, fooling))
    return _unit(first - (first * second).sum().clamp(max=0) * second)


def _unit(values: Tensor) -> Tensor:
    return values / values.square().sum().sqrt().clamp(min=1e-20)
