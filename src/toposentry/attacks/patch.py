"""An adversarial patch: a small sticker that makes the model give one chosen answer (Brown et al., 2017).

Any inset of this size changes some predictions, so a patch has succeeded only if it gets its own answer.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from toposentry.arrays import Arrays
from toposentry.attacks.goals import lead_of, log_odds
from toposentry.attacks.kinds import TrainedAttack
from toposentry.attacks.pasting import choice, paste, uniform
from toposentry.attacks.task import AttackTask, features_of, gradients_of, minibatches
from toposentry.errors import ToposentryError
from toposentry.models import Features, Model

# A patch covers between these fractions of the part of the image that the model sees.
AREAS = (0.02, 0.05)
_LEARNING_RATE = 0.1
# Training stops pushing an image once the patch's answer leads by about this many logits.
_MARGIN = 2.0
# The attacker tries this many random places and sizes on each image.
_PLACEMENTS = 3


@dataclass(frozen=True)
class PatchAttack(TrainedAttack):
    """Trains one patch through random places and sizes, and pastes it on each image.

    Attributes:
        copies: How often the patch is pasted. A defence that hides one region misses a second copy.
    """

    copies: int = 1
    default_steps: int = 300
    has_budget = False

    @staticmethod
    @torch.inference_mode(False)
    @torch.enable_grad()
    def train(task: AttackTask, protect: tuple[int, ...]) -> Arrays:
        model, generator, target = task.model, task.generator, _target(task, protect)
        side = max(2, round(math.sqrt(AREAS[1] * math.prod(model.preprocess.size))))
        patch = torch.rand(model.preprocess.channels, side, side, generator=generator).to(model.device)
        optimiser = torch.optim.Adam([patch.requires_grad_()], betas=(0.9, 0.95))
        for step, (_, images) in enumerate(minibatches(task)):
            pasted = [
                paste(image, patch, uniform(generator, *AREAS), (uniform(generator), uniform(generator)))
                for image in images
            ]
            leads = _leads(model, model(torch.stack(pasted)), target, is_smooth=True)
            (patch.grad,) = gradients_of(softplus(_MARGIN - leads), [patch])
            optimiser.param_groups[0]["lr"] = task.step_size(step, 1, 0.1) / task.levels * _LEARNING_RATE
            optimiser.step()
            patch.detach().clamp_(0, 1)
        return {"patch": patch.detach().cpu().numpy(), "target": target.numpy()}

    @torch.no_grad()
    def apply(self, learnt: Arrays, task: AttackTask) -> list[Tensor]:
        model, attacked = task.model, list(task.originals)
        patch, target = (torch.from_numpy(learnt[name]) for name in ("patch", "target"))
        left = list(range(len(attacked)))
        for _ in range(_PLACEMENTS):
            tried = [self._pasted(task, task.originals[row], patch) for row in left]
            features = features_of(model, tried)
            is_done = (_leads(model, features, target) > 0) & task.goal[left].is_reached(features)
            for row, image, has_won in zip(left.copy(), tried, is_done.tolist(), strict=True):
                if has_won:
                    attacked[row] = image
                    left.remove(row)
            if not left:
                break
        return attacked

    def _pasted(self, task: AttackTask, image: Tensor, patch: Tensor) -> Tensor:
        generator = task.generator
        for copy in range(self.copies):
            # Each copy keeps to its own band of the image, with a gap between the bands.
            down = (2 * copy + uniform(generator)) / (2 * self.copies - 1)
            area, place = uniform(generator, *AREAS), (down, uniform(generator))
            image = paste(image, patch, area, place, task.model.preprocess)
        return image


def _target(task: AttackTask, protect: tuple[int, ...]) -> Tensor:
    """Return the patch's answer: a random class, a label's new sign, or one image's embedding."""
    model, outputs = task.model, len(task.model.labels)
    if task.goal.task == "embedding":
        return task.goal.start[int(uniform(task.generator) * len(task.originals))].cpu()
    if task.goal.task == "multi-label" and protect:
        return -torch.eye(outputs)[choice(task.generator, protect)]
    # A patch could change nothing if most images had its answer already.
    if task.goal.task == "multi-label":
        is_usual = (task.goal.start > 0).float().mean(dim=0) > 0.5
        label = choice(task.generator, list(range(outputs)))
        return torch.eye(outputs)[label] * (-1 if is_usual[label] else 1)
    is_usual = task.goal.own.float().mean(dim=0) > 0.5
    if not (others := [index for index in range(outputs) if index not in protect and not is_usual[index]]):
        raise ToposentryError("every class is protected, so a patch has no class to aim at; protect fewer")
    name = model.labels[choice(task.generator, others)]
    return torch.tensor([label == name for label in model.labels]).float()


def _leads(model: Model, features: Features, target: Tensor, *, is_smooth: bool = False) -> Tensor:
    """Return by how many logits each image has reached the `target`. It is negative if it has not."""
    target = target.to(model.device)
    if model.recipe.task == "embedding":
        return 10 * (features.embedding @ target - model.recipe.thresholds[0])
    if model.recipe.task == "multi-label":
        return features.logits @ target
    return (log_odds if is_smooth else lead_of)(features.logits, target.bool().expand_as(features.logits))
