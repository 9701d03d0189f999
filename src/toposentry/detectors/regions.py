"""Finds the small regions of an image that could be a sticker or a line of text, and hides them.

Such a region has sharp edges, and looks unlike the rest of the image to the model. Boxes are given as the
top, left, bottom and right, in cells of a map that has `MAP_SIDE` cells along each side of the image.
"""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, pad

from toposentry.images.convert import to_unit_range
from toposentry.models.backends.tokens import MAP_SIDE

# These are the heights and widths of the boxes: a square for a patch, and strips for lines of text.
_SHAPES = (9, 9), (7, 14), (7, 21), (7, 28), (14, 7), (21, 7), (28, 7)
# A larger box must hold this many times as much of the map as its further area would hold on average.
_AREA_COST = 1.5
# The rest of an image is judged by this fraction of the cells, those with the sharpest edges. It is plain if
# their mean is at most the first value, and clearly shows something from the second on.
_CONTENT_SHARE, PLAIN_EDGE, _CLEAR_EDGE = 0.05, 0.015, 0.045


def edge_map(pixels: Tensor) -> Tensor:
    """Return the mean difference between neighbouring pixels in each cell, as (N, MAP_SIDE, MAP_SIDE)."""
    values = to_unit_range(pixels.cpu())
    edges = values[:, :, 1:].diff(dim=3).abs() + values[:, :, :, 1:].diff(dim=2).abs()
    return adaptive_avg_pool2d(edges.mean(dim=1), MAP_SIDE)


def suspicion_map(edges: Tensor, token_distances: Tensor | None) -> Tensor:
    """Return how much each cell stands out, from its `edges` and any `Features.token_distances`."""
    if token_distances is None:
        return edges.square()
    distances = token_distances.cpu()
    return edges * (distances - distances.median(dim=1, keepdim=True).values).clamp(min=0).view_as(edges)


def other_content(edges: Tensor, boxes: Tensor) -> Tensor:
    """Return how much there is to see outside each image's box, from 0 for a plain ground to 1."""
    outside = ~inside(boxes + torch.tensor([-1, -1, 1, 1]), MAP_SIDE, MAP_SIDE)
    sharpest = (edges * outside).flatten(1).topk(round(_CONTENT_SHARE * MAP_SIDE**2)).values.mean(dim=1)
    return ((sharpest - PLAIN_EDGE) / (_CLEAR_EDGE - PLAIN_EDGE)).clamp(0, 1)


def best_boxes(maps: Tensor, count: int) -> Tensor:
    """Return the (N, `count`, 4) boxes that hold most of each map. Each ignores the earlier ones' cells."""
    found = []
    for _ in range(count):
        shares = maps / maps.sum(dim=(1, 2), keepdim=True).clamp(min=1e-20)
        totals = pad(shares.cumsum(dim=1).cumsum(dim=2), (1, 0, 1, 0))
        top, left, bottom, right = _BOXES.T
        held = (
            totals[:, bottom, right] - totals[:, top, right] - totals[:, bottom, left] + totals[:, top, left]
        )
        found.append(
            _BOXES[(held - _AREA_COST * (bottom - top) * (right - left) / MAP_SIDE**2).argmax(dim=1)]
        )
        maps = maps.masked_fill(inside(found[-1], MAP_SIDE, MAP_SIDE), 0)
    return torch.stack(found, dim=1)


def inside(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return an (N, `height`, `width`) mask of the pixels that each of the (N, 4) `boxes` covers."""
    rows, columns = ((torch.arange(side) + 0.5) * MAP_SIDE / side for side in (height, width))
    top, left, bottom, right = boxes.T[:, :, None]
    down, across = (top < rows) & (rows < bottom), (left < columns) & (columns < right)
    return torch.logical_and(down[:, :, None], across[:, None])


def hidden(pixels: Tensor, boxes: Tensor) -> Tensor:
    """Return (N, C, H, W) `pixels` with each image's box filled with the mean colour of the rest of it."""
    is_inside = inside(boxes, *pixels.shape[2:])[:, None].to(pixels.device)
    rest = (pixels.detach() * ~is_inside).sum(dim=(2, 3), keepdim=True)
    colours = rest / (~is_inside).sum(dim=(2, 3), keepdim=True)
    return torch.where(is_inside, colours if pixels.is_floating_point() else colours.round().byte(), pixels)


_BOXES = torch.tensor(
    [
        (top, left, top + rows, left + columns)
        for rows, columns in _SHAPES
        for top in range(MAP_SIDE - rows + 1)
        for left in range(MAP_SIDE - columns + 1)
    ]
)
