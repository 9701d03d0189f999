"""Maps how unlike the rest of an image each part of it looks to a network.

A token is the activation vector at one position of a late layer: a patch of a transformer, or a cell of a
convolutional feature map. A sticker or a line of text gives a few tokens that lie far from all the others.
"""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, normalize

# Every map has this many cells along each side, whatever the network's own grid.
MAP_SIDE = 28
_MIN_SIDE, _MAX_SIDE = 4, 14
# A transformer has at most this many tokens that are no patches, such as a class token and registers.
MAX_EXTRA_TOKENS = 8
# A token is compared with a neighbour that lies outside any group of up to this fraction of the tokens.
_GROUP_SHARE = 1 / 8


def has_tokens(activations: Tensor, size: tuple[int, int]) -> bool:
    """Return whether `activations` form a grid of tokens, with their channels first or last."""
    return any(token_grid(activations, is_first, size) is not None for is_first in (False, True))


def read_tokens(activations: Tensor, is_channels_first: bool, size: tuple[int, int]) -> Tensor:
    """Return the `token_distances` of a layer's activations, or no columns if they form no grid."""
    grid = token_grid(activations, is_channels_first, size)
    return activations.new_empty(len(activations), 0) if grid is None else token_distances(grid)


def token_grid(activations: Tensor, is_channels_first: bool, size: tuple[int, int]) -> Tensor | None:
    """Return a layer's activations as (N, channels, rows, columns), or None if they form no such grid.

    `size` is the height and width of the network's input.
    """
    maps = activations if is_channels_first else activations.movedim(-1, 1)
    if maps.ndim == 3 and (grid := _grid_of(maps.shape[2], size)):
        # A class token and any registers come before the patches.
        maps = maps[:, :, -math.prod(grid) :].unflatten(2, grid)
    if maps.ndim != 4 or min(maps.shape[2:]) < _MIN_SIDE:
        return None
    # A grid has about the input's aspect ratio.
    return maps if 0.5 < maps.shape[2] * size[1] / (maps.shape[3] * size[0]) < 2 else None


@cache
def _grid_of(tokens: int, size: tuple[int, int]) -> tuple[int, int] | None:
    """Return the grid of square patches that gives about this many `tokens`, if there is one."""
    height, width = size
    grids = [
        (whole(height / side), whole(width / side))
        for side in range(1, min(size) + 1)
        for whole in (math.floor, math.ceil)
    ]
    fitting = (grid for grid in grids if 0 <= tokens - math.prod(grid) <= MAX_EXTRA_TOKENS)
    return max(fitting, key=math.prod, default=None)


def token_distances(grid: Tensor) -> Tensor:
    """Return how far each token of an (N, channels, rows, columns) `grid` is from most of its image's.

    It is the distance between unit vectors, to the k-th nearest token. The result has the shape
    (N, MAP_SIDE ** 2), and no gradient.
    """
    with torch.autocast(grid.device.type, enabled=False):
        maps = grid.detach().float()
        if max(maps.shape[2:]) > _MAX_SIDE:
            sides = min(maps.shape[2], _MAX_SIDE), min(maps.shape[3], _MAX_SIDE)
            # Apple's GPUs pool only to a grid that divides the map.
            maps = adaptive_avg_pool2d(maps.cpu() if maps.is_mps else maps, sides).to(grid.device)
        tokens = normalize(maps.flatten(2).mT, dim=2)
        nearest = (tokens @ tokens.mT).topk(round(_GROUP_SHARE * tokens.shape[1]), dim=2).values[:, :, -1]
        distances = (2 - 2 * nearest).clamp(min=0).sqrt().view(-1, 1, *maps.shape[2:])
        return interpolate(distances, (MAP_SIDE, MAP_SIDE), mode="nearest-exact").flatten(1)
