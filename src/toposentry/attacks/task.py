"""The input that every attack takes, and the model passes that the attacks share.

An attack's budget is the most that it may change any pixel value, in levels. One level is 1/255 of the pixel
range, which is the smallest change that an 8-bit file can store.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toposentry.attacks.goals import Goal
from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels
from toposentry.models import Features, Model
from toposentry.models.preprocess import Preprocess

# An attack that seeks the smallest change must put another class ahead by this many logits, so that rounding
# on another machine does not restore the original prediction.
MARGIN = 0.02
# A step of training takes this many images of 224 x 224 pixels, or more of a smaller size, up to the limit.
_TRAINING_BATCH, _MAX_TRAINING_BATCH = 4, 32


@dataclass(frozen=True)
class AttackTask:
    """A batch of images to attack, with the attack's budget.

    Attributes:
        model: The model to fool.
        originals: The uint8 (C, H, W) images, which may differ in size.
        goal: What counts as fooling the model on each image.
        levels: The most that any pixel value may change.
        steps: The number of iterations.
        spare_black: Whether black pixels must stay black. Changes to a black background are easy to detect,
            so this makes a harder test for a detector.
        generator: The source of the attack's random numbers.
    """

    model: Model
    originals: Sequence[Tensor]
    goal: Goal
    levels: int
    steps: int
    spare_black: bool
    generator: torch.Generator

    def bounds(self, original: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest level allowed for each value of one image, or of a batch."""
        image = original.to(self.model.device, torch.float32)
        free = image.any(dim=-3, keepdim=True) if self.spare_black else 1
        return (image - self.levels * free).clamp(min=0), (image + self.levels * free).clamp(max=255)

    def step_size(self, step: int, first: float, last: float) -> float:
        """Return a step size in levels, on a cosine from the `first` share of the budget to the `last`."""
        return self.levels * (last + (first - last) * (1 + math.cos(math.pi * step / self.steps)) / 2)


def minibatches(task: AttackTask) -> Iterator[tuple[Goal, Tensor]]:
    """Yield the goal and the pixels in [0, 1] of a few random originals, for each step of training."""
    size = _TRAINING_BATCH * max(1, 224 * 224 // task.originals[0][0].numel())
    size = min(size, _MAX_TRAINING_BATCH, len(task.originals))
    for _ in range(task.steps):
        rows = torch.randint(len(task.originals), [size], generator=task.generator)
        images = torch.stack([task.originals[row] for row in rows])
        yield task.goal[rows.tolist()], images.to(task.model.device) / 255


def features_of(model: Model, images: Sequence[Tensor]) -> Features:
    """Resize (C, H, W) `images`, which may differ in size, and run the model on them as one batch."""
    return model(torch.stack([model.preprocess.resize(image) for image in images]))


def as_saved(preprocess: Preprocess, pixels: Tensor) -> Tensor:
    """Return the input that a model will get once `pixels` in [0, 1] are saved with 8 bits and resized.

    Gradients pass straight through the rounding.
    """
    resize = preprocess.resize
    seen = resize(to_levels(pixels.detach().clamp(0, 1))).to(pixels) / 255
    if not pixels.requires_grad:
        return seen
    smooth = resize(pixels)
    return seen + (smooth - smooth.detach())


def unit(values: Tensor) -> Tensor:
    """Return `values` scaled to a Euclidean length of 1. Zeros stay zeros."""
    return values / values.square().sum().sqrt().clamp(min=1e-20)


def gradients_of(loss: Tensor, images: Sequence[Tensor], *, retain: bool = False) -> list[Tensor]:
    """Return the gradient of the summed `loss` for each image. `retain` keeps the graph for reuse."""
    if not loss.requires_grad:
        raise ToposentryError("the model passes no gradient; remove no_grad or detach from its forward")
    return [part.nan_to_num() for part in torch.autograd.grad(loss.sum(), images, retain_graph=retain)]
