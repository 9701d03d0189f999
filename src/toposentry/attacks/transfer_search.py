"""The search of an attacker who must fool a second model through stand-ins for it.

A perturbation transfers only after hundreds of steps on the stand-ins, whereas the guarded model and its
evidence need a few dozen. So each step runs one stand-in, and every second step also runs the guarded model
on the image and, unless the search aims at the gate, on one of its views.

Adam sets the steps. The detector's evidence reacts to fine noise, and signed steps keep adding such noise.
For that reason, an attacker who has the second model also searches in this way if the detector has a gate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle

import torch
from torch import Tensor
from torch.nn.functional import softplus

from toposentry.attacks.attempts import Attempts
from toposentry.attacks.knowledge import LOGIT_MARGIN, SLACK, Knowledge, Losses, classes_of
from toposentry.attacks.stand_ins import random_crop
from toposentry.attacks.task import AttackTask, gradients_of, unit
from toposentry.detectors.views import View, view_features
from toposentry.images.convert import to_levels
from toposentry.models import Features, Model

_BETAS = (0.85, 0.95)
# The step size falls from the first share of the budget to the second.
_STEP_SIZES = (0.275, 0.075)
# A stand-in's gradient has the weight 1. That of the guarded model starts at the first number, and stays
# within the limits. Its logarithm moves by at most the rate in a step: up while the guarded model's aims are
# not met, and down while they are.
_FIRST_WEIGHT, _WEIGHT_LIMITS, _WEIGHT_RATE = 0.5, (0.05, 5.0), 0.15
# The guarded model is pushed on until its new class leads by about this many logits.
_WIDE_MARGIN = 2.0
# Among versions that pass the views, the attacker prefers those that the stand-ins have lately doubted least.
_STAND_IN_PREFERENCE, _DOUBT_SMOOTHING = 0.3, 0.1


def transfer_search(known: Knowledge, task: AttackTask, submissions: int) -> Iterator[Sequence[Attempts]]:
    """Yield the attempts before the first step and after every step.

    An attacker who has the second model can tell whether the gate clears an image. Those that it has not
    cleared after half of the steps are optimised against the views instead.
    """
    model, bounds = task.model, [task.bounds(original) for original in task.originals]
    images = [original.to(model.device, torch.float32, copy=True) for original in task.originals]
    attempts, targets = list(map(Attempts.of, task.originals)), known.targets(task)
    optimiser, weights = torch.optim.Adam(images, betas=_BETAS), torch.full((len(images),), _FIRST_WEIGHT)
    # An attacker with the file can check each version exactly, which takes all the views.
    run_views = None if known.has_second else _OneViewAtATime(model, known.detector.views)
    classes, recent, usual_doubts = classes_of(model, targets), None, None
    cleared = set[int]()
    for step, stand_in in zip(range(task.steps + 1), cycle(known.stand_ins or [None]), strict=False):
        if known.has_second and known.takes_gate and step == task.steps // 2 + 1:
            cleared = {row for row, one in enumerate(attempts) if one.checked[0] < 0}
            known = replace(known, aims_at_gate=len(cleared) == len(images))
        inputs = [(image / 255).requires_grad_() for image in images]
        if is_guarded := stand_in is None or step == 0 or (task.steps - step) % 2 == 0:
            losses = known.losses(task, inputs, targets, run_views)
            own = replace(
                losses.own, logits=losses.own.logits.detach(), embedding=losses.own.embedding.detach()
            )
        if stand_in is None:
            doubts = softplus(losses.disputes[0] + SLACK, beta=2)
        else:
            crops = [random_crop(crop, task.generator) for crop in known.crops(model, stand_in.model, inputs)]
            doubts = stand_in.doubt(stand_in.compare(model, own, crops), classes)
        usual_doubts = _smoothed(usual_doubts, doubts.detach(), _DOUBT_SMOOTHING)
        if is_guarded:
            worst = losses.worst
            recent = _smoothed(recent, worst.clamp(min=-SLACK / 2), 0.5)
            merits = recent + _STAND_IN_PREFERENCE * usual_doubts
            for row in set(losses.fooling_rows) - cleared:
                saved = to_levels(inputs[row].detach()).cpu()
                attempts[row].add(saved, float(worst[row]), float(merits[row]), submissions)
        yield attempts
        if step == task.steps:
            return

        # Without a target class, a stand-in's gradient favours the guarded model's current answer. It is
        # therefore used only once that answer is wrong.
        is_aimed = (losses.leads < 0) | (classes is not None)
        directions = list(map(unit, gradients_of(doubts * is_aimed, inputs, retain=stand_in is None)))
        if stand_in is None:
            # The real second model needs convincing only up to its limit.
            directions = [
                one * float(need) for one, need in zip(directions, doubts.detach().clamp(max=1), strict=True)
            ]
        if is_guarded:
            weights = (weights * (_WEIGHT_RATE * _shortfall(losses)).exp()).clamp(*_WEIGHT_LIMITS)
            for row, gradient in enumerate(gradients_of(_guarded_loss(losses), inputs)):
                directions[row] += float(weights[row]) * unit(gradient)
        for image, direction in zip(images, directions, strict=True):
            image.grad = direction
        optimiser.param_groups[0]["lr"] = task.step_size(step, *_STEP_SIZES)
        optimiser.step()
        for image, (low, high) in zip(images, bounds, strict=True):
            image.clamp_(low, high)


def _guarded_loss(losses: Losses) -> Tensor:
    """Return each image's loss against the guarded model and its evidence."""
    attacked, *altered = softplus(losses.excesses + SLACK, beta=2)
    # Until the prediction has changed, lowering the score for `attacked` would only hold it in place.
    loss: Tensor = softplus(losses.leads + _WIDE_MARGIN) / 2 + attacked * (losses.leads < 0) + sum(altered)
    return loss


def _shortfall(losses: Losses) -> Tensor:
    """Return how far each image is from its hardest aim on the guarded model, from -1 (past it) to 1."""
    shortfalls = torch.cat([losses.leads[None] / 2 + LOGIT_MARGIN, losses.excesses + SLACK / 2])
    return shortfalls.detach().amax(dim=0).clamp(-1, 1).float()


def _smoothed(mean: Tensor | None, values: Tensor, rate: float) -> Tensor:
    """Return the exponential moving average `mean` after new `values`."""
    return values if mean is None else mean.lerp(values, rate)


@dataclass
class _OneViewAtATime:
    """Runs one view in each call, in turn.

    Each other view's logits and embedding are estimated as the image's own, plus the difference between the
    two when that view last ran.
    """

    model: Model
    views: Sequence[View]
    _offsets: Tensor | None = None
    _turn: int = 0

    def __call__(self, pixels: Tensor, own: Features, seeds: Sequence[bytes]) -> Features:
        def run(views: Sequence[View], images: Tensor) -> Tensor:
            return _joined(view_features(self.model, views, images, seeds)).view(len(images), len(views), -1)

        centre = _joined(own).detach()[:, None]
        if self._offsets is None:
            self._offsets = (run(self.views, pixels.detach()) - centre).nan_to_num()
        self._turn = turn = (self._turn + 1) % len(self.views)
        fresh = run(self.views[turn : turn + 1], pixels)
        self._offsets[:, turn] = (fresh.detach() - centre)[:, 0].nan_to_num()
        results = centre + self._offsets
        # Only this view has a gradient, so it is multiplied by the number of views.
        results[:, turn] += len(self.views) * (fresh - fresh.detach())[:, 0].nan_to_num()
        logits, embedding = results.flatten(0, 1).tensor_split([own.logits.shape[1]], dim=1)
        return Features(logits, embedding, embedding[:, :0])


def _joined(features: Features) -> Tensor:
    return torch.cat([features.logits, features.embedding], dim=1)
