"""Makes the thumbnails that the HTML report shows, and keeps those of the most suspicious images."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
from PIL import ImageDraw
from torch import Tensor

from toposentry.arrays import Integers
from toposentry.detectors import Scores
from toposentry.images.convert import encode, from_pil, rescale, to_levels, to_pil
from toposentry.results import ImageCard, ImageResult, suspicion
from toposentry.sentry.measuring import Measured

# These two limits bound a scan's memory and the size of its page, however many images are flagged.
MAX_CARDS, MAX_THUMBNAIL_BYTES = 5_000, 16_000_000
_THUMBNAIL_SIDE = 224
# This is a top, left, bottom and right, as fractions of an image.
Box = Sequence[float] | None


def make_cards(
    images: Sequence[ImageResult], measured: Measured, scores: Scores, rows: Integers, boxes: Sequence[Box]
) -> list[ImageCard]:
    """Return cards for the flagged `images` of one batch, and for its most suspicious one.

    `rows` holds each image's row in `measured` and `scores`, which is that of the reading to show. `boxes`
    holds the region to mark on each.
    """
    most_suspicious, cards = min(images, key=suspicion), []
    for index, (image, row) in enumerate(zip(images, rows, strict=True)):
        is_flagged, is_first = image.verdict != "clean", image is most_suspicious
        if is_flagged or is_first:
            has_cloud = is_first and scores.clouds is not None and np.isfinite(scores.clouds[row]).all()
            cloud = scores.clouds[row].copy() if has_cloud and scores.clouds is not None else None
            pixels = measured.frames[index].readings[row - measured.starts[index]]
            cards.append(ImageCard(index, thumbnail(pixels, boxes[index]) if is_flagged else b"", cloud))
    return cards


def keep_cards(cards: Sequence[ImageCard], images: Sequence[ImageResult]) -> list[ImageCard]:
    """Return as many cards as a report holds, most suspicious first. Only the first keeps its `cloud`."""
    ranked = sorted(cards, key=lambda card: suspicion(images[card.index]))[:MAX_CARDS]
    fitting = bisect_right(list(accumulate(len(card.thumbnail) for card in ranked)), MAX_THUMBNAIL_BYTES)
    others = (card for card in ranked[1:fitting] if card.thumbnail)
    return [*ranked[:1], *(card if card.cloud is None else replace(card, cloud=None) for card in others)]


def thumbnail(pixels: Tensor, box: Box = None) -> bytes:
    """Return a (C, H, W) image as a JPEG file of at most 224 pixels a side, with any `box` drawn on it."""
    pixels = to_levels(pixels)
    if (scale := _THUMBNAIL_SIDE / max(pixels.shape[1:])) < 1 or box:
        size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
        pixels = rescale(pixels, *size)
    if box:
        return encode(_marked(pixels, box), "JPEG", quality=75)
    # The page enlarges a small image, which would also enlarge the flaws of strong compression.
    return encode(pixels, "JPEG", quality=90 if scale > 2 else 60)


def _marked(pixels: Tensor, box: Sequence[float]) -> Tensor:
    """Draw a red frame between two white lines, which shows on any background."""
    image = to_pil(pixels).convert("RGB")
    top, left, bottom, right = (
        share * (side - 1) for share, side in zip(box, image.size[::-1] * 2, strict=True)
    )
    for inset, colour, width in ((0, "white", 5), (1, "#e00000", 3)):
        corners = (
            left + inset,
            top + inset,
            max(left + inset, right - inset),
            max(top + inset, bottom - inset),
        )
        ImageDraw.Draw(image).rectangle(corners, outline=colour, width=width)
    return from_pil(image)
