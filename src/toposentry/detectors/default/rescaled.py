"""Flags a picture that was hidden in a larger one, and that changes the model's answer.

Such a picture may be an ordinary photograph, so it gets a fixed score far above those of clean images.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from toposentry.arrays import Arrays, Integers, Mask
from toposentry.detectors.default.tally import Tally
from toposentry.images import Frame, aliasing
from toposentry.models import ModelRecipe

# This names both the measurement that marks such a picture, and the reason that it is given.
RESCALED = "rescaled"
_SCORE = 100.0
# The rule is turned off if it applies to more than this fraction of the clean images that a fit keeps.
_MAX_CLEAN_SHARE = 0.005


def find_rescaled(recipe: ModelRecipe, is_protecting: bool, frames: Sequence[Frame], arrays: Arrays) -> Mask:
    """Return a mask of the frames' readings that uncover a hidden picture with another answer."""
    names = [name for frame in frames for name in ("", *frame.other_readings)]
    counts = np.array([len(frame.readings) for frame in frames])
    usual = np.repeat(counts.cumsum() - counts, counts)
    predictions, embeddings = arrays["predictions"][:, 0], arrays["embeddings"][:, 0]
    is_changed = predictions != predictions[usual]
    if recipe.task == "embedding":
        is_changed = np.vecdot(embeddings, embeddings[usual]) < recipe.thresholds[0]
    if is_protecting:
        margins = arrays["margins"][:, 0]
        is_changed = ((margins[usual] >= 0) & (margins < 0)).any(axis=1)
    is_rescaled: Mask = is_changed & [aliasing.NAME in name for name in names]
    return is_rescaled


def is_rare(is_rescaled: Mask, scenes: Integers, rows: Integers) -> bool:
    """Return whether few of the clean images at `rows` share a scene with a reading that `is_rescaled`."""
    return bool(np.isin(scenes[rows], scenes[is_rescaled]).mean() <= _MAX_CLEAN_SHARE)


def flag_rescaled(tally: Tally, is_rescaled: Tensor) -> None:
    """Make the marked readings `attacked`."""
    tally.scores["attacked"] = tally.scores["attacked"].masked_fill(is_rescaled, _SCORE)
    tally.blame("attacked", is_rescaled, RESCALED)
    tally.regions[is_rescaled.numpy()] = np.nan
