"""Chooses the images that the HTML report shows, and makes their thumbnails."""

import heapq
from collections.abc import Sequence

from torch import Tensor

from toposentry.arrays import Array, Integers
from toposentry.detectors import Scores
from toposentry.images.convert import rescale, to_levels
from toposentry.results import ImageCard, ImageResult, suspicion
from toposentry.sentry.measuring import Measured

MAX_CARDS = 48
_THUMBNAIL_SIDE = 224


def make_cards(
    images: Sequence[ImageResult], measured: Measured, scores: Scores, rows: Integers
) -> list[ImageCard]:
    """Return cards for the flagged `images` of one batch, and for its most suspicious one.

    `rows` holds each image's row in `measured` and `scores`, which is that of the reading to show.
    """
    most_suspicious, cards = min(images, key=suspicion), []
    for index, (image, row) in enumerate(zip(images, rows, strict=True)):
        if image.verdict != "clean" or image is most_suspicious:
            cloud = None if scores.clouds is None else scores.clouds[row].copy()
            pixels = measured.frames[index].readings[row - measured.starts[index]]
            cards.append(ImageCard(index, _thumbnail(pixels), cloud))
    return cards


def keep_cards(cards: Sequence[ImageCard], images: Sequence[ImageResult]) -> list[ImageCard]:
    """Return as many cards as a report holds, with the most suspicious image first."""
    return heapq.nsmallest(MAX_CARDS, cards, key=lambda card: suspicion(images[card.index]))


def _thumbnail(pixels: Tensor) -> Array:
    pixels = to_levels(pixels)
    if (scale := _THUMBNAIL_SIDE / max(pixels.shape[1:])) < 1:
        size = [max(1, round(side * scale)) for side in pixels.shape[1:]]
        pixels = rescale(pixels, *size)
    return pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
