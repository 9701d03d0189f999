"""The sliced Wasserstein distance between persistence diagrams (Carriere et al., 2017), and its kernel.

A diagram is a list of bars, each a point (birth, death) in the plane. The diagonal is the line on which birth
equals death.

On a line, the Wasserstein distance is the area between two step functions that count points. Let each of a
diagram's points step up by 1, and its projection on the diagonal step down by 1. The step function then
depends on that diagram alone, and not on the one it is compared with. One sweep over the steps of all the
diagrams therefore gives the area for every pair, and updates a whole row of the result at a time.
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
# This limits bars times directions in the cache of sorted projections, where each takes 24 bytes.
_MAX_KEPT = 20_000_000


def sliced_wasserstein(
    a: Sequence[Points], b: Sequence[Points] | None = None, *, directions: int = DIRECTIONS
) -> Tensor:
    """Compute the sliced Wasserstein distances between persistence diagrams (Carriere et al., 2017).

    To compare two diagrams, each first gains the other's points projected on the diagonal. Both are then
    projected on the lines at the angles `-pi/2 + j * pi / directions`. The distance is the mean, over those
    lines, of the L1 distance between the sorted projections.

    Args:
        a: A list of diagrams, each an (n, 2) array of finite bars. Their lengths may differ.
        b: A second list of diagrams. By default, `a` is compared with itself.
        directions: The number of lines. More lines are more precise, and take longer.

    Returns:
        A float64 tensor of the shape (len(a), len(b)).

    Example:
        >>> diagrams = [[[0, 1]], [[0, 1], [1, 3]]]
        >>> sliced_wasserstein(diagrams).round(decimals=2).tolist()
        [[0.0, 0.9], [0.9, 0.0]]
    """
    first = Slices(a, directions, name="a")
    return torch.from_numpy(first.distances(first if b is None else Slices(b, directions, name="b")))


def sliced_wasserstein_kernel(
    a: Sequence[Points], b: Sequence[Points] | None = None, *, sigma: float, directions: int = DIRECTIONS
) -> Tensor:
    """Compute the kernel `exp(-sliced_wasserstein(a, b) / (2 * sigma^2))` of Carriere et al. (2017).

    Args:
        a: A list of diagrams, each an (n, 2) array of finite bars. Their lengths may differ.
        b: A second list of diagrams. By default, `a` is compared with itself.
        sigma: The kernel's positive bandwidth.
        directions: The number of lines on which the diagrams are projected.

    Returns:
        A float64 tensor of the shape (len(a), len(b)).

    Example:
        >>> diagrams = [[[0, 1]], [[0, 1], [1, 3]]]
        >>> sliced_wasserstein_kernel(diagrams, sigma=1.0).round(decimals=2).tolist()
        [[1.0, 0.64], [0.64, 1.0]]
    """
    check_positive("sigma", sigma)
    return torch.exp(-sliced_wasserstein(a, b, directions=directions) / (2 * sigma**2))


class Slices:
    """A list of diagrams, prepared for projection on each direction.

    With `keep`, the sorted projections are cached for later comparisons, unless they would take too much
    memory. `name` is what error messages call the list.
    """

    def __init__(
        self, diagrams: Sequence[Points], directions: int = DIRECTIONS, *, keep: bool = False, name: str = "a"
    ) -> None:
        if not isinstance(directions, int | np.integer) or directions < 1:
            raise ToposentryError(f"directions is {directions}; give a whole number from 1 up")
        checked = [_as_diagram(diagram, f"{name}[{number}]") for number, diagram in enumerate(diagrams)]
        bars = np.concatenate([np.empty((0, 2)), *checked])
        self.count, self.directions = len(checked), int(directions)
        on_diagonal = bars.mean(axis=1).repeat(2).reshape(-1, 2)
        self._births, self._deaths = np.concatenate([bars, on_diagonal]).T.copy()
        owners = np.repeat(np.arange(self.count, dtype=np.uint32), [len(diagram) for diagram in checked])
        # A step's code is twice the index of its diagram, plus 1 if it steps down.
        self._codes = np.concatenate([2 * owners, 2 * owners + 1])
        self._steps = cache(self._sort) if keep and len(bars) * directions <= _MAX_KEPT else self._sort

    def distances(self, other: Slices) -> Floats:
        """Return the sliced Wasserstein distances, in a matrix of the shape (self.count, other.count)."""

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

        areas = np.sum(map_in_threads(sweep, self.directions), axis=0)
        total: Floats = np.maximum(areas, 0) / self.directions
        if other is self:
            np.fill_diagonal(total, 0)
        return total

    def _sort(self, direction: int) -> tuple[Floats, Integers]:
        """Return the sorted positions of all steps along one direction, and the code of each step."""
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
    """Add each step's contribution to `areas`, which has a cell for every pair of diagrams.

    `before[step]` is the number of the other diagrams' steps that come earlier on the line. By summation by
    parts, the area under |f - g| is the sum, over steps, of minus the step's position times the jump of |f -
    g| there.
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
