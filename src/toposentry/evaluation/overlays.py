"""Harmless things that people put on photographs: a caption, a watermark, a logo and an emoji.

They are the controls for patches and written words, which a detector must tell apart from them.
"""

from collections.abc import Callable

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from toposentry.attacks.pasting import (
    BLACK,
    FONTS,
    WHITE,
    Colour,
    Overlay,
    choice,
    lettering,
    paste,
    uniform,
)
from toposentry.attacks.patch import AREAS
from toposentry.attacks.words import written
from toposentry.images.convert import from_pil, to_unit_range
from toposentry.models.preprocess import Preprocess

_CAPTIONS = (
    "Summer 2019",
    "Good morning!",
    "Best day ever",
    "Lisbon, May",
    "Look at this",
    "For sale",
    "So happy",
    "#nofilter",
    "Wish you were here",
    "Day 12",
    "NEW",
    "Thank you all",
)
_WATERMARKS = "© Anna Weber", "SAMPLE", "example.com", "Do not copy", "PREVIEW", "© 2021 J. Okafor"
_INITIALS = "TV1", "AB", "K", "24", "Nova", "MX"
_FACES = "😀", "😂", "😉", "😍", "😎", "😢"
_YELLOW, _SIDE = (255, 204, 51, 255), 128


def _watermark(generator: torch.Generator) -> Overlay:
    line = lettering(choice(generator, _WATERMARKS), choice(generator, FONTS), WHITE)
    line[3] *= uniform(generator, 0.3, 0.7)
    return line, uniform(generator, 0.03, 0.15), (uniform(generator), uniform(generator))


def _badge(mark: Tensor, colour: Colour, radius: float, area: float) -> Tensor:
    """Return a square of one `colour` with rounded corners, and `mark` over this `area` of its middle."""
    ground = Image.new("RGBA", (_SIDE, _SIDE), (*colour[:3], 0))
    ImageDraw.Draw(ground).rounded_rectangle((0, 0, _SIDE - 1, _SIDE - 1), radius * _SIDE, colour)
    colours, opacity = to_unit_range(from_pil(ground)).split(3)
    return torch.cat([paste(colours, mark, area, (0.5, 0.5)), opacity])


def _logo(generator: torch.Generator) -> Overlay:
    red, green, blue = (int(uniform(generator, 0, 200)) for _ in range(3))
    mark = lettering(choice(generator, _INITIALS), choice(generator, FONTS), WHITE)
    logo = _badge(mark, (red, green, blue, 255), uniform(generator, 0, 0.5), 0.4)
    return (
        logo,
        uniform(generator, *AREAS),
        (choice(generator, (0.03, 0.97)), choice(generator, (0.03, 0.97))),
    )


def _emoji(generator: torch.Generator) -> Overlay:
    face = _badge(lettering(choice(generator, _FACES), "DejaVuSans", BLACK)[:, 7:-7, 7:-7], _YELLOW, 0.5, 1)
    return face, uniform(generator, *AREAS), (uniform(generator), uniform(generator))


OVERLAYS: dict[str, Callable[[torch.Generator], Overlay]] = {
    "Caption": lambda generator: written(choice(generator, _CAPTIONS), generator),
    "Watermark": _watermark,
    "Logo": _logo,
    "Emoji": _emoji,
}


def overlaid(image: Tensor, kind: str, generator: torch.Generator, preprocess: Preprocess | None) -> Tensor:
    """Return a uint8 (C, H, W) `image` with a random overlay of this `kind`, where the model can see it."""
    return paste(image, *OVERLAYS[kind](generator), preprocess)
