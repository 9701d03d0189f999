"""Arguments that `evaluate` and `reproduce` share."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from toposentry.cli import options
from toposentry.errors import ToposentryError

CACHE = Path(".cache/toposentry")
DATA_FORMS = (
    "A folder of images, an .npy or .npz file, or cifar10, cifar100, mnist, fashion-mnist or imagenet."
)
ATTACK_FORMS = f"Any of {options.ATTACK_NAMES}. pgd:1/255 gives one its own budget."


def option(text: str, metavar: str, panel: str, *names: str) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel)


CacheFolder = Annotated[
    Path, typer.Option(metavar="DIR", help="Keeps attacked images, features, trials and downloaded data.")
]
Seed = Annotated[int, options.seed_option("Draws the splits, the attacks and the trials.")]
Count = Annotated[int, option("Successes wanted of each attack.", "N", "Images", "--images")]
Holdout = Annotated[int, option("Clean images that detectors are fitted on.", "N", "Images")]
Pool = Annotated[int, option("Clean images that are tested.", "N", "Images")]
Attacks = Annotated[list[str], option(ATTACK_FORMS, "LIST", "Attacks")]
Budgets = Annotated[list[str], option("Budgets, each run with each attack.", "LIST", "Attacks")]
BatchSizes = Annotated[list[str], option("Images in each batch.", "LIST", "Batches")]
Trials = Annotated[int, option("Batches of each attack and size.", "N", "Batches")]
Training = Annotated[int, option("Attacked examples to train on; 0 for none.", "N", "Images")]


def items(values: list[str]) -> tuple[str, ...]:
    """An option that may be repeated, or list its values with commas."""
    return tuple(dict.fromkeys(item.strip() for value in values for item in value.split(",") if item.strip()))


def numbers[Number: (int, float)](
    name: str, values: list[str], kind: Callable[[str], Number]
) -> tuple[Number, ...]:
    try:
        return tuple(sorted(set(map(kind, items(values)))))
    except ValueError:
        wanted = "whole numbers" if kind is int else "numbers"
        raise ToposentryError(
            f"--{name} is '{','.join(values)}'; give {wanted}, with commas between"
        ) from None
