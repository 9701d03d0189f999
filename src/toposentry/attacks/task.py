"""What every attack is given, and the model as it will judge the saved file."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels
from toposentry.models import Features, Model

# In logits: enough that another processor's rounding does not undo a minimal change.
MARGIN = 0.02


@dataclass(frozen=True)
class AttackTask:
    """Move uint8 (C, H, W) `originals` of any sizes by at most `levels`, away from their classes.

    `own_classes` (n, classes) marks every class that bears an image's predicted name.
    """

    model: Model
    originals: Sequence[Tensor]
    own_classes: Tensor
    levels: int
    steps: int
    spare_black: bool
    generator: torch.Generator

    def bounds(self, original: Tensor) -> tuple[Tensor, Tensor]:
        """The lowest and highest level of each value, for one image or a batch."""
        image = original.to(self.model.device, torch.float32)
        free = image.any(dim=-3, keepdim=True) if self.spare_black else 1
        return (image - self.levels * free).clamp(min=0), (image + self.levels * free).clamp(max=255)


def features_of(model: Model, images: Sequence[Tensor]) -> Features:
    """One pass over (C, H, W) images that may differ in size."""
    return model(torch.stack([model.preprocess.resize(image) for image in images]))


def as_saved(model: Model, pixels: Tensor) -> Tensor:
    """`pixels` in [0, 1] as the model will see their 8-bit file. Gradients pass straight through."""
    resize = model.preprocess.resize
    seen = resize(to_levels(pixels.detach().clamp(0, 1))).to(pixels) / 255
    if not pixels.requires_grad:
        return seen
    smooth = resize(pixels)
    return seen + (smooth - smooth.detach())


def log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Of the marked `classes`. Unlike the cross-entropy, this does not saturate on confident images."""
    inside, outside = (logits.masked_fill(mask, -torch.inf) for mask in (~classes, classes.clone()))
    return inside.logsumexp(dim=1) - outside.logsumexp(dim=1)


def lead(logits: Tensor, classes: Tensor) -> Tensor:
    """How far the best of the marked `classes` is ahead of the best other one."""
    inside, outside = (logits.masked_fill(mask, -torch.inf) for mask in (~classes, classes.clone()))
    return inside.amax(dim=1) - outside.amax(dim=1)


def gradients_of(loss: Tensor, images: Sequence[Tensor], *, again: bool = False) -> list[Tensor]:
    """The gradient of the summed `loss` in each image. With `again`, the graph is kept for another."""
    if not loss.requires_grad:
        raise ToposentryError("the model passes no gradient; remove no_grad or detach from its forward")
    return [part.nan_to_num() for part in torch.autograd.grad(loss.sum(), images, retain_graph=again)]
