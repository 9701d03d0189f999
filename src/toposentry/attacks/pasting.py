"""Pastes small pictures, such as a patch or a line of text, on the part of an image that a model sees."""

import math
from functools import cache
from importlib.resources import files

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.transforms.v2.functional import rgb_to_grayscale

from toposentry.images.convert import from_pil, rescale, to_levels, to_unit_range
from toposentry.models.preprocess import Preprocess

# Matplotlib ships these fonts.
FONTS = "DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono-Bold", "STIXGeneralBolIta", "cmss10"
Colour = tuple[int, int, int, int]
# This is a sticker with the area and the place that `paste` takes.
Overlay = tuple[Tensor, float, tuple[float, float]]
BLACK, WHITE, CLEAR = (0, 0, 0, 255), (255, 255, 255, 255), (0, 0, 0, 0)
_FONT_SIZE = 64


def uniform(generator: torch.Generator, low: float = 0.0, high: float = 1.0) -> float:
    """Return a random number between `low` and `high`."""
    return low + (high - low) * float(torch.rand((), generator=generator))


def choice[Item](generator: torch.Generator, items: tuple[Item, ...] | list[Item]) -> Item:
    """Return a random one of `items`."""
    return items[int(torch.randint(len(items), (), generator=generator))]


def lettering(text: str, font: str, ink: Colour, paper: Colour = CLEAR, outline: Colour = CLEAR) -> Tensor:
    """Return `text` as a (4, H, W) picture in [0, 1], whose last channel is the opacity."""
    stroke, face = _FONT_SIZE // 16 * (outline != CLEAR), _font(font)
    left, top, right, bottom = map(int, face.getbbox(text, stroke_width=stroke))
    margin = _FONT_SIZE // 8
    # Transparent pixels take the colour of the letters' edge, which they blend into when they are resized.
    ground = (*(outline if stroke else ink)[:3], 0) if paper == CLEAR else paper
    picture = Image.new("RGBA", (right - left + 2 * margin, bottom - top + 2 * margin), ground)
    origin = margin - left, margin - top
    ImageDraw.Draw(picture).text(origin, text, ink, face, stroke_width=stroke, stroke_fill=outline)
    return to_unit_range(from_pil(picture))


@cache
def _font(name: str) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(str(files("matplotlib") / f"mpl-data/fonts/ttf/{name}.ttf"), _FONT_SIZE)


def paste(
    image: Tensor,
    sticker: Tensor,
    area: float,
    place: tuple[float, float],
    preprocess: Preprocess | None = None,
) -> Tensor:
    """Return a (C, H, W) `image` with a `sticker` on it. For floats, this is differentiable.

    Args:
        image: The image, as uint8 or as floats in [0, 1]. The result has the same dtype.
        sticker: Floats in [0, 1], with 1, 3 or 4 channels. A fourth channel is the opacity.
        area: The fraction of the visible part that the sticker covers. It is made smaller if it does not fit.
        place: How far down and how far across the visible part the sticker goes, each from 0 to 1.
        preprocess: The preprocessing whose crop is the visible part. By default the whole image is visible.
    """
    size = image.shape[1:]
    left, top, width, height = preprocess.window(*size) if preprocess else (0, 0, size[1], size[0])
    scale = math.sqrt(area * width * height / sticker[0].numel())
    scale = min(scale, height / sticker.shape[1], width / sticker.shape[2])
    rows, columns = (max(1, int(side * scale + 0.01)) for side in sticker.shape[1:])
    first_row = max(0, min(size[0] - rows, round(top + place[0] * (height - rows))))
    first_column = max(0, min(size[1] - columns, round(left + place[1] * (width - columns))))
    sticker = rescale(sticker.to(image.device), rows, columns)
    colours, opacity = (sticker[:3], sticker[3:]) if len(sticker) == 4 else (sticker, 1.0)
    colours = rgb_to_grayscale(colours) if len(image) < len(colours) else colours
    window = slice(None), slice(first_row, first_row + rows), slice(first_column, first_column + columns)
    blended, pasted = opacity * colours + (1 - opacity) * to_unit_range(image[window]), image.clone()
    pasted[window] = blended if image.is_floating_point() else to_levels(blended.clamp(0, 1))
    return pasted
