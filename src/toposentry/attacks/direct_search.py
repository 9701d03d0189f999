"""The search of an attacker who has the gradients of everything that the detector runs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import softplus

from toposentry.attacks.attempts import Attempts
from toposentry.attacks.knowledge import LOGIT_MARGIN, SLACK, Knowledge
from toposentry.attacks.task import AttackTask, gradients_of, unit
from toposentry.images.convert import to_levels

_MOMENTUM = 0.75
# The step size falls from the first share of the budget to the second.
_STEP_SIZES = (0.25, 0.03)
# With a second model, the weight of each model's gradient grows by this factor while its aim is not met, and
# shrinks while it is, within these limits.
_WEIGHT_FACTOR, _WEIGHT_LIMITS = 1.3, (0.05, 5.0)


def direct_search(known: Knowledge, task: AttackTask, submissions: int) -> Iterator[Sequence[Attempts]]:
    """Take signed steps with momentum, and yield the attempts before the first step and after every step."""
    bounds = [task.bounds(original) for original in task.originals]
    images = [original.to(task.model.device, torch.float32) for original in task.originals]
    attempts, targets = list(map(Attempts.of, task.originals)), known.targets(task)
    momenta, weights = [torch.zeros_like(image) for image in images], torch.ones(2, len(images))
    recent = None
    for step in range(task.steps + 1):
        inputs = [(image / 255).requires_grad_() for image in images]
        losses = known.losses(task, inputs, targets)
        worst = losses.worst
        recent = worst if recent is None else (recent + worst) / 2
        for row in losses.fooling_rows:
            saved = to_levels(inputs[row].detach()).cpu()
            attempts[row].add(saved, float(worst[row]), float(recent[row]), submissions)
        yield attempts
        if step == task.steps:
            return

        # Each term has a weight and a gradient for every image.
        terms = list[tuple[Tensor, Sequence[Tensor]]]()
        if len(losses.disputes):
            is_failing = (losses.leads > -LOGIT_MARGIN) | (losses.excesses.amax(dim=0) > -SLACK / 2)
            weights = _adapted(weights, torch.stack([is_failing, losses.disputes[0] > -SLACK]))
            terms.append((weights[1], gradients_of(losses.disputes, inputs, retain=True)))
        fooling = gradients_of(losses.leads, inputs, retain=True)
        hiding = gradients_of(softplus(losses.excesses + SLACK, beta=2), inputs)
        terms.append((weights[0], list(map(_direction, fooling, hiding, losses.leads.tolist(), strict=True))))
        step_size = task.step_size(step, *_STEP_SIZES)
        for row, (low, high) in enumerate(bounds):
            direction = sum(float(weight[row]) * unit(gradients[row]) for weight, gradients in terms)
            momenta[row] = _MOMENTUM * momenta[row] + direction
            images[row] = (images[row] - step_size * momenta[row].sign()).clamp(low, high)


def _adapted(weights: Tensor, is_failing: Tensor) -> Tensor:
    return (weights * torch.where(is_failing, _WEIGHT_FACTOR, 1 / _WEIGHT_FACTOR)).clamp(*_WEIGHT_LIMITS)


def _direction(fooling: Tensor, hiding: Tensor, own_lead: float) -> Tensor:
    """Return a unit direction that lowers one loss without raising the other (Bryniarski et al., 2022).

    The direction follows `fooling`, the gradient of the original class's lead, until that class is
    `LOGIT_MARGIN` behind. It then follows `hiding`, the gradient of the detector's scores.
    """
    first, second = map(unit, (fooling, hiding) if own_lead > -LOGIT_MARGIN else (hiding, fooling))
    return unit(first - (first * second).sum().clamp(max=0) * second)
