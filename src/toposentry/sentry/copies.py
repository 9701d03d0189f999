"""Finds copies and near copies among images, such as a burst of photographs or the frames of a video.

The statistical tests assume independent images. Twenty copies of one unusual photograph are one piece of
evidence and not twenty, so they must be counted once. This module uses four terms:

- An image's *sketch* is its 8 x 8 thumbnail, centred and scaled to unit length.
- The *radius* is the distance between sketches up to which two images are near copies. `fit` chooses it.
- A *group* is a set of images that are connected by chains of near copies (single-linkage clustering).
- A *scene* is the part of a group that has one predicted class. The tests count each scene once.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import batched

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from toposentry.arrays import Floats, Integers, Mask
from toposentry.images.convert import to_unit_range
from toposentry.topology.spanning_tree import spanning_tree

_SIDE = 8
# An image with less contrast than this is flat. Its noise must not be scaled up into a picture.
_MIN_CONTRAST = 2 / 255
_MAX_COMPARED = 50_000
_MIN_OUTLIER_RADIUS, _SCORE_TOLERANCE = 0.05, 0.05
# These are the radii to try, as fractions of the distance between unrelated images. The largest covers
# shifting a photograph by 2% of its side.
_RELATIVE_RADII = 0.25 * 0.8 ** np.arange(16)


def sketch(pixels: Tensor) -> Floats:
    """Return the sketches of (N, C, H, W) images, with shape (N, 64 * C)."""
    small = torch.stack([adaptive_avg_pool2d(to_unit_range(image), _SIDE) for image in pixels]).flatten(1)
    small -= small.mean(dim=1, keepdim=True)
    return (small / (small.square().sum(1, keepdim=True) + _MIN_CONTRAST**2 * small.shape[1]).sqrt()).numpy()


def choose_radius(sketches: Floats) -> float:
    """Choose the radius within which images are near copies, from the sketches of distinct clean images.

    Some images are alike by nature, as digits or a fixed camera's are, and a wide radius would chain them
    into a few huge groups. So this starts from the widest stable radius: one at which the next smaller radius
    would split almost no group. It takes a still wider radius if that merges many images into groups that all
    stay small, as bursts do.
    """
    if len(sketches) < 2:
        return 0.0
    unrelated_distance = float(torch.pdist(torch.from_numpy(sketches[:1_000])).quantile(0.9))
    tree = _SketchTree(sketches[:_MAX_COMPARED])
    radii = (unrelated_distance * _RELATIVE_RADII).tolist()
    sizes = [np.unique(tree.groups(radius), return_counts=True)[1] for radius in radii]
    steps = range(len(radii) - 1)
    stable = next((step for step in steps if len(sizes[step]) >= max(5, 0.995 * len(sizes[step + 1]))), -1)
    for radius, groups in zip(radii[:stable], sizes, strict=False):
        if groups.max() <= 0.025 * groups.sum() and len(groups) <= 0.75 * len(sizes[stable]):
            return float(radius)
    return float(radii[stable])


def find_scenes(
    digests: Sequence[bytes], sketches: Floats, predictions: Sequence[Hashable], radius: float
) -> Integers:
    """Return the number of each image's scene, counting from 0. Equal `digests` mark exact copies.

    Near copies share a scene only if their predictions agree. An attacked image is a near copy of its
    original with another class, and must not hide in that image's scene.
    """
    copies = _number_distinct(digests)
    firsts = np.unique(copies, return_index=True)[1]
    if not radius or len(firsts) < 2:
        return copies
    groups = list[int]()
    for rows in batched(firsts, _MAX_COMPARED, strict=False):
        groups += (len(groups) + _SketchTree(sketches[list(rows)]).groups(radius)).tolist()
    return _number_distinct(zip(groups, (predictions[row] for row in firsts), strict=True))[copies]


def _number_distinct(keys: Iterable[Hashable]) -> Integers:
    """Give equal keys equal numbers, counting from 0 in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], int)


def first_frames(paths: Sequence[str], frames: Sequence[int]) -> Mask:
    """Return a mask of the rows that begin a new file, given each row's path and frame number.

    Testing for frame 0 or for a new path would not do. A frame that could not be scored has no row, and the
    same path may be given twice.
    """
    is_first = [i == 0 or paths[i] != paths[i - 1] or frames[i] <= frames[i - 1] for i in range(len(paths))]
    return np.array(is_first, bool)


@dataclass(frozen=True)
class HarmlessOutliers:
    """Clean images that score high although they are harmless, such as a source's blank forms.

    New scores are compared with those of clean images, so these high scores would let more attacks pass. They
    are kept here instead. A scan does not flag their near copies, and judges all other images without them.

    Attributes:
        sketches: The images' sketches.
        predictions: Their predicted class indices.
        scores: Their scores for `attacked`.
    """

    sketches: Floats
    predictions: Integers
    scores: Floats

    def excuse(self, sketches: Floats, predictions: Integers, scores: Floats, radius: float) -> Mask:
        """Return a mask of the new images that a scan should call clean, although they may score high.

        Such an image is a near copy of an outlier with the same prediction, and it scores no higher than the
        highest outlier, up to rounding.
        """
        is_near = cdist(sketches, self.sketches) <= max(radius, _MIN_OUTLIER_RADIUS)
        is_alike = (is_near & (predictions[:, None] == self.predictions)).any(axis=1)
        excused: Mask = is_alike & (scores <= self.scores.max() + _SCORE_TOLERANCE)
        return excused


def one_per_group(groups: Iterable[Hashable], rows: Iterable[int], digests: Sequence[bytes]) -> list[int]:
    """Return one of the `rows` of each group: the one whose entry in `digests` is lowest.

    The choice does not depend on the order of the images. If the digests are hashes made with the sentry's
    secret key, an attacker cannot predict the choice either.
    """
    chosen: dict[Hashable, int] = {}
    for group, row in zip(groups, rows, strict=True):
        if digests[row] <= digests[chosen.get(group, row)]:
            chosen[group] = row
    return list(chosen.values())


class _SketchTree:
    """The sketches' minimum spanning tree. Cutting its edges above a radius leaves that radius's groups."""

    def __init__(self, sketches: Floats) -> None:
        self._parents = spanning_tree(torch.from_numpy(sketches)).parent_of
        self._lengths = np.linalg.norm(sketches - sketches[self._parents], axis=1)

    def groups(self, radius: float) -> Integers:
        """Return each image's group, as the index of one of its members."""
        roots = np.where(self._lengths <= radius, self._parents, np.arange(len(self._parents)))
        while not np.array_equal(roots, higher := roots[roots]):
            roots = higher
        return roots
