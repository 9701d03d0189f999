"""One decoded image, and the limits on its size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from toposentry.arrays import Floats
from toposentry.errors import ToposentryError

MAX_PIXELS = 89_000_000
MAX_ASPECT = 200


@dataclass(frozen=True)
class Frame:
    """An image, or one frame of an animated or multi-page file.

    Image libraries can decode one file to different pixels, for example by ignoring its EXIF orientation.
    Each such result is a reading.

    Attributes:
        path: The file's path, or a name such as `images[3]` for an image in memory.
        pixels: The usual reading, which is upright and ignores alpha, of shape (C, H, W) with C of 1 or 3. It
            is uint8, or float32 in [0, 1] if its values are finer than 8 bits.
        frame: The frame's number within its file, from 0.
        class_index: The index of the image's true class, if one was given with it.
        class_name: The name of the file's folder, or the class name from an `.npz` file.
        other_readings: The readings that differ from the usual one, by name.
        storage: "palette" for a file with at most 256 colours, "deep grey" for a grey file with more than 8
            bits, and otherwise "".
        details: Each reading at a higher resolution, for a second model with a larger input. It is empty if
            none was asked for, or if the image has no more detail than `readings` show.
        placements: For each reading, a 2 x 3 matrix. It turns (across, down, 1), in fractions of the reading,
            into the pixels across and down of the upright image. It is empty if the image was not resized.
    """

    path: str
    pixels: Tensor
    frame: int = 0
    class_index: int | None = None
    class_name: str | None = None
    other_readings: Mapping[str, Tensor] = field(default_factory=dict)
    storage: str = ""
    details: Sequence[Tensor] = ()
    placements: Sequence[Floats] = ()

    @property
    def readings(self) -> list[Tensor]:
        """The pixels of every reading, with the usual one first."""
        return [self.pixels, *self.other_readings.values()]

    def box(self, reading: int, fractions: Sequence[float]) -> tuple[int, int, int, int]:
        """Convert a top, left, bottom and right in `fractions` of a reading to a box in the image's pixels.

        The box is the left, top, right and bottom in the upright image, as Pillow's `crop` takes them.
        """
        placement = self.placements[reading] if self.placements else np.eye(2, 3) * self.pixels.shape[::-1]
        corners = placement @ np.array([fractions[1::2], fractions[::2], (1, 1)])
        left, top, right, bottom = np.sort(corners).T.round().astype(int).ravel().tolist()
        return left, top, right, bottom


def check_size(height: int, width: int) -> None:
    """Raise an error if an image of this size has too many pixels, or is too thin."""
    if height * width > MAX_PIXELS:
        raise ToposentryError(f"{width} x {height} is over the limit of {MAX_PIXELS:,} pixels; shrink it")
    # A very thin image would take gigabytes once its short side is scaled up to the model's input size.
    if min(height, width) * MAX_ASPECT < max(height, width, 1):
        raise ToposentryError(f"{width} x {height} is past the aspect limit of {MAX_ASPECT} to 1; crop it")
