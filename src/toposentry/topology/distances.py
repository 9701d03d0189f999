"""Point clouds, and their squared distances at the speed of a matrix product."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from toposentry.arrays import Floats
from toposentry.compute.compiling import compiled
from toposentry.compute.products import inner_products
from toposentry.errors import ToposentryError

Points = ArrayLike | Tensor
_COLUMNS_AT_ONCE = 144
_TILE = 48
_VALUES_AT_ONCE = 1 << 24
_POINTS = "(n, d), one point a row"


def as_cloud(points: Points, name: str = "points") -> Tensor:
    """Return `points` as a finite (n, d) tensor. `name` is what error messages call them.

    float32 and float64 are kept. Half precision becomes float32, and integers become float64.
    """
    cloud = points if isinstance(points, Tensor) else torch.from_numpy(as_reals(points, name, _POINTS).copy())
    if cloud.ndim != 2 or cloud.shape[1] == 0:
        raise ToposentryError(f"{name} has shape {tuple(cloud.shape)}; give {_POINTS}")
    if cloud.dtype != torch.float64:
        # Apple's GPUs lack float64, so their integer tensors move to the CPU.
        is_integer = not cloud.is_floating_point()
        cloud = (cloud.cpu() if cloud.is_mps else cloud).double() if is_integer else cloud.float()
    if not (np.isfinite(to_numpy(cloud)).all() if cloud.is_cpu else cloud.isfinite().all()):
        raise ToposentryError(f"{name} holds NaN or infinity; remove those rows")
    return cloud


def as_reals(values: Points, name: str, form: str) -> Floats:
    """Return `values` as a contiguous float32 or float64 array, which may share memory with the input.

    An error message calls the values `name`, and asks for them in the given `form`.
    """
    if isinstance(values, Tensor):
        values = to_numpy(values.float() if values.dtype == torch.bfloat16 else values)
    try:
        array = np.asarray(values)
        is_narrow = array.dtype.kind == "f" and array.itemsize <= 4
        return array.astype(np.float32 if is_narrow else np.float64, "C", casting="same_kind", copy=False)
    except (TypeError, ValueError) as error:
        raise ToposentryError(f"{name} is not an array of real numbers; give {form}") from error


def as_queries(queries: Points, cloud: Tensor) -> Tensor:
    """Return `queries` as (m, d) points with the dimension, dtype and device of `cloud`."""
    rows = as_cloud(queries, "queries").detach().to(cloud)
    if rows.shape[1] != cloud.shape[1]:
        raise ToposentryError(
            f"queries have {rows.shape[1]} columns and the cloud has {cloud.shape[1]}; "
            "give points of the same space, one a row"
        )
    return rows


def to_numpy(tensor: Tensor) -> Floats:
    """Return `tensor` as a contiguous NumPy array, detached and on the CPU."""
    return tensor.detach().contiguous().cpu().numpy()


class Distances:
    """Computes squared distances to a fixed, non-empty cloud.

    The expansion `|x - y|^2 = |x|^2 + |y|^2 - 2 x.y` is fast, but loses close pairs to cancellation. Centring
    the cloud keeps the norms small. Pairs whose distance is still tiny compared with their norms are computed
    again from their coordinates.
    """

    def __init__(self, cloud: Tensor) -> None:
        cloud = cloud.detach()
        self._cloud = cloud
        self._centre = cloud.mean(dim=0)
        self._centred = cloud - self._centre
        self._norms = _squared_norms(self._centred)

    @cached_property
    def points(self) -> Floats:
        """The (n, d) cloud as a NumPy array."""
        return to_numpy(self._cloud)

    def on_device(self) -> Tensor:
        """Return the cloud's own (n, n) squared distances, computed and left on the cloud's device."""
        norms = torch.from_numpy(self._norms).to(self._cloud.device)
        both = norms[:, None] + norms
        matrix = inner_products(self._centred, self._centred).mul_(-2).add_(both)
        close = torch.nonzero(matrix <= both.mul_(torch.finfo(matrix.dtype).eps ** 0.5))
        for pairs in close.split(max(1, _VALUES_AT_ONCE // self._cloud.shape[1])):
            rows, columns = pairs.T
            matrix[rows, columns] = (self._cloud[rows] - self._cloud[columns]).square().sum(dim=1)
        return torch.minimum(matrix, matrix.T)

    def squared(self, queries: Tensor) -> Floats:
        """Return the (m, n) squared distances from (m, d) `queries` of the cloud's dtype and device."""
        centred = queries.detach() - self._centre
        return self._block(to_numpy(queries), centred, _squared_norms(centred), slice(None))

    def pairwise(self) -> Floats:
        """Return the cloud's own (n, n) squared distances as an exactly symmetric NumPy array.

        On the CPU, only the upper triangle is computed.
        """
        if not self._cloud.is_cpu:
            return to_numpy(self.on_device())
        count = len(self.points)
        matrix = np.empty((count, count), self.points.dtype)
        for start in range(0, count, _COLUMNS_AT_ONCE):
            rows, columns = slice(start + _COLUMNS_AT_ONCE), slice(start, start + _COLUMNS_AT_ONCE)
            _mirror(self._block(self.points[rows], self._centred[rows], self._norms[rows], columns), matrix)
        return matrix

    def _block(self, queries: Floats, centred: Tensor, norms: Floats, columns: slice) -> Floats:
        matrix = to_numpy(inner_products(centred, self._centred[columns]))
        closeness = np.sqrt(np.finfo(matrix.dtype).eps)
        _products_to_distances(matrix, norms, self._norms[columns], queries, self.points[columns], closeness)
        return matrix


def _squared_norms(centred: Tensor) -> Floats:
    norms = to_numpy(torch.linalg.vector_norm(centred, dim=1).square())
    if not (norms < np.finfo(norms.dtype).max / 4).all():
        raise ToposentryError(f"the squared distances overflow {norms.dtype}; scale the points down")
    return norms


@compiled(fastmath=True)
def squared_distance(first: Floats, second: Floats) -> float:
    """Return the squared distance between two points, summed in float64."""
    total = 0.0
    for axis in range(len(first)):
        total += np.float64(first[axis] - second[axis]) ** 2
    return total


@compiled()
def _products_to_distances(
    matrix: Floats, query_norms: Floats, norms: Floats, queries: Floats, points: Floats, closeness: float
) -> None:
    """Turn a matrix of inner products into squared distances, in place."""
    for query in range(len(queries)):
        row, query_norm = matrix[query], query_norms[query]
        close = 0
        # Counting first keeps this loop free of branches, so that it vectorises.
        for point in range(len(points)):
            both = query_norm + norms[point]
            row[point] = both - (row[point] + row[point])
            close += row[point] <= closeness * both
        point = 0
        while close and point < len(points):
            if row[point] <= closeness * (query_norm + norms[point]):
                row[point] = squared_distance(queries[query], points[point])
                close -= 1
            point += 1


@compiled()
def _mirror(block: Floats, matrix: Floats) -> None:
    """Copy `block`, a run of columns of the upper triangle, into `matrix` and into its mirror image there."""
    stop, width = block.shape
    start = stop - width
    for column in range(width):
        block[start + column + 1 :, column] = block[start + column, column + 1 :]
    for row in range(stop):
        source, target = block[row], matrix[row, start:]
        for column in range(width):
            target[column] = source[column]
    # The transpose goes tile by tile, so that the rows read and the rows written both stay in the cache.
    for first in range(0, start, _TILE):
        tile = block[first : min(first + _TILE, start)]
        for column in range(width):
            target = matrix[start + column, first:]
            for row in range(len(tile)):
                target[row] = tile[row, column]
