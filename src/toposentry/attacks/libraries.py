"""APGD, AutoAttack and Square from pyautoattack; Carlini-Wagner, DeepFool and two more from foolbox.

An attack's budget is the most that it may change any pixel value. One level is 1/255 of the pixel range.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from toposentry.attacks.goals import Goal
from toposentry.attacks.kinds import DirectAttack
from toposentry.attacks.task import MARGIN, AttackTask, as_saved, gradients_of
from toposentry.images.convert import to_levels
from toposentry.models import Model

_CW_STEPS_PER_SEARCH = 100
_BOUNDARY_STARTS = 30


class AsSaved(nn.Module):
    """Wraps a model for an attack library, so that each image is classified as its saved 8-bit file will be.

    Pixels are rounded to whole levels, so a library's own test of success still holds after saving. Gradients
    pass straight through the rounding. The library gets the scores of `goal` as logits, with one for each
    group of classes. It may pass any subset of the images, so they must all share the goal of one image.
    """

    def __init__(self, model: Model, goal: Goal) -> None:
        super().__init__()
        self.model, self.goal, self.classes = model, goal, int(goal.groups.max()) + 1
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return a logit for each group of classes, from (N, C, H, W) `pixels` in [0, 1]."""
        logits: Tensor = _PixelGradientOnly.apply(pixels, self._logits)
        return logits

    def _logits(self, pixels: Tensor) -> Tensor:
        scores = self.goal.scores(self.model(as_saved(self.model.preprocess, pixels)))
        merged = scores.new_full((len(scores), self.classes), -torch.inf)
        return merged.scatter_reduce(1, self.goal.groups.expand_as(scores), scores, "amax")


class _PixelGradientOnly(torch.autograd.Function):
    """Runs a function so that gradients reach its input pixels and nothing else.

    The libraries call `backward()`, which would otherwise leave gradients on the user's weights.
    """

    @staticmethod
    def forward(context: Any, pixels: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.set_grad_enabled(pixels.requires_grad):
            context.pixels = pixels.detach().requires_grad_(pixels.requires_grad)
            context.logits = function(context.pixels)
        logits: Tensor = context.logits.detach().clone()
        return logits

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None]:
        with torch.enable_grad():
            (gradient,) = gradients_of(context.logits * upstream, [context.pixels])
        return gradient.contiguous(), None


@dataclass(frozen=True)
class Job:
    """A batch of images of one size, in the form that the attack libraries need.

    Attributes:
        model: The model to fool.
        pixels: The (N, C, H, W) images, in [0, 1].
        classes: The (N,) classes to move away from, as indices of the logits of `model`.
        eps: The most that any pixel value may change.
        low: The lowest allowed value of each pixel.
        high: The highest allowed value of each pixel.
        steps: The number of iterations or queries.
        seed: The random seed.
    """

    model: AsSaved
    pixels: Tensor
    classes: Tensor
    eps: float
    low: Tensor
    high: Tensor
    steps: int
    seed: int


@dataclass(frozen=True)
class LibraryAttack(DirectAttack):
    """An attack from another library. Its result is clipped to the budget, and rounded to 8 bits.

    Attributes:
        run: Attacks one batch, and returns its pixels in [0, 1].
        package: The library that must be installed.
    """

    run: Callable[[Job], Tensor]
    package: str
    default_steps: int
    can_spare_black: bool = False
    is_minimal: bool = False

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __call__(self, task: AttackTask) -> list[Tensor]:
        attacked, classes = list(task.originals), task.goal.own_group
        # Images can share a batch if they have the same size, and their scores are measured from one start.
        kinds = [
            (image.shape, *start) for image, start in zip(attacked, task.goal.start.tolist(), strict=True)
        ]
        for kind in dict.fromkeys(kinds):
            rows = [row for row, own in enumerate(kinds) if own == kind]
            model = AsSaved(task.model, task.goal[rows[:1]])
            levels = torch.stack([task.originals[row] for row in rows]).to(task.model.device).contiguous()
            low, high = (bound / 255 for bound in task.bounds(levels))
            seed = int(torch.randint(2**31, (), generator=task.generator))
            job = Job(model, levels / 255, classes[rows], task.levels / 255, low, high, task.steps, seed)
            # The libraries seed torch's global random generators, or take random numbers from them.
            with _seeded(seed, task.model.device):
                made = to_levels(self.run(job).detach().clamp(low, high)).cpu()
            for row, image in zip(rows, made, strict=True):
                attacked[row] = image
        return attacked


@contextmanager
def _seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the random generators of the CPU and of `device`, and restore them afterwards.

    Unlike `torch.manual_seed`, this touches no other GPU.
    """
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        for each in devices:
            state = torch.Generator(each).manual_seed(seed).get_state()
            torch.get_device_module(each).set_rng_state(state, each)
        yield


def _autoattack_parts(job: Job) -> Any:
    """Return AutoAttack's component attacks, set to the job's budget and number of steps."""
    from pyautoattack import AutoAttack

    suite = AutoAttack(job.model, eps=job.eps, seed=job.seed, device=job.pixels.device)
    for part in (suite.apgd, suite.apgd_targeted):
        part.n_iter = job.steps
        # These decide when APGD reconsiders its step size. The library's own values suit 100 steps only.
        part.n_iter_2, part.n_iter_min, part.size_decr = (
            max(1, int(share * job.steps)) for share in (0.22, 0.06, 0.03)
        )
    suite.fab.n_iter, suite.fab.targeted = job.steps, True
    suite.fab.n_target_classes = suite.apgd_targeted.n_target_classes = min(9, job.model.classes - 1)
    return suite


def _in_turn(job: Job, parts: Sequence[Any]) -> Tensor:
    """Run the attacks in `parts` in order, each on the images on which the earlier ones failed."""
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
    """Run APGD on the cross-entropy loss."""
    return _in_turn(job, [_autoattack_parts(job).apgd])


def square(job: Job) -> Tensor:
    """Run the Square attack, which needs no gradients. Each step is one query of the model."""
    attack = _autoattack_parts(job).square
    attack.n_queries = job.steps
    return _in_turn(job, [attack])


def autoattack(job: Job) -> Tensor:
    """Run APGD, targeted APGD, targeted FAB and Square, each on the images that are not yet fooled."""
    suite = _autoattack_parts(job)
    # Targeted APGD needs four classes, because its loss is scaled by the third and fourth highest logits.
    targeted = [suite.apgd_targeted] if job.model.classes >= 4 else []
    return _in_turn(job, [suite.apgd, *targeted, suite.fab, suite.square])


class _InsideBudget(nn.Module):
    """Wraps the model for attacks that have no budget of their own, by clipping its input to the budget.

    The wrapper also adds `MARGIN` to the original class's logit, so another class must lead by that much
    before the attack counts as a success.
    """

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the logits of the clipped `pixels`. Gradients pass straight through the clipping."""
        job, fixed = self.job, pixels.detach()
        logits: Tensor = job.model(fixed.clamp(job.low, job.high) + (pixels - fixed) * (job.low < job.high))
        return logits + MARGIN * one_hot(job.classes, job.model.classes)


def _foolbox(attack: Any, job: Job, **options: Tensor) -> Tensor:
    from foolbox.models.pytorch import PyTorchModel

    model = PyTorchModel(_InsideBudget(job), bounds=(0, 1), device=job.pixels.device)
    found: Tensor = attack.run(model, job.pixels, job.classes, **options)
    return found


def carlini_wagner(job: Job) -> Tensor:
    """Run the Carlini-Wagner attack, which seeks the smallest Euclidean change inside the budget."""
    from foolbox.attacks.carlini_wagner import L2CarliniWagnerAttack

    searches = min(9, max(1, job.steps // _CW_STEPS_PER_SEARCH))
    steps = job.steps // searches
    attack = L2CarliniWagnerAttack(
        binary_search_steps=searches,
        steps=steps,
        # A pixel moves by at most half of this per step, and must be able to cross the budget.
        stepsize=max(0.01, 5 * job.eps / steps),
        initial_const=1.0,
        # Rounding makes the loss rise and fall, which the library would take for convergence.
        abort_early=False,
    )
    found = _foolbox(attack, job)
    # A failure comes back as a black image.
    return torch.where(found.any(dim=(1, 2, 3), keepdim=True), found, job.pixels)


def deepfool(job: Job) -> Tensor:
    """Run DeepFool. Each step linearises the model, and moves to its nearest decision boundary."""
    from foolbox.attacks.deepfool import L2DeepFoolAttack

    # Where the model's gradient is zero, a step sends the image to infinity.
    found = _foolbox(L2DeepFoolAttack(steps=job.steps), job)
    return torch.where(found.isfinite(), found, job.pixels)


def boundary(job: Job) -> Tensor:
    """Run the Boundary attack, which walks at random along the decision boundary."""
    from foolbox.attacks.boundary_attack import BoundaryAttack

    return _from_afar(BoundaryAttack(steps=job.steps), job)


def hop_skip_jump(job: Job) -> Tensor:
    """Run HopSkipJump. Each step estimates the boundary's direction from a hundred queries or more."""
    from foolbox.attacks.hop_skip_jump import HopSkipJumpAttack

    return _from_afar(HopSkipJumpAttack(steps=job.steps), job)


@torch.no_grad()
def _from_afar(walk: Any, job: Job) -> Tensor:
    """Run one of foolbox's attacks that need only the predicted class.

    The attack starts far outside the budget, at a random pattern that the model puts in another class. It
    then walks along the decision boundary towards the original image.
    """
    free = replace(job, low=torch.zeros_like(job.low), high=torch.ones_like(job.high))
    starts, found = job.pixels.clone(), torch.zeros_like(job.classes, dtype=torch.bool)
    # The library starts from noise, and fails the whole batch if one image has the same class as noise does.
    for attempt in range(_BOUNDARY_STARTS):
        coarse = torch.rand_like(job.pixels[:, :, : 2 + attempt % 6, : 2 + attempt % 6]).round()
        pattern = nn.functional.interpolate(coarse, job.pixels.shape[2:])
        is_new = ~found & (_InsideBudget(free)(pattern).argmax(dim=1) != job.classes)
        starts[is_new], found = pattern[is_new], found | is_new
        if found.all():
            break
    if found.any():
        parts = {name: getattr(free, name)[found] for name in ("pixels", "classes", "low", "high")}
        starts[found] = _foolbox(walk, replace(free, **parts), starting_points=starts[found])
    return starts
