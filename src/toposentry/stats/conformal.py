"""Conformal p-values."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from toposentry.arrays import Floats
from toposentry.errors import ToposentryError

ScoreValues = ArrayLike | torch.Tensor


def as_scores(values: ScoreValues, name: str) -> Floats:
    """`values` as a float64 vector without NaN, which no comparison would ever flag."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    scores = np.asarray(values, dtype=np.float64)
    if scores.ndim != 1:
        raise ToposentryError(f"{name} has shape {scores.shape}; give a vector, one score an image")
    if np.isnan(scores).any():
        raise ToposentryError(f"{name} holds NaN; remove those entries")
    return scores


def conformal_p_values(scores: ScoreValues, calibration: ScoreValues) -> Floats:
    """For each of the (m,) `scores`, (1 + clean scores at least as high) / (1 + n).

    A score exchangeable with the (n,) `calibration` has P(p <= a) <= a for every a (Vovk et al., 2005).
    """
    clean = np.sort(as_scores(calibration, "calibration"))
    below = np.searchsorted(clean, as_scores(scores, "scores"), side="left")
    return (1 + len(clean) - below) / (1 + len(clean))


def simes(p_values: Floats, weights: Floats) -> Floats:
    """One p-value for each row of the (batches, m) `p_values`, whose columns have the (m,) `weights`.

    It is the least ratio of a p-value to the weighted share of the row that is as low (Simes, 1986). It holds
    for independent p-values, and for positively dependent ones such as those of near copies (Sarkar, 1998).
    """
    order = np.argsort(p_values, axis=1)
    shares = np.cumsum(weights[order], axis=1) / weights.sum()
    combined: Floats = (np.take_along_axis(p_values, order, axis=1) / shares).min(axis=1, initial=1)
    return combined
