"""The table of attacks, by the names that users give them."""

from toposentry.attacks import libraries
from toposentry.attacks.gradient import FirstFlip, GradientAttack, other_embedding, random_target
from toposentry.attacks.libraries import LibraryAttack
from toposentry.errors import ToposentryError, import_extra

Attack = GradientAttack | FirstFlip | LibraryAttack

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
}


def find_attack(name: str) -> Attack:
    """Return the attack called `name`. Refuse an unknown name, or an attack whose library is missing."""
    if name not in ATTACKS:
        raise ToposentryError(f"unknown attack '{name}'; choose one of {', '.join(ATTACKS)}")
    attack = ATTACKS[name]
    if isinstance(attack, LibraryAttack):
        import_extra(attack.package, "attacks")
    return attack
