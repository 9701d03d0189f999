"""Estimates the prediction that an attacked image had before the attack, from the logits of its views.

A view is a harmless variation of the image, such as a crop. It undoes only part of an attack, so it often
still gets the attacker's class. But it moves the logits back in the right direction, and going further in
that direction finds the original class.
"""

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Integers, Mask

# About this share of an attack's effect on the logits is still there in the views.
_SURVIVING_SHARE = 0.5
# A model may rule a class out with minus infinity.
_MIN_LOGIT = -1e4


def earlier_class(logits: Tensor) -> Tensor:
    """Return the likeliest other class than the predicted one, from (N, passes, classes) `logits`."""
    logits = logits.detach().clamp(min=_MIN_LOGIT)
    return _undone(logits).scatter(1, logits[:, 0].argmax(dim=1, keepdim=True), -torch.inf).argmax(dim=1)


def earlier_labels(logits: Tensor) -> Tensor:
    """Return a mask of the labels that were on, from a multi-label model's (N, passes, labels) `logits`.

    At least one label differs from the prediction. If none crosses its threshold, the nearest one is taken.
    """
    is_on, undone = logits[:, 0] >= 0, _undone(logits.detach())
    nearest = torch.where(is_on, undone, -undone).argmin(dim=1, keepdim=True)
    return (undone >= 0).scatter(1, nearest, ~is_on.gather(1, nearest))


def with_answers(recovered: Array | None, answers: Integers, rows: Mask, is_on: Mask | None) -> Array | None:
    """Return `recovered` with other `answers` in the chosen `rows`.

    For a multi-label model, `is_on` is the mask of the predicted labels, and an answer is the label to
    switch.
    """
    if recovered is None:
        return None
    if is_on is None:
        return np.where(rows, answers, recovered)
    return np.where(rows[:, None], is_on ^ (np.arange(is_on.shape[1]) == answers[:, None]), recovered)


def _undone(logits: Tensor) -> Tensor:
    return logits[:, 1:].mean(dim=1) - _SURVIVING_SHARE * logits[:, 0]
