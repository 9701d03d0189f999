"""One decoded image, and the limits on its size."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from toposentry.errors import ToposentryError

MAX_PIXELS = 89_000_000
MAX_ASPECT = 200


@dataclass(frozen=True)
class Frame:
    """An image, or one frame of an animated or multi-page file.

    `pixels` is (C, H, W) with C of 1 or 3. It is uint8, or float32 in [0, 1] if finer than 8 bits.
    Where common pipelines read the file differently, `pixels` is the usual reading, and `other_readings`
    holds the rest by name.
    """

    path: str
    pixels: Tensor
    frame: int = 0
    class_index: int | None = None
    class_name: str | None = None
    other_readings: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def readings(self) -> list[Tensor]:
        return [self.pixels, *self.other_readings.values()]


def check_size(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise ToposentryError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels; shrink it")
    # Scaling a sliver's short side up to the model's input would take gigabytes.
    if min(height, width) * MAX_ASPECT < max(height, width, 1):
        raise ToposentryError(f"{width} x {height} is past the aspect limit of {MAX_ASPECT} to 1; crop it")
