"""A transfer attack, which is made on other models and never takes the guarded model's gradients.

It uses momentum, random crops and an ensemble (Dong et al., 2018; Xie et al., 2019).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

import torch
from torch import Tensor

from toposentry.attacks.kinds import Attack
from toposentry.attacks.stand_ins import Opponent, random_crop
from toposentry.attacks.task import AttackTask, as_saved, features_of, gradients_of, unit
from toposentry.models.second import detail_preprocess

_MOMENTUM = 0.9
# The step size falls from the first share of the budget to the second.
_STEP_SIZES = (0.35, 0.1)


@dataclass(frozen=True)
class TransferAttack(Attack):
    """Makes each stand-in in turn doubt the answer that the guarded model gave for the original image."""

    default_steps: int = 30
    can_spare_black: bool = True

    @torch.inference_mode(False)
    @torch.enable_grad()
    def through(self, stand_ins: Sequence[Opponent], task: AttackTask) -> list[Tensor]:
        """Return a uint8 (C, H, W) version of each of the task's originals, made on the `stand_ins`."""
        model, bounds = task.model, [task.bounds(original) for original in task.originals]
        with torch.no_grad():
            answers = features_of(model, task.originals)
        images = [original.to(model.device, torch.float32) for original in task.originals]
        velocities = list(map(torch.zeros_like, images))
        for step, stand_in in zip(range(task.steps), cycle(stand_ins), strict=False):
            inputs = [(image / 255).requires_grad_() for image in images]
            window = detail_preprocess(model.preprocess, stand_in.model.preprocess) or model.preprocess
            crops = [random_crop(as_saved(window, image), task.generator) for image in inputs]
            doubts = stand_in.doubt(stand_in.compare(model, answers, crops), None)
            for row, gradient in enumerate(gradients_of(doubts, inputs)):
                velocities[row] = _MOMENTUM * velocities[row] + unit(gradient)
                moved = images[row] + task.step_size(step, *_STEP_SIZES) * velocities[row].sign()
                images[row] = moved.clamp(*bounds[row])
        return [image.round().to("cpu", torch.uint8) for image in images]
