"""An attack's name, budget and options, as a user gives them.

An attack's budget is the most that it may change any pixel value. One level is 1/255 of the pixel range.
"""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any, Self

from toposentry.attacks.evasion import Evasion, evasion_steps
from toposentry.attacks.registry import find_attack
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.models.protected import Protect, protected_classes

# A budget of this many levels or more limits nothing, so titles leave it out.
_UNBOUNDED = 254
_TITLES = {
    "targeted": "Targeted PGD",
    "embedding": "Embedding PGD",
    "deepfool": "DeepFool",
    "simba": "SimBA",
    "hopskipjump": "HopSkipJump",
} | {name: name.upper() for name in ("fgsm", "bim", "pgd", "apgd", "autoattack", "square", "cw", "nes")}


@dataclass(frozen=True)
class AttackSettings:
    """An attack with its options, as `attack` describes them.

    `levels` is the budget in units of 1/255, and `protect` holds the indices of the protected classes.
    """

    attack: str
    levels: int
    steps: int
    at_input_size: bool
    seed: int
    spare_black: bool = False
    protect: tuple[int, ...] = ()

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
        """Build settings from a user's input. If `steps` is None, the attack takes its default number."""
        name = attack.lower()
        usual, levels = find_attack(name).default_steps, whole_levels(eps)
        # FGSM has one step, whatever is asked.
        steps = usual if steps is None else min(steps, 1) if usual == 1 else steps
        return cls(
            name,
            levels if find_attack(name).has_budget else _UNBOUNDED,
            steps,
            at_input_size,
            seed,
            spare_black,
        )

    @property
    def title(self) -> str:
        """The attack's name and budget for a table, such as "PGD 4/255"."""
        name = _TITLES.get(self.attack, self.attack.replace("-", " ").capitalize())
        budget = "" if self.levels >= _UNBOUNDED else f" {self.levels}/255"
        return f"{name}{budget}{', sparing black' * self.spare_black}"


def whole_levels(eps: float | str) -> int:
    """Convert a budget such as "4/255" or 0.03 to whole 8-bit levels, rounding down."""
    try:
        value = float(Fraction(eps.replace(" ", "")) if isinstance(eps, str) and "/" in eps else eps)
    except ValueError, ArithmeticError:
        value = math.nan
    # Adding 0.01 of a level lets a truncated decimal such as 0.01568 mean 4/255.
    if not (value * 255 + 0.01 >= 1 and value < 1):
        raise ToposentryError(f"eps is '{eps}'; give a share of the pixel range from 1/255 up, such as 4/255")
    return math.floor(value * 255 + 0.01)


def settings_for(
    model: Model,
    evasion: Evasion | None,
    attack: str | None,
    eps: float | str,
    steps: int | None,
    protect: Protect,
    **options: Any,
) -> AttackSettings:
    """Build settings from the arguments of `attack`, with defaults that suit the model and the evasion."""
    protected = protected_classes(model.recipe, protect)
    if evasion is not None:
        attack = attack or "pgd"
        steps, protected = evasion_steps(attack, steps), protected or evasion.detector.protected
    return replace(
        AttackSettings.parse(attack or usual_attack(model), eps, steps, **options), protect=protected
    )


def usual_attack(model: Model) -> str:
    """Return the attack to run if the user names none: PGD, or Square for a model without gradients."""
    return "pgd" if model.has_gradients else "square"
