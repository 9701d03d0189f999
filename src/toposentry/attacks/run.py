"""Attacking a stream of images, and judging the result as it will be saved."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array
from toposentry.attacks.gradient import logits_of
from toposentry.attacks.registry import find_attack
from toposentry.errors import ToposentryError
from toposentry.images import Frame, Images, ImageStream
from toposentry.images.convert import to_levels
from toposentry.models import Model
from toposentry.models.model import require_model
from toposentry.progress import progress_bar

_BATCH_PIXELS = 8_000_000


@dataclass(frozen=True)
class AttackedImage:
    """`image` is uint8 H x W x C. The attack succeeded if that very image changes the prediction."""

    source: str
    original_prediction: str
    prediction: str
    success: bool
    image: Array = field(repr=False)


@dataclass(frozen=True)
class AttackSettings:
    """`levels` is the budget in steps of 1/255."""

    attack: str
    levels: int
    steps: int
    at_input_size: bool
    seed: int

    def __post_init__(self) -> None:
        find_attack(self.attack)
        if not 0 <= self.seed < 2**63:
            raise ToposentryError(f"seed is {self.seed}; give a whole number from 0 up, below 2**63")
        if self.steps < 1:
            raise ToposentryError(f"steps is {self.steps}; give at least 1")

    @classmethod
    def parse(
        cls, attack: str, eps: float | str, steps: int | None, *, at_input_size: bool, seed: int
    ) -> Self:
        """Settings as users give them. Without `steps`, the attack takes its usual number."""
        name = attack.lower()
        usual = find_attack(name).default_steps
        # FGSM has one step, whatever is asked.
        steps = usual if steps is None else min(steps, 1) if usual == 1 else steps
        return cls(name, whole_levels(eps), steps, at_input_size, seed)

    @property
    def title(self) -> str:
        return f"{self.attack.upper()} {self.levels}/255"


def whole_levels(eps: float | str) -> int:
    """A budget such as 4/255 or 0.03, floored to the 8-bit levels that a saved image can hold."""
    try:
        value = float(Fraction(eps.replace(" ", "")) if isinstance(eps, str) and "/" in eps else eps)
    except (ValueError, ArithmeticError):
        value = math.nan
    # The allowance lets 0.01568 mean 4/255.
    if not (value * 255 + 0.01 >= 1 and value < 1):
        raise ToposentryError(f"eps is '{eps}'; give a share of the pixel range from 1/255 up, such as 4/255")
    return math.floor(value * 255 + 0.01)


def attack(
    model: Model,
    images: Images,
    *,
    attack: str = "pgd",
    eps: float | str = "4/255",
    steps: int | None = None,
    at_input_size: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> list[AttackedImage]:
    """Attack each image's own prediction, moving no pixel by more than `eps`.

    `attack` is `fgsm`, `bim`, `pgd`, `apgd`, `autoattack`, `square` or `cw`.
    Images are perturbed at their own size, through the model's resize, unless `at_input_size`.
    """
    require_model(model)
    settings = AttackSettings.parse(attack, eps, steps, at_input_size=at_input_size, seed=seed)
    stream = ImageStream(images)
    attacked = list(attack_stream(model, stream, settings, progress=progress))
    for file in stream.unreadable:
        raise ToposentryError(f"cannot read {file.path}: {file.reason}")
    return attacked


def attack_stream(
    model: Model, stream: ImageStream, settings: AttackSettings, *, progress: bool
) -> Iterator[AttackedImage]:
    def prepare(pixels: Tensor) -> Tensor:
        pixels = to_levels(model.preprocess.resize(pixels) if settings.at_input_size else pixels)
        return pixels.expand(max(len(pixels), model.preprocess.channels), -1, -1)

    generator = torch.Generator().manual_seed(settings.seed)
    with progress_bar("Attacking", stream.total, shown=progress) as show:
        for frames in _batches(stream.frames(prepare, ahead=2), model.batch_size // 2):
            yield from _attack_batch(model, frames, settings, generator)
            show(stream.done)
        show(stream.done)


def _batches(frames: Iterable[Frame], size: int) -> Iterator[list[Frame]]:
    """Groups of up to `size` frames, and fewer where they are large, as each is held in float32."""
    batch: list[Frame] = []
    for frame in frames:
        batch.append(frame)
        if len(batch) >= size or sum(member.pixels[0].numel() for member in batch) >= _BATCH_PIXELS:
            yield batch
            batch = []
    if batch:
        yield batch


def _attack_batch(
    model: Model,
    frames: list[Frame],
    settings: AttackSettings,
    generator: torch.Generator,
) -> Iterator[AttackedImage]:
    originals = [frame.pixels for frame in frames]
    before = _predict(model, originals)
    attacked = perturb(model, originals, before, settings, generator)
    for frame, pixels, old, new in zip(frames, attacked, before, _predict(model, attacked), strict=True):
        yield AttackedImage(frame.path, old, new, new != old, pixels.permute(1, 2, 0).contiguous().numpy())


def perturb(
    model: Model,
    originals: Sequence[Tensor],
    predictions: Sequence[str],
    settings: AttackSettings,
    generator: torch.Generator,
) -> list[Tensor]:
    """One batch of uint8 (C, H, W) images, each moved away from its prediction."""
    # Classes go by name, so that moving between two copies of one label is no success.
    own = torch.from_numpy(np.array(predictions)[:, None] == np.array(model.labels)).to(model.device)
    return find_attack(settings.attack)(
        model, originals, own, levels=settings.levels, steps=settings.steps, generator=generator
    )


@torch.no_grad()
def _predict(model: Model, images: Sequence[Tensor]) -> list[str]:
    return [model.labels[index] for index in logits_of(model, images).argmax(dim=1).tolist()]
