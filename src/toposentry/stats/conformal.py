"""Conformal p-values."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from toposentry.arrays import Floats
from toposentry.errors import ToposentryError

Scores = ArrayLike | torch.Tensor


def as_scores(values: Scores, name: str) -> Floats:
    """`values` as a float64 vector without NaN, which no comparison would ever flag."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    scores = np.asarray(values, dtype=np.float64)
    if scores.ndim != 1:
        raise ToposentryError(f"{name} has shape {scores.shape}; give a vector, one score an image")
    if np.isnan(scores).any():
        raise ToposentryError(f"{name} holds NaN; remove those entries")
    return scores


def conformal_p_values(scores: Scores, calibration: Scores) -> Floats:
    """For each of the (m,) `scores`, (1 + clean scores at least as high) / (1 + n).

    A score exchangeable with the (n,) `calibration` has P(p <= a) <= a for every a (Vovk et al., 2005).
    """
    clean = np.sort(as_scores(calibration, "calibration"))
    below = np.searchsorted(clean, as_scores(scores, "scores"), side="left")
    return (1 + len(clean) - below) / (1 + len(clean))
