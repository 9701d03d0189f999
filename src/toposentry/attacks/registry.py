"""The table of attacks, by the names that users give them."""

from toposentry.attacks import libraries
from toposentry.attacks.gradient import FirstFlip, GradientAttack, other_embedding, random_target
from toposentry.attacks.kinds import Attack
from toposentry.attacks.libraries import LibraryAttack
from toposentry.attacks.patch import PatchAttack
from toposentry.attacks.queries import QueryAttack, nes, simba
from toposentry.attacks.rescaling import RescalingAttack
from toposentry.attacks.transfer import TransferAttack
from toposentry.attacks.universal import RobustUniversalAttack, UniversalAttack
from toposentry.attacks.words import WordsAttack
from toposentry.errors import ToposentryError, import_extra

ATTACKS: dict[str, Attack] = {
    "fgsm": GradientAttack(default_steps=1, random_start=False),
    "bim": GradientAttack(default_steps=10, random_start=False),
    "pgd": GradientAttack(default_steps=10, random_start=True),
    "targeted": GradientAttack(default_steps=10, random_start=True, make_objective=random_target),
    "embedding": GradientAttack(default_steps=10, random_start=True, make_objective=other_embedding),
    "minimal": FirstFlip(),
    "apgd": LibraryAttack(libraries.apgd, "pyautoattack", default_steps=100),
    "autoattack": LibraryAttack(libraries.autoattack, "pyautoattack", default_steps=100),
    "square": LibraryAttack(libraries.square, "pyautoattack", default_steps=5_000),
    "cw": LibraryAttack(
        libraries.carlini_wagner, "foolbox", default_steps=500, can_spare_black=True, is_minimal=True
    ),
    "deepfool": LibraryAttack(
        libraries.deepfool, "foolbox", default_steps=50, can_spare_black=True, is_minimal=True
    ),
    "boundary": LibraryAttack(libraries.boundary, "foolbox", default_steps=5_000, is_minimal=True),
    "hopskipjump": LibraryAttack(libraries.hop_skip_jump, "foolbox", default_steps=20, is_minimal=True),
    "nes": QueryAttack(nes),
    "simba": QueryAttack(simba),
    "patch": PatchAttack(),
    "two-patches": PatchAttack(copies=2),
    "words": WordsAttack(),
    "faint-words": WordsAttack(opacities=(0.15, 0.3, 0.5)),
    "universal": UniversalAttack(),
    "robust-universal": RobustUniversalAttack(),
    "transfer": TransferAttack(),
    "rescaling": RescalingAttack("bilinear"),
    "rescaling-nearest": RescalingAttack("nearest"),
    "rescaling-bicubic": RescalingAttack("bicubic"),
}


def find_attack(name: str) -> Attack:
    """Return the attack called `name`. Refuse an unknown name, or an attack whose library is missing."""
    if name not in ATTACKS:
        raise ToposentryError(f"unknown attack '{name}'; choose one of {', '.join(ATTACKS)}")
    attack = ATTACKS[name]
    if isinstance(attack, LibraryAttack):
        import_extra(attack.package, "attacks")
    return attack
