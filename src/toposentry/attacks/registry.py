"""The attacks by name."""

from importlib.util import find_spec

from toposentry.attacks import libraries
from toposentry.attacks.gradient import GradientAttack
from toposentry.attacks.libraries import LibraryAttack
from toposentry.errors import ToposentryError

Attack = GradientAttack | LibraryAttack

ATTACKS: dict[str, Attack] = {
    "fgsm": GradientAttack(iterative=False, random_start=False),
    "bim": GradientAttack(iterative=True, random_start=False),
    "pgd": GradientAttack(iterative=True, random_start=True),
    "apgd": LibraryAttack(libraries.apgd, "pyautoattack", default_steps=100),
    "autoattack": LibraryAttack(libraries.autoattack, "pyautoattack", default_steps=100),
    "square": LibraryAttack(libraries.square, "pyautoattack", default_steps=5_000),
    "cw": LibraryAttack(libraries.carlini_wagner, "foolbox", default_steps=500),
}


def find_attack(name: str) -> Attack:
    if name not in ATTACKS:
        raise ToposentryError(f"unknown attack '{name}'; choose one of {', '.join(ATTACKS)}")
    attack = ATTACKS[name]
    if isinstance(attack, LibraryAttack) and find_spec(attack.package) is None:
        raise ToposentryError(f"{name} needs the extra 'attacks'; run: pip install foolbox pyautoattack")
    return attack
