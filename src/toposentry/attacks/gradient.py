"""FGSM, BIM and PGD: one projected-gradient loop in the maximum norm."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.models import Model


@dataclass(frozen=True)
class GradientAttack:
    iterative: bool
    random_start: bool

    @property
    def default_steps(self) -> int:
        return 10 if self.iterative else 1

    def __call__(
        self,
        model: Model,
        originals: Sequence[Tensor],
        own_classes: Tensor,
        *,
        levels: int,
        steps: int,
        generator: torch.Generator,
    ) -> list[Tensor]:
        """Move uint8 images of any sizes by at most `levels`, away from the (n, classes) `own_classes`."""
        steps = steps if self.iterative else 1
        # Enough to cross the whole budget and come back a little (Madry et al., 2018).
        stride = min(levels, 2.5 * levels / steps)
        images = [original.to(model.device, torch.float32) for original in originals]
        bounds = [((image - levels).clamp(min=0), (image + levels).clamp(max=255)) for image in images]
        if self.random_start:
            images = [
                low + (high - low) * torch.rand(low.shape, generator=generator).to(low)
                for low, high in bounds
            ]
        for _ in range(steps):
            # Projecting outside the graph matters: clamp passes no gradient at its bounds.
            gradients = _gradients(model, images, own_classes)
            images = [
                (image + stride * gradient.sign()).clamp(*bound)
                for image, gradient, bound in zip(images, gradients, bounds, strict=True)
            ]
        return [image.round().to("cpu", torch.uint8) for image in images]


def logits_of(model: Model, images: Sequence[Tensor]) -> Tensor:
    """One pass over (C, H, W) images that may differ in size."""
    return model(torch.stack([model.preprocess.resize(image) for image in images])).logits


def require_gradient(logits: Tensor) -> None:
    if not logits.requires_grad:
        raise ToposentryError("the model passes no gradient; remove no_grad or detach from its forward")


@torch.inference_mode(False)
@torch.enable_grad()
def _gradients(model: Model, images: list[Tensor], own_classes: Tensor) -> list[Tensor]:
    images = [(image / 255).requires_grad_() for image in images]
    logits = logits_of(model, images)
    require_gradient(logits)
    # The log-odds of a wrong class rise with the cross-entropy, but do not saturate on confident images.
    wrong, right = (logits.masked_fill(mask, -torch.inf) for mask in (own_classes.clone(), ~own_classes))
    loss = (wrong.logsumexp(dim=1) - right.logsumexp(dim=1)).sum()
    return [gradient.nan_to_num() for gradient in torch.autograd.grad(loss, images)]
