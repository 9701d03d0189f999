"""Conformal p-values, which rank a score among the scores of clean images."""

import numpy as np
import torch
from numpy.typing import ArrayLike

from toposentry.arrays import Floats
from toposentry.errors import ToposentryError

ScoreValues = ArrayLike | torch.Tensor


def as_scores(values: ScoreValues, name: str) -> Floats:
    """Return `values` as a float64 vector. NaN is refused, because it would never exceed a threshold."""
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu().double().numpy()
    scores = np.asarray(values, dtype=np.float64)
    if scores.ndim != 1:
        raise ToposentryError(f"{name} has shape {scores.shape}; give a vector, one score an image")
    if np.isnan(scores).any():
        raise ToposentryError(f"{name} holds NaN; remove those entries")
    return scores


def conformal_p_values(scores: ScoreValues, calibration: ScoreValues) -> Floats:
    """Turn scores into p-values by ranking each among the scores of clean images.

    The p-value is `(1 + number of clean scores at least as high) / (1 + n)`. If a score is exchangeable with
    the clean ones, then P(p <= a) <= a for every a (Vovk et al., 2005).

    Args:
        scores: The (m,) scores to test. Higher means more suspicious.
        calibration: The (n,) scores of clean images.

    Returns:
        The (m,) p-values. None is below 1 / (1 + n).

    Example:
        >>> conformal_p_values([0.0, 2.5, 9.0], calibration=[1.0, 2.0, 3.0]).tolist()
        [1.0, 0.5, 0.25]
    """
    clean = np.sort(as_scores(calibration, "calibration"))
    below = np.searchsorted(clean, as_scores(scores, "scores"), side="left")
    return (1 + len(clean) - below) / (1 + len(clean))


def simes(p_values: Floats, weights: Floats) -> Floats:
    """Combine each row of the (batches, m) `p_values` into one p-value. The columns have the (m,) `weights`.

    Each p-value is divided by the weighted share of its row that is at least as low, and the smallest ratio
    is the result (Simes, 1986). That is valid for independent p-values, and also for positively dependent
    ones such as those of near copies (Sarkar, 1998).
    """
    order = np.argsort(p_values, axis=1)
    shares = np.cumsum(weights[order], axis=1) / weights.sum()
    combined: Floats = (np.take_along_axis(p_values, order, axis=1) / shares).min(axis=1, initial=1)
    return combined
