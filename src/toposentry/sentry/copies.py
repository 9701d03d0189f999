"""Copies and near copies, such as bursts and video frames, which are no independent evidence.

An image's sketch is its 8 x 8 thumbnail at unit contrast. Images whose sketches are joined by steps of at
most a radius form a group: a component of the sketches' spanning tree, cut at that length.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from toposentry.arrays import Floats, Integers, Mask
from toposentry.images.convert import to_unit_range
from toposentry.topology.spanning_tree import spanning_tree

_SIDE = 8
# Below this contrast an image is flat, and its noise must not be scaled up into a picture.
_FLAT = 2 / 255
_MAX_COMPARED = 50_000
_MIN_FAMILIAR_RADIUS, _ROUNDING = 0.05, 0.05
# As shares of the distance between unlike images. The first covers a shift by 2% of a photograph's side.
_RADII = 0.25 * 0.8 ** np.arange(16)


def sketch(pixels: Tensor) -> Floats:
    """(N, values), from (N, C, H, W)."""
    small = torch.stack([adaptive_avg_pool2d(to_unit_range(image), _SIDE) for image in pixels]).flatten(1)
    small -= small.mean(dim=1, keepdim=True)
    return (small / (small.square().sum(dim=1, keepdim=True) + _FLAT**2 * small.shape[1]).sqrt()).numpy()


def choose_radius(sketches: Floats) -> float:
    """The widest at which the distinct clean images' groups stand apart, or a wider one that finds bursts.

    Groups stand apart if a smaller radius would split next to none. Bursts are small groups, and many.
    Images that are alike by nature, as digits or a fixed camera's are, run together instead.
    """
    if len(sketches) < 2:
        return 0.0
    unlike = float(torch.pdist(torch.from_numpy(sketches[:1_000])).quantile(0.9))
    tree = _Tree(sketches[:_MAX_COMPARED])
    radii = (unlike * _RADII).tolist()
    sizes = [np.unique(tree.groups(radius), return_counts=True)[1] for radius in radii]
    steps = range(len(radii) - 1)
    gap = next((step for step in steps if len(sizes[step]) >= max(5, 0.995 * len(sizes[step + 1]))), -1)
    for radius, groups in zip(radii[:gap], sizes, strict=False):
        if groups.max() <= 0.025 * groups.sum() and len(groups) <= 0.75 * len(sizes[gap]):
            return float(radius)
    return float(radii[gap])


def find_scenes(
    digests: Sequence[bytes], sketches: Floats, predictions: Sequence[Hashable], radius: float
) -> Integers:
    """Number each image's scene, from 0 up. Equal `digests` mark exact copies.

    Near copies are of one scene only if their predictions agree: an attack makes a near copy of another
    class.
    """
    copies = _numbered(digests)
    firsts = np.unique(copies, return_index=True)[1]
    if not radius or len(firsts) < 2:
        return copies
    groups = np.concatenate(
        [
            start + _Tree(sketches[firsts[start : start + _MAX_COMPARED]]).groups(radius)
            for start in range(0, len(firsts), _MAX_COMPARED)
        ]
    )
    return _numbered(list(zip(groups.tolist(), (predictions[row] for row in firsts), strict=True)))[copies]


def _numbered(keys: Sequence[Hashable]) -> Integers:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


def first_frames(paths: Sequence[str], frames: Sequence[int]) -> Mask:
    """Which rows begin a file. A name may come twice, and a frame that could not be scored has no row."""
    is_further = [
        row > 0 and paths[row] == paths[row - 1] and frames[row] > frames[row - 1]
        for row in range(len(paths))
    ]
    return ~np.array(is_further, bool)


@dataclass(frozen=True)
class HarmlessOutliers:
    """Clean images that score high although they are harmless, such as a source's blank forms.

    In the calibration they would raise the threshold for every image. They are kept apart instead, and excuse
    only their own near copies: those with one of their `predictions` and a score of at most their highest.
    """

    sketches: Floats
    predictions: Integers
    scores: Floats

    def excuse(self, sketches: Floats, predictions: Integers, scores: Floats, radius: float) -> Mask:
        is_near = cdist(sketches, self.sketches) <= max(radius, _MIN_FAMILIAR_RADIUS)
        is_alike = (is_near & (predictions[:, None] == self.predictions)).any(axis=1)
        excused: Mask = is_alike & (scores <= self.scores.max() + _ROUNDING)
        return excused


def lowest_of_each(groups: Iterable[Hashable], rows: Iterable[int], ranks: Sequence[bytes]) -> list[int]:
    """For each group, the one of its `rows` with the lowest rank. An attacker cannot pick a keyed digest."""
    chosen: dict[Hashable, int] = {}
    for group, row in zip(groups, rows, strict=True):
        if ranks[row] <= ranks[chosen.get(group, row)]:
            chosen[group] = row
    return list(chosen.values())


class _Tree:
    def __init__(self, sketches: Floats) -> None:
        self._parents = spanning_tree(torch.from_numpy(sketches)).parent_of
        self._lengths = np.linalg.norm(sketches - sketches[self._parents], axis=1)

    def groups(self, radius: float) -> Integers:
        """For each point, the root of its component."""
        roots = np.where(self._lengths <= radius, self._parents, np.arange(len(self._parents)))
        while not np.array_equal(roots, higher := roots[roots]):
            roots = higher
        return roots
