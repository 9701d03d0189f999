"""Attacks that follow the gradient: one projected loop in the maximum norm, and one that stops early."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from toposentry.attacks.task import MARGIN, AttackTask, as_saved, features_of, gradients_of, lead, log_odds
from toposentry.models import Features

# What an attack raises, a number an image.
Aim = Callable[[Features], Tensor]
# The root mean square of a step, in levels. Rounding hides the first few from the model.
_SMALL_STEP = 0.15
_STEP_GROWTH = 1.1


def any_other_class(task: AttackTask) -> Aim:
    return lambda features: -log_odds(features.logits, task.own_classes)


def random_class(task: AttackTask) -> Aim:
    draws = torch.rand(task.own_classes.shape, generator=task.generator).to(task.own_classes.device)
    draws = draws.masked_fill(task.own_classes, -1)
    target = draws == draws.amax(dim=1, keepdim=True)
    return lambda features: log_odds(features.logits, target)


def other_embedding(task: AttackTask) -> Aim:
    """Away from the image's own embedding, for an attacker who does not know the classes."""
    with torch.no_grad():
        own = features_of(task.model, task.originals).embedding
    return lambda features: -(features.embedding * own).sum(dim=1)


@dataclass(frozen=True)
class GradientAttack:
    default_steps: int
    random_start: bool
    aim: Callable[[AttackTask], Aim] = any_other_class
    can_spare_black = True
    is_minimal = False

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, task: AttackTask) -> list[Tensor]:
        # Enough to cross the whole budget and come back a little (Madry et al., 2018).
        stride = min(task.levels, 2.5 * task.levels / task.steps)
        bounds = [task.bounds(original) for original in task.originals]
        images = [original.to(task.model.device, torch.float32) for original in task.originals]
        if self.random_start:
            images = [
                low + (high - low) * torch.rand(low.shape, generator=task.generator).to(low)
                for low, high in bounds
            ]
        aim = self.aim(task)
        for _ in range(task.steps):
            # Projecting outside the graph matters: clamp passes no gradient at its bounds.
            inputs = [(image / 255).requires_grad_() for image in images]
            gradients = gradients_of(aim(features_of(task.model, inputs)), inputs)
            images = [
                (image + stride * gradient.sign()).clamp(*bound)
                for image, gradient, bound in zip(images, gradients, bounds, strict=True)
            ]
        return [image.round().to("cpu", torch.uint8) for image in images]


@dataclass(frozen=True)
class FirstFlip:
    """Small Euclidean steps, which stop for each image as soon as its saved form changes the prediction."""

    default_steps: int = 40
    can_spare_black = True
    is_minimal = True

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, task: AttackTask) -> list[Tensor]:
        model, attacked = task.model, list(task.originals)
        left = {row: image.to(model.device, torch.float32) for row, image in enumerate(task.originals)}
        for step in range(task.steps + 1):
            inputs = [(image / 255).requires_grad_() for image in left.values()]
            logits = model(torch.stack([as_saved(model, image) for image in inputs])).logits
            leads = lead(logits, task.own_classes[list(left)])
            for row, ahead, gradient in zip(list(left), leads, gradients_of(leads, inputs), strict=True):
                image, (low, high) = left.pop(row), task.bounds(task.originals[row])
                if ahead < -MARGIN:
                    attacked[row] = image.round().to("cpu", torch.uint8)
                    continue
                gradient = gradient * torch.where(gradient > 0, image > low, image < high)
                size = _SMALL_STEP * _STEP_GROWTH**step / gradient.square().mean().sqrt().clamp(min=1e-20)
                left[row] = (image - size * gradient).clamp(low, high)
            if not left:
                break
        return attacked
