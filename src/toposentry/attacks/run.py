"""Attacking a stream of images, and judging the result as it will be saved."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array
from toposentry.attacks.evasion import Evasion, evasion_steps
from toposentry.attacks.registry import find_attack
from toposentry.attacks.task import AttackTask, features_of
from toposentry.errors import ToposentryError
from toposentry.images import Frame, Images, ImageStream
from toposentry.images.convert import to_levels
from toposentry.models import Model
from toposentry.models.model import require_model
from toposentry.progress import progress_bar
from toposentry.sentry import Sentry
from toposentry.sentry.calibration import DEFAULT_ALPHA

_BATCH_PIXELS = 8_000_000
_UNBOUNDED = 254
_TITLES = {
    "targeted": "Targeted PGD",
    "embedding": "Embedding PGD",
    "minimal": "Minimal",
    "deepfool": "DeepFool",
    "boundary": "Boundary",
}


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
    """`levels` is the budget in steps of 1/255. With `spare_black`, black pixels stay black."""

    attack: str
    levels: int
    steps: int
    at_input_size: bool
    seed: int
    spare_black: bool = False

    def __post_init__(self) -> None:
        if not find_attack(self.attack).can_spare_black and self.spare_black:
            raise ToposentryError(
                f"{self.attack} cannot spare black pixels; use pgd, cw or deepfool for that"
            )
        if not 0 <= self.seed < 2**63:
            raise ToposentryError(f"seed is {self.seed}; give a whole number from 0 up, below 2**63")
        if self.steps < 1:
            raise ToposentryError(f"steps is {self.steps}; give at least 1")

    @classmethod
    def parse(
        cls,
        attack: str,
        eps: float | str,
        steps: int | None,
        *,
        at_input_size: bool,
        seed: int,
        spare_black: bool = False,
    ) -> Self:
        """Settings as users give them. Without `steps`, the attack takes its usual number."""
        name = attack.lower()
        usual = find_attack(name).default_steps
        # FGSM has one step, whatever is asked.
        steps = usual if steps is None else min(steps, 1) if usual == 1 else steps
        return cls(name, whole_levels(eps), steps, at_input_size, seed, spare_black)

    @property
    def title(self) -> str:
        name = _TITLES.get(self.attack, self.attack.upper())
        budget = "" if self.levels >= _UNBOUNDED else f" {self.levels}/255"
        return f"{name}{budget}{', sparing black' * self.spare_black}"


def whole_levels(eps: float | str) -> int:
    """A budget such as 4/255 or 0.03, floored to the 8-bit levels that a saved image can hold."""
    try:
        value = float(Fraction(eps.replace(" ", "")) if isinstance(eps, str) and "/" in eps else eps)
    except ValueError, ArithmeticError:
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
    spare_black: bool = False,
    evade: Sentry | None = None,
    with_key: bool = True,
    alpha: float = DEFAULT_ALPHA,
    seed: int = 0,
    progress: bool = False,
) -> list[AttackedImage]:
    """Attack each image's own prediction, moving no pixel by more than `eps`.

    `attack` is a name in `toposentry.attacks.registry.ATTACKS`, such as `fgsm`, `pgd`, `apgd` or `cw`.
    Images are perturbed at their own size or, with `at_input_size`, after they are brought to the model's.
    Either way, success is judged on the result as the model's own library would resize and crop it.

    With `evade`, a fitted sentry on this model, PGD also aims to be called clean at `alpha`.
    """
    require_model(model)
    evasion = None if evade is None else Evasion.against(evade, with_key=with_key, alpha=alpha)
    if evade is not None and model is not evade.model:
        evade.fitted.fingerprint.verify(model)
        model = evade.model
    steps = steps if evade is None else evasion_steps(attack, steps)
    settings = AttackSettings.parse(
        attack, eps, steps, at_input_size=at_input_size, seed=seed, spare_black=spare_black
    )
    stream = ImageStream(images)
    attacked = list(attack_stream(model, stream, settings, evasion, progress=progress))
    for file in stream.unreadable:
        raise ToposentryError(f"cannot read {file.path}: {file.reason}")
    return attacked


def attack_stream(
    model: Model,
    stream: ImageStream,
    settings: AttackSettings,
    evasion: Evasion | None = None,
    *,
    progress: bool,
) -> Iterator[AttackedImage]:
    generator = torch.Generator().manual_seed(settings.seed)
    frames = stream.frames(partial(attackable, model, at_input_size=settings.at_input_size), ahead=2)
    with progress_bar("Attacking", stream.total, shown=progress) as show:
        for batch in batches(model, frames, lambda frame: frame.pixels):
            yield from _attack_batch(model, batch, settings, generator, evasion)
            show(stream.done)
        show(stream.done)


def attackable(model: Model, pixels: Tensor, *, at_input_size: bool) -> Tensor:
    """The uint8 (C, H, W) image that an attack changes."""
    pixels = to_levels(model.preprocess.resize(pixels) if at_input_size else pixels)
    return pixels.expand(max(len(pixels), model.preprocess.channels), -1, -1)


def batches[Item](
    model: Model, items: Iterable[Item], pixels: Callable[[Item], Tensor]
) -> Iterator[list[Item]]:
    """Groups to attack at once: smaller where the images are large, as each is held in float32."""
    batch, held, size = list[Item](), 0, model.batch_size // 2
    for item in items:
        batch.append(item)
        held += pixels(item)[0].numel()
        if len(batch) >= size or held >= _BATCH_PIXELS:
            yield batch
            batch, held = [], 0
    if batch:
        yield batch


def _attack_batch(
    model: Model,
    frames: list[Frame],
    settings: AttackSettings,
    generator: torch.Generator,
    evasion: Evasion | None,
) -> Iterator[AttackedImage]:
    originals = [frame.pixels for frame in frames]
    before = predict(model, originals)
    attacked = perturb(model, originals, before, settings, generator, evasion)
    for frame, pixels, old, new in zip(frames, attacked, before, predict(model, attacked), strict=True):
        yield AttackedImage(frame.path, old, new, new != old, pixels.permute(1, 2, 0).contiguous().numpy())


def perturb(
    model: Model,
    originals: Sequence[Tensor],
    predictions: Sequence[str],
    settings: AttackSettings,
    generator: torch.Generator,
    evasion: Evasion | None = None,
) -> list[Tensor]:
    """One batch of uint8 (C, H, W) images, each moved away from its prediction."""
    own = classes_named(model, predictions)
    task = AttackTask(model, originals, own, settings.levels, settings.steps, settings.spare_black, generator)
    return (evasion or find_attack(settings.attack))(task)


def classes_named(model: Model, names: Sequence[str]) -> Tensor:
    """Classes go by name, so that moving between two copies of one label is no success."""
    return torch.from_numpy(np.array(names)[:, None] == np.array(model.labels)).to(model.device)


@torch.no_grad()
def predict(model: Model, images: Sequence[Tensor]) -> list[str]:
    return [model.labels[index] for index in features_of(model, images).logits.argmax(dim=1).tolist()]
