"""Gradient attacks: projected gradient descent (PGD) in the maximum norm, and a minimal attack.

An attack's budget is the most that it may change any pixel value. A minimal attack seeks the smallest change
that fools the model, and so need not use its whole budget.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from toposentry.attacks.goals import log_odds
from toposentry.attacks.kinds import DirectAttack
from toposentry.attacks.task import MARGIN, AttackTask, as_saved, features_of, gradients_of
from toposentry.models import Features

# An attack's objective maps the model's outputs to one number per image, which the attack maximises.
Objective = Callable[[Features], Tensor]
# The minimal attack's first step has this root mean square, in units of 1/255. The image is rounded to 8
# bits, so the first few steps do not change the model's input.
_SMALL_STEP = 0.15
_STEP_GROWTH = 1.1


def any_other_class(task: AttackTask) -> Objective:
    """Return the untargeted objective, which lowers the log-odds of each image's own prediction."""
    return lambda features: -log_odds(task.goal.scores(features), task.goal.own)


def random_target(task: AttackTask) -> Objective:
    """Return the targeted objective: a random other class, a random label's flip, or another's embedding."""
    goal, model = task.goal, task.model
    if goal.task == "embedding":
        with torch.no_grad():
            # An image that is alone in its batch has no neighbour, and takes a test pattern's embedding.
            others = (
                goal.start if len(goal.start) > 1 else model(model.preprocess.probe_images()[:1]).embedding
            )
        return lambda features: (features.embedding * others.roll(-1, dims=0)).sum(dim=1)
    target = goal.random_target(task.generator)
    if goal.task == "multi-label":
        return lambda features: (goal.scores(features) * target).sum(dim=1)
    return lambda features: log_odds(features.logits, target)


def other_embedding(task: AttackTask) -> Objective:
    """Return an objective that moves each embedding away from the original's. It needs no classes."""
    with torch.no_grad():
        own = features_of(task.model, task.originals).embedding
    return lambda features: -(features.embedding * own).sum(dim=1)


@dataclass(frozen=True)
class GradientAttack(DirectAttack):
    """Signed gradient steps, each projected back into the budget. FGSM, BIM and PGD are its special cases.

    Attributes:
        default_steps: The number of steps if the user gives none.
        random_start: Whether to start at a random point within the budget.
        make_objective: Builds the objective that the attack maximises.
    """

    default_steps: int
    random_start: bool
    make_objective: Callable[[AttackTask], Objective] = any_other_class
    can_spare_black = True

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, task: AttackTask) -> list[Tensor]:
        # The steps together can cross the whole budget and come back a little (Madry et al., 2018).
        step_size = min(task.levels, 2.5 * task.levels / task.steps)
        bounds = [task.bounds(original) for original in task.originals]
        images = [original.to(task.model.device, torch.float32) for original in task.originals]
        if self.random_start:
            images = [
                low + (high - low) * torch.rand(low.shape, generator=task.generator).to(low)
                for low, high in bounds
            ]
        objective = self.make_objective(task)
        for _ in range(task.steps):
            # Projecting outside the graph matters: clamp passes no gradient at its bounds.
            inputs = [(image / 255).requires_grad_() for image in images]
            gradients = gradients_of(objective(features_of(task.model, inputs)), inputs)
            images = [
                (image + step_size * gradient.sign()).clamp(*bound)
                for image, gradient, bound in zip(images, gradients, bounds, strict=True)
            ]
        return [image.round().to("cpu", torch.uint8) for image in images]


@dataclass(frozen=True)
class FirstFlip(DirectAttack):
    """The `minimal` attack. It takes small Euclidean steps until the saved image changes the prediction."""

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
            features = model(torch.stack([as_saved(model.preprocess, image) for image in inputs]))
            leads = task.goal[list(left)].lead(features)
            for row, own_lead, gradient in zip(list(left), leads, gradients_of(leads, inputs), strict=True):
                image, (low, high) = left.pop(row), task.bounds(task.originals[row])
                if own_lead < -MARGIN:
                    attacked[row] = image.round().to("cpu", torch.uint8)
                    continue
                gradient = gradient * torch.where(gradient > 0, image > low, image < high)
                size = _SMALL_STEP * _STEP_GROWTH**step / gradient.square().mean().sqrt().clamp(min=1e-20)
                left[row] = (image - size * gradient).clamp(low, high)
            if not left:
                break
        return attacked
