"""The sliced Wasserstein distance between persistence diagrams (Carriere et al., 2017), and its kernel.

On a line, the Wasserstein distance is the area between two counting functions. With each diagram's points
counting +1 and their projections on the diagonal -1, that function belongs to one diagram alone. One sweep
over the steps of all the diagrams then gives every pair's area, and updates a whole row at a time.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Floats, Integers
from toposentry.compute.compiling import compiled
from toposentry.compute.threads import map_in_threads
from toposentry.errors import ToposentryError, check_positive
from toposentry.topology.distances import Points, as_reals

DIRECTIONS = 50
# Sorted projections take 24 bytes a bar and direction.
_MAX_KEPT = 20_000_000


def sliced_wasserstein(
    a: Sequence[Points], b: Sequence[Points] | None = None, *, directions: int = DIRECTIONS
) -> Tensor:
    """The (len(a), len(b)) float64 distances between two lists of finite (n, 2) diagrams, or within `a`.

    Each diagram gains the other's points projected on the diagonal. The result is the mean, over the angles
    -pi/2 + j pi / `directions`, of the L1 distance between the sorted projections on that direction.
    """
    first = Slices(a, directions, name="a")
    return torch.from_numpy(first.distances(first if b is None else Slices(b, directions, name="b")))


def sliced_wasserstein_kernel(
    a: Sequence[Points], b: Sequence[Points] | None = None, *, sigma: float, directions: int = DIRECTIONS
) -> Tensor:
    """exp(-SW / (2 sigma^2)), SW being `sliced_wasserstein`."""
    check_positive("sigma", sigma)
    return torch.exp(-sliced_wasserstein(a, b, directions=directions) / (2 * sigma**2))


class Slices:
    """Diagrams as steps along each direction. With `keep`, and room, each direction is sorted only once."""

    def __init__(
        self, diagrams: Sequence[Points], directions: int = DIRECTIONS, *, keep: bool = False, name: str = "a"
    ) -> None:
        if not isinstance(directions, int | np.integer) or directions < 1:
            raise ToposentryError(f"directions is {directions}; give a whole number from 1 up")
        checked = [_as_diagram(diagram, f"{name}[{number}]") for number, diagram in enumerate(diagrams)]
        bars = np.concatenate([np.empty((0, 2)), *checked])
        self.count, self.directions = len(checked), int(directions)
        self._births, self._deaths = np.concatenate(
            [bars, bars.mean(axis=1).repeat(2).reshape(-1, 2)]
        ).T.copy()
        owners = np.repeat(np.arange(self.count, dtype=np.uint32), [len(diagram) for diagram in checked])
        # The lowest bit marks a step down.
        self._codes = np.concatenate([2 * owners, 2 * owners + 1])
        self._steps = cache(self._sort) if keep and len(bars) * directions <= _MAX_KEPT else self._sort

    def distances(self, other: Slices) -> Floats:
        def sweep(directions: range) -> Floats:
            own = np.zeros((self.count, other.count))
            mirrored = own if other is self else np.zeros((other.count, self.count))
            for direction in directions:
                places, codes = self._steps(direction)
                if other is self:
                    _sweep(places, codes, np.arange(len(codes)), codes, own)
                    continue
                other_places, other_codes = other._steps(direction)
                before = np.searchsorted(other_places, places)
                _sweep(places, codes, before, other_codes, own)
                after = np.bincount(before, minlength=len(other_codes)).cumsum()
                _sweep(other_places, other_codes, after, codes, mirrored)
            return own + mirrored.T

        total: Floats = (
            np.maximum(np.sum(map_in_threads(sweep, self.directions), axis=0), 0) / self.directions
        )
        if other is self:
            np.fill_diagonal(total, 0)
        return total

    def _sort(self, direction: int) -> tuple[Floats, Integers]:
        angle = np.pi * (direction / self.directions - 0.5)
        places = self._births * np.cos(angle) + self._deaths * np.sin(angle)
        order = np.argsort(places)
        return places[order], self._codes[order]


def _as_diagram(diagram: Points, name: str) -> Floats:
    bars = as_reals(diagram, name, "(n, 2), one bar a row")
    if bars.size and (bars.ndim != 2 or bars.shape[1] != 2):
        raise ToposentryError(f"{name} has shape {bars.shape}; give a list of diagrams, each of shape (n, 2)")
    if not np.isfinite(bars).all():
        raise ToposentryError(
            f"{name} has a bar that is not finite; drop the infinite bars, or give them an end"
        )
    return bars.reshape(-1, 2)


@compiled()
def _sweep(places: Floats, codes: Integers, before: Integers, other_codes: Integers, areas: Floats) -> None:
    """Add to `areas` the share of each step, which `before[step]` of the other diagrams' steps precede.

    By parts, the area under |f - g| is the sum over steps of minus the place times the jump of |f - g|.
    """
    heights, other_heights = np.zeros(areas.shape[0]), np.zeros(areas.shape[1])
    passed = 0
    for step in range(len(places)):
        while passed < before[step]:
            other_heights[other_codes[passed] >> 1] += 1.0 - 2.0 * (other_codes[passed] & 1)
            passed += 1
        owner, sign = codes[step] >> 1, 1.0 - 2.0 * (codes[step] & 1)
        midway, share, row = heights[owner] + sign / 2, sign * places[step], areas[owner]
        heights[owner] += sign
        for other in range(len(row)):
            row[other] += share if midway < other_heights[other] else -share
