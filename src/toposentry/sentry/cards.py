"""Makes the thumbnails that the HTML report shows, and keeps those of the most suspicious images."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from torch import Tensor

from toposentry.arrays import Integers
from toposentry.detectors import Scores
from toposentry.images.convert import encode, rescale, to_levels
from toposentry.results import ImageCard, ImageResult, suspicion
from toposentry.sentry.measuring import Measured

# These two limits bound a scan's memory and the size of its page, however many images are flagged.
MAX_CARDS, MAX_THUMBNAIL_BYTES = 5_000, 16_000_000
_THUMBNAIL_SIDE = 224


def make_cards(
    images: Sequence[ImageResult], measured: Measured, scores: Scores, rows: Integers
) -> list[ImageCard]:
    """Return cards for the flagged `images` of one batch, and for its most suspicious one.

    `rows` holds each image's row in `measured` and `scores`, which is that of the reading to show.
    """
    most_suspicious, cards = min(images, key=suspicion), []
    for index, (image, row) in enumerate(zip(images, rows, strict=True)):
        is_flagged, is_first = image.verdict != "clean", image is most_suspicious
        if is_flagged or is_first:
            cloud = scores.clouds[row].copy() if is_first and scores.clouds is not None else None
            pixels = measured.frames[index].readings[row - measured.starts[index]]
            cards.append(ImageCard(index, thumbnail(pixels) if is_flagged else b"", cloud))
    return cards


def keep_cards(cards: Sequence[ImageCard], images: Sequence[ImageResult]) -> list[ImageCard]:
    """Return as many cards as a report holds, most suspicious first. Only the first keeps its `cloud`."""
    ranked = sorted(cards, key=lambda card: suspicion(images[card.index]))[:MAX_CARDS]
    fitting = bisect_right(list(accumulate(len(card.thumbnail) for card in ranked)), MAX_THUMBNAIL_BYTES)
    others = (card for card in ranked[1:fitting] if card.thumbnail)
    return [*ranked[:1], *(card if card.cloud is None else replace(card, cloud=None) for card in others)]


def thumbnail(pixels: Tensor) -> bytes:
    """Return a (C, H, W) image as a JPEG file of at most 224 pixels a side."""
    pixels = to_levels(pixels)
    if (scale := _THUMBNAIL_SIDE / max(pixels.shape[1:])) < 1:
        size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
        pixels = rescale(pixels, *size)
    # The page enlarges a small image, which would also enlarge the flaws of strong compression.
    return encode(pixels, "JPEG", quality=90 if scale > 2 else 60)
