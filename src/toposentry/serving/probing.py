"""Raises the alarm `probing` when a stream holds the queries of an attack that lacks the model's gradients.

Such an attack sends many near copies of one picture. So do a burst, a video and a popular picture, but their
copies differ in one of four harmless ways:

- The differences follow the picture. A shift, a codec or a tint changes edges more than flat areas, and
  brightness more than colour.
- The differences are the same in every pixel, as in a fade.
- The differences are a sensor's noise. That is fresh in every frame, so all the copies are equally far apart.
- The differences stay in one place, as a clock or a caption does.

Here a picture is a group of near copies. Each new copy is compared with the last few of its picture. It
raises that picture's evidence if none of these explains the differences, and lowers it otherwise.
"""

import numpy as np
from scipy.spatial.distance import squareform

from toposentry.arrays import Array, Arrays, Floats, Integers
from toposentry.sentry.traces import SUMS_PER_TILE, TILES, Trace

WINDOW = 100_000
# The evidence reaches 1 after this many suspicious copies in a row.
_COPIES_TO_RING = 17
# A harmless copy cancels this many suspicious ones.
_HARMLESS_WEIGHT = 2
# A new image is compared with at most this many earlier copies, and is not judged with fewer than the second.
_MAX_COPIES, _MIN_COPIES = 5, 2
# Near copies differ in at most this many bits of their codes. Of those images, this many of the latest are
# looked at, and as many of those with the nearest codes.
_MAX_BITS, _MAX_CANDIDATES = 12, 256
# Near copies differ by at most this root mean square in levels. They differ by at most this multiple of the
# nearest one's distance, and by at most this many levels more.
_MAX_DISTANCE, _MAX_RELATIVE_DISTANCE, _MAX_FURTHER = 24.0, 10.0, 12.0
# Above this value of `_following`, the differences follow the picture.
_MAX_FOLLOWING = 0.15
# These are shares of the differences' energy that is in colour. Channels that change independently give the
# first. The second counts neither for nor against an attack.
_INDEPENDENT_COLOUR, _NEUTRAL_COLOUR = 2 / 3, 0.47
# Below this share, the differences count as grey.
_MIN_COLOUR = 0.01
# If this share of the tiles is untouched in one copy but not in all, the copies hold no sensor's noise.
_MIN_UNTOUCHED = 0.15
# `_MAX_FOLLOWING` rises by this if a colour image has such untouched tiles. Small grey video has them too.
_PATCHY_ALLOWANCE = 0.2
# It rises by the first number instead if a change of this many tiles, by this many levels, was undone.
_UNDONE_ALLOWANCE, _MIN_UNDONE_TILES, _MIN_UNDONE_LEVELS = 0.35, 2, 3
# A change of brightness alone leaves at most this share of the differences' energy unexplained.
_MAX_FADE_RESIDUAL = 0.05
# Under a sensor's noise, the largest distance between copies is at most this multiple of the smallest.
_MAX_NOISE_RATIO = 1.42
# Differences stay in one place if they touch at most this share of the tiles, and each one touches at least
# the second share of those.
_MAX_PLACE, _MIN_OVERLAP = 0.5, 0.55
# This pulls a slope towards 0 if it rests on a few tiles of similar texture.
_SHRINKAGE = 10.0
_BLOCK, _TINY = 1_000, 1e-12
# `evidence` is that of the image's picture: first among all senders, and then from this sender alone.
_ROW = np.dtype(
    [("code", "<u8"), ("sender", "<u8"), ("evidence", "<i4", 2), ("sums", "<i2", (SUMS_PER_TILE, TILES))]
)


class ProbingAlarm:
    """Remembers the traces of at least the last `WINDOW` distinct images, in about 41 MB at most.

    Traces are kept in blocks. A full block never changes, so it needs to be saved only once.
    """

    def __init__(self) -> None:
        self._blocks, self._first, self._count = list[Array](), 0, 0
        self._codes = np.zeros(0, np.uint64)

    def count(self, trace: Trace, sender: int = 0, *, can_ring: bool = True) -> float:
        """Add an image, and return the evidence that it and its earlier near copies are queries.

        At 1 or more the alarm rings, and that evidence is reset. If the caller has another alarm to report
        for this image, `can_ring` is False, and the evidence is kept for the next copy.

        With the code of a `sender`, that sender's copies are also judged by themselves, so that other
        people's copies of the picture do not hide them.
        """
        rows = self._rows(_candidates(self._codes[: self._count - self._first], trace.code))
        differences = (rows["sums"] - trace.sums) / np.float32(trace.scale)
        distances = np.sqrt(np.square(differences).mean(axis=(1, 2)))
        is_own = (rows["sender"] == sender) & bool(sender)
        evidence = np.zeros(2, np.int32)
        for kind, is_eligible in enumerate((np.ones_like(is_own), is_own)):
            nearest = distances[is_eligible].min(initial=np.inf)
            if nearest == 0:
                return 0.0
            limit = min(_MAX_DISTANCE, _MAX_RELATIVE_DISTANCE * nearest, nearest + _MAX_FURTHER)
            if len(copies := np.flatnonzero(is_eligible & (distances <= limit))[-_MAX_COPIES:]):
                change = 0
                if len(copies) >= _MIN_COPIES:
                    change = -_HARMLESS_WEIGHT if _is_harmless(differences[copies], trace) else 1
                evidence[kind] = max(0, rows["evidence"][copies[-1], kind] + change)
        level = float(evidence.max()) / _COPIES_TO_RING
        self._append((trace.code, sender, evidence * (level < 1 or not can_ring), trace.sums))
        return level

    def _rows(self, places: Integers) -> Array:
        """Return the rows at these rising `places` in the window."""
        blocks, starts = np.unique(places // _BLOCK, return_index=True)
        parts = np.split(places % _BLOCK, starts[1:])
        found = [self._blocks[block][part] for block, part in zip(blocks, parts, strict=False)]
        return np.concatenate([np.zeros(0, _ROW), *found], dtype=_ROW)

    def _append(self, row: tuple[int, int, Array, Array]) -> None:
        if (place := self._count % _BLOCK) == 0:
            if self._count - self._first > WINDOW:
                self._blocks, self._first = self._blocks[1:], self._first + _BLOCK
            self._set_blocks([*self._blocks, np.zeros(_BLOCK, _ROW)])
        self._blocks[-1][place] = row
        self._codes[self._count - self._first] = row[0]
        self._count += 1

    def _set_blocks(self, blocks: list[Array]) -> None:
        self._blocks = blocks
        self._codes = np.concatenate([self._codes[:0], *(block["code"] for block in blocks)])

    def state(self) -> Arrays:
        """Return each block's bytes under the number of its first image. Full blocks are read-only views."""
        state = {}
        for first, block in zip(range(self._first, self._count, _BLOCK), self._blocks, strict=True):
            is_full = self._count - first >= _BLOCK
            state[str(first)] = (block if is_full else block[: self._count - first].copy()).view(np.uint8)
            state[str(first)].flags.writeable = not is_full
        return state

    def restore(self, state: Arrays) -> None:
        """Continue from a saved `state`. Traces that were made under another key match no new image."""
        firsts = sorted(map(int, state))
        blocks = [np.ascontiguousarray(state[str(first)]).view(_ROW) for first in firsts]
        self._first = firsts[0] if firsts else 0
        self._count = self._first + sum(map(len, blocks))
        if firsts != list(range(self._first, self._count, _BLOCK)) or self._first % _BLOCK:
            raise ValueError("a block of traces is missing")
        self._set_blocks([np.concatenate([block, np.zeros(_BLOCK - len(block), _ROW)]) for block in blocks])


def _candidates(codes: Array, code: int) -> Integers:
    """Return the rising places of the `codes` whose images could be near copies of the one with `code`.

    Thousands of unrelated images can have similar codes, so the latest alone could miss an older copy.
    """
    bits = np.bitwise_count(codes ^ code)
    similar = np.flatnonzero(bits <= _MAX_BITS)
    nearest = similar[::-1][np.argsort(bits[similar[::-1]], kind="stable")[:_MAX_CANDIDATES]]
    return np.union1d(similar[-_MAX_CANDIDATES:], nearest)


def _is_harmless(differences: Floats, trace: Trace) -> bool:
    """Return whether a camera or a codec explains an image's (copies, 3, tiles) `differences` from copies."""
    is_changed = differences.any(axis=1)
    place, least_changed = is_changed.any(axis=0).mean(), is_changed.mean(axis=1).min()
    if place <= _MAX_PLACE and least_changed >= _MIN_OVERLAP * place:
        return True
    residuals = _without(trace.brightening, differences)
    if np.square(residuals).sum() <= _MAX_FADE_RESIDUAL * np.square(differences).sum():
        return True
    is_patchy = place - least_changed >= _MIN_UNTOUCHED
    if not is_patchy and _is_noise(differences):
        return True
    # Differences that are the same in all channels are judged as those of a grey image.
    has_colour = differences.var(axis=1).mean() > _MIN_COLOUR * np.square(differences).mean()
    tint = trace.tint if has_colour else None
    allowance = (
        _UNDONE_ALLOWANCE if _is_undone(differences) else _PATCHY_ALLOWANCE * (is_patchy and tint is not None)
    )
    return bool(_following(differences, trace.textures, tint) > _MAX_FOLLOWING + allowance)


def _following(differences: Floats, textures: Floats, tint: Floats | None) -> float:
    """Return how closely the differences follow the picture. It is about 0 or less if they ignore it.

    This is the slope of their energy against the tiles' texture, on logarithmic scales. In a colour image,
    any tint is removed first. The result is then lower if the channels change independently, and higher if
    they change together.
    """
    changes = differences.any(axis=1).sum(axis=0)
    if tint is not None:
        differences = _without(tint, differences)
    squares = np.square(differences).mean(axis=1) + _TINY
    # Only the tiles that changed count, because a search may favour some part of the picture.
    energies, textures = squares.sum(axis=0)[changes > 0] / changes[changes > 0], textures[changes > 0]
    textures = np.log1p(textures) - np.log1p(textures).mean()
    slope = textures @ np.log(energies + 0.1 * energies.mean()) / (textures @ textures + _SHRINKAGE)
    colour = min(differences.var(axis=1).mean() / squares.mean(), _INDEPENDENT_COLOUR)
    return float(slope if tint is None else slope - colour + _NEUTRAL_COLOUR)


def _without(pattern: Floats, differences: Floats) -> Floats:
    """Subtract from each row of tiles in `differences` the multiple of `pattern` that fits it best."""
    weights = np.vecdot(differences, pattern) / (np.vecdot(pattern, pattern) + _TINY)
    rest: Floats = differences - weights[..., None] * pattern
    return rest


def _is_undone(differences: Floats) -> bool:
    """Return whether a clear change to some tiles was undone exactly, as a search undoes a failed try."""
    was_the_same = np.logical_or.accumulate(~differences.any(axis=1))
    is_clear = np.square(differences).mean(axis=1) >= _MIN_UNDONE_LEVELS**2
    return bool((was_the_same & is_clear).any(axis=0).sum() >= _MIN_UNDONE_TILES)


def _is_noise(differences: Floats) -> bool:
    """Return whether the image and its copies are all about equally far apart.

    The distance is the mean square root over the tiles, which a small moving object hardly changes.
    """
    points = np.concatenate([differences, np.zeros_like(differences[:1])])
    distances = squareform(np.sqrt(np.abs(points[:, None] - points)).mean(axis=(2, 3))) ** 2
    return bool(distances.max() <= _MAX_NOISE_RATIO * distances.min())
