"""APGD, AutoAttack and Square from pyautoattack, and Carlini-Wagner from foolbox."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from toposentry.attacks.gradient import require_gradient
from toposentry.images.convert import to_levels
from toposentry.models import Model

_CW_STEPS_A_SEARCH = 100
# In logits: enough that another processor's rounding does not undo a minimal change.
_CW_MARGIN = 0.02


class AsSaved(nn.Module):
    """The model as it will judge the saved file: on whole levels, and with one logit for each class name.

    A library's own test of success then holds after rounding. Gradients pass straight through the rounding.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        names = {name: number for number, name in enumerate(dict.fromkeys(model.labels))}
        self.classes = len(names)
        self.name_of = torch.tensor([names[label] for label in model.labels], device=model.device)
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = _PixelGradientOnly.apply(pixels, self._logits)
        return logits

    def _logits(self, pixels: Tensor) -> Tensor:
        resize = self.model.preprocess.resize
        seen = resize(to_levels(pixels.detach().clamp(0, 1))).to(pixels) / 255
        if pixels.requires_grad:
            smooth = resize(pixels)
            seen = seen + (smooth - smooth.detach())
        logits = self.model(seen).logits
        merged = logits.new_full((len(logits), self.classes), -torch.inf)
        return merged.scatter_reduce(1, self.name_of.expand_as(logits), logits, "amax")


class _PixelGradientOnly(torch.autograd.Function):
    """The libraries call `backward()`, which would otherwise leave gradients on the user's weights."""

    @staticmethod
    def forward(context: Any, pixels: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.set_grad_enabled(pixels.requires_grad):
            context.pixels = pixels.detach().requires_grad_(pixels.requires_grad)
            context.logits = function(context.pixels)
        logits: Tensor = context.logits.detach().clone()
        return logits

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        require_gradient(context.logits)
        (gradient,) = torch.autograd.grad(context.logits, context.pixels, upstream)
        return gradient.nan_to_num().contiguous(), None


@dataclass(frozen=True)
class Job:
    """(N, C, H, W) `pixels` in [0, 1], to be moved by at most `eps` away from their `classes`."""

    judge: AsSaved
    pixels: Tensor
    classes: Tensor
    eps: float
    steps: int
    seed: int

    def inside_budget(self, pixels: Tensor) -> Tensor:
        return pixels.clamp(self.pixels - self.eps, self.pixels + self.eps).clamp(0, 1)


@dataclass(frozen=True)
class LibraryAttack:
    run: Callable[[Job], Tensor]
    package: str
    default_steps: int

    @torch.inference_mode(False)
    @torch.enable_grad()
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
        judge, attacked = AsSaved(model), list(originals)
        classes = judge.name_of[own_classes.int().argmax(dim=1)]
        for shape in dict.fromkeys(image.shape for image in originals):
            rows = [row for row, image in enumerate(originals) if image.shape == shape]
            pixels = torch.stack([originals[row] for row in rows]).to(model.device).contiguous() / 255
            seed = int(torch.randint(2**31, (), generator=generator))
            job = Job(judge, pixels, classes[rows], levels / 255, steps, seed)
            # The libraries seed torch's global generators.
            with torch.random.fork_rng():
                made = to_levels(job.inside_budget(self.run(job).detach())).cpu()
            for row, image in zip(rows, made, strict=True):
                attacked[row] = image
        return attacked


def _suite(job: Job) -> Any:
    from pyautoattack import AutoAttack

    suite = AutoAttack(job.judge, eps=job.eps, seed=job.seed, device=job.pixels.device)
    for part in (suite.apgd, suite.apgd_targeted):
        part.n_iter = job.steps
        # The steps at which the stride is reconsidered, which the library fixes for 100.
        part.n_iter_2, part.n_iter_min, part.size_decr = (
            max(1, int(share * job.steps)) for share in (0.22, 0.06, 0.03)
        )
    suite.fab.n_iter, suite.fab.targeted = job.steps, True
    suite.fab.n_target_classes = suite.apgd_targeted.n_target_classes = min(9, job.judge.classes - 1)
    return suite


def _in_turn(job: Job, parts: Sequence[Any]) -> Tensor:
    """Each attack gets the images that those before it left."""
    attacked, left = job.pixels.clone(), torch.arange(len(job.pixels), device=job.pixels.device)
    for part in parts:
        with torch.no_grad():
            attacked[left] = part.perturb(job.pixels[left], job.classes[left])
        # An attack that fails gives the original back.
        left = left[(attacked[left] == job.pixels[left]).flatten(1).all(dim=1)]
        if len(left) == 0:
            break
    return attacked


def apgd(job: Job) -> Tensor:
    return _in_turn(job, [_suite(job).apgd])


def square(job: Job) -> Tensor:
    attack = _suite(job).square
    attack.n_queries = job.steps
    return _in_turn(job, [attack])


def autoattack(job: Job) -> Tensor:
    suite = _suite(job)
    # The targeted loss is scaled by the third and fourth highest logits.
    targeted = [suite.apgd_targeted] if job.judge.classes >= 4 else []
    return _in_turn(job, [suite.apgd, *targeted, suite.fab, suite.square])


class _InsideBudget(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        logits: Tensor = self.job.judge(self.job.inside_budget(pixels.detach()) + (pixels - pixels.detach()))
        return logits


def carlini_wagner(job: Job) -> Tensor:
    """The smallest change in the Euclidean norm, sought inside the budget."""
    from foolbox.attacks.carlini_wagner import L2CarliniWagnerAttack
    from foolbox.models.pytorch import PyTorchModel

    searches = min(9, max(1, job.steps // _CW_STEPS_A_SEARCH))
    steps = job.steps // searches
    attack = L2CarliniWagnerAttack(
        binary_search_steps=searches,
        steps=steps,
        # A pixel moves by at most half of this, and must be able to cross the budget.
        stepsize=max(0.01, 5 * job.eps / steps),
        confidence=_CW_MARGIN,
        initial_const=1.0,
        # Rounding makes the loss rise and fall, which the library would take for convergence.
        abort_early=False,
    )
    model = PyTorchModel(_InsideBudget(job), bounds=(0, 1), device=job.pixels.device)
    found: Tensor = attack.run(model, job.pixels, job.classes)
    # A failure comes back as a black image.
    return torch.where(found.any(dim=(1, 2, 3), keepdim=True), found, job.pixels)
