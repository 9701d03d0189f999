"""Gets an attack ready to run. Some attacks first learn from clean images of the attacker's own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, islice

import torch
from torch import Tensor

from toposentry.arrays import Arrays
from toposentry.attacks.evasion import Evasion
from toposentry.attacks.goals import Goal
from toposentry.attacks.kinds import AttackRun, DirectAttack, TrainedAttack
from toposentry.attacks.registry import find_attack
from toposentry.attacks.settings import AttackSettings
from toposentry.attacks.stand_ins import fit_stand_ins, load_stand_ins
from toposentry.attacks.task import AttackTask
from toposentry.attacks.transfer import TransferAttack
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.models.loaders.second_models import SecondModel

# This yields the attacker's own clean images, as uint8 at the model's input size.
OwnImages = Callable[[], Iterable[Tensor]]
MAX_TRAINING_IMAGES = 500


def needs_own_images(settings: AttackSettings, evasion: Evasion | None = None) -> bool:
    """Return whether `prepare` may read the attacker's own images."""
    return evasion is not None or not isinstance(find_attack(settings.attack), DirectAttack)


@torch.inference_mode(False)
def prepare(
    model: Model,
    settings: AttackSettings,
    own_images: OwnImages,
    stand_ins: Sequence[SecondModel] | None = None,
    evasion: Evasion | None = None,
) -> AttackRun:
    """Return the attack of `settings`, or else the `evasion`, once it has learnt whatever it needs."""
    if evasion is not None:
        evasion = replace(evasion, is_random=settings.attack == "targeted")
        return evasion.with_stand_ins(model, stand_ins, own_images)
    attack = find_attack(settings.attack)
    if isinstance(attack, TransferAttack):
        models = load_stand_ins(stand_ins, model)
        return partial(attack.through, fit_stand_ins(model, models, own_images(), settings.protect))
    if isinstance(attack, TrainedAttack):
        return partial(attack.apply, train(attack, model, settings, own_images()))
    assert isinstance(attack, DirectAttack)
    return attack


@torch.inference_mode(False)
def train(attack: TrainedAttack, model: Model, settings: AttackSettings, images: Iterable[Tensor]) -> Arrays:
    """Return what `attack` learns from the first of the attacker's own `images`."""
    if not (own := list(islice(images, MAX_TRAINING_IMAGES))):
        raise ToposentryError("none of the images to train the attack on could be read; give others")
    with torch.no_grad():
        goal = Goal.of(model, model(torch.stack(own)), settings.protect)
    if not (rows := list(compress(range(len(own)), (goal.is_eligible | attack.learns_from_all).tolist()))):
        raise ToposentryError(
            "no image to train the attack on is in the protected classes; give some that are"
        )
    options = settings.levels, settings.steps, False, torch.Generator().manual_seed(settings.seed)
    return attack.train(AttackTask(model, [own[row] for row in rows], goal[rows], *options), settings.protect)
