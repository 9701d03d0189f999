"""What a demo plays out on."""

from dataclasses import dataclass

from toposentry.arrays import Array, Integers
from toposentry.models import Model


@dataclass(frozen=True)
class DemoSetup:
    """A model, uint8 N x H x W x C `images` in random order with their `labels`, and an attack budget.

    `scan_options` is what the `scan` command needs to find the model again.
    """

    model: Model
    images: Array
    labels: Integers
    eps: str
    scan_options: str = ""
