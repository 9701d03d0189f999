"""A universal perturbation: one pattern that fools a model on most images (Moosavi-Dezfooli et al., 2017)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import interpolate, softplus

from toposentry.arrays import Arrays
from toposentry.attacks.goals import log_odds
from toposentry.attacks.kinds import TrainedAttack
from toposentry.attacks.pasting import choice
from toposentry.attacks.task import AttackTask, gradients_of, minibatches
from toposentry.detectors.views import CROP, JPEG, PAD, View, draw_views

# The step size falls from the first share of the budget to the second.
_STEP_SIZES = (0.3, 0.03)
# Training stops pushing an image once its own answer is behind by about this many logits.
_MARGIN = 2.0
# The pattern repeats after this many pixels. A small tile learns from fewer images.
_TILE_SIDE = 64


@dataclass(frozen=True)
class UniversalAttack(TrainedAttack):
    """Trains one pattern by stochastic gradient descent (Shafahi et al., 2020), and adds it to each image."""

    default_steps: int = 200

    @staticmethod
    def train(task: AttackTask, protect: tuple[int, ...]) -> Arrays:
        return _trained(task, (View(),))

    def apply(self, learnt: Arrays, task: AttackTask) -> list[Tensor]:
        pattern, attacked = torch.from_numpy(learnt["pattern"]), []
        for image in task.originals:
            left, top, width, height = map(round, task.model.preprocess.window(*image.shape[1:]))
            visible = (changed := image.float())[:, top : top + height, left : left + width]
            resized = interpolate(pattern[None], visible.shape[1:], mode="bicubic", antialias=True)[0]
            visible += resized.clamp(-task.levels, task.levels)
            attacked.append(changed.round().clamp(0, 255).to(torch.uint8))
        return attacked


@dataclass(frozen=True)
class RobustUniversalAttack(UniversalAttack):
    """A universal perturbation that is also trained to survive the default detector's harmless edits."""

    @staticmethod
    def train(task: AttackTask, protect: tuple[int, ...]) -> Arrays:
        return _trained(task, (View(), CROP, PAD, JPEG))


@torch.inference_mode(False)
@torch.enable_grad()
def _trained(task: AttackTask, views: tuple[View, ...]) -> Arrays:
    """Return a pattern in levels, which is trained on a random one of `views` of each image."""
    model, generator = task.model, task.generator
    size = model.preprocess.size
    tile = torch.zeros(
        model.preprocess.channels, *(min(side, _TILE_SIDE) for side in size), device=model.device
    )
    optimiser = torch.optim.Adam([tile.requires_grad_()], betas=(0.9, 0.95))
    for step, (goal, images) in enumerate(minibatches(task)):
        changed = images + _tiled(tile, size) / 255
        changed = changed.detach().clamp(0, 1) + (changed - changed.detach())
        seeds = [row.numpy().tobytes() for row in torch.rand(len(images), 2, generator=generator)]
        pairs = zip(changed.split(1), seeds, strict=True)
        seen = torch.cat([draw_views([choice(generator, views)], image, [seed]) for image, seed in pairs])
        leads = log_odds(goal.scores(model(seen)), goal.own)
        (tile.grad,) = gradients_of(softplus(leads + _MARGIN), [tile])
        optimiser.param_groups[0]["lr"] = task.step_size(step, *_STEP_SIZES)
        optimiser.step()
        tile.detach().clamp_(-task.levels, task.levels)
    return {"pattern": _tiled(tile.detach(), size).cpu().numpy()}


def _tiled(tile: Tensor, size: tuple[int, int]) -> Tensor:
    return tile.repeat(1, size[0] // tile.shape[1] + 1, size[1] // tile.shape[2] + 1)[:, : size[0], : size[1]]
