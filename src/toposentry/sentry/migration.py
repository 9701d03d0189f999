"""Bringing the content of an older `.sentry` file up to the current format, in memory."""

from typing import Any

import numpy as np

from toposentry.arrays import Arrays
from toposentry.sentry.clean_set import are_too_many
from toposentry.stats.extremes import FittedTail, outlier_limit
from toposentry.stats.tail import FITTED_BOUNDS

# The evidence of version 1, in the order of its saved means and spreads.
_EVIDENCE = "view_insertion", "prediction_change", "confidence_drop", "second_opinion", "novelty", "stability"
_ALTERED_SIGNS = {"view_insertion": -1, "novelty": 1, "stability": 1}
_RENAMED_ARRAYS = {"shares": "view_weights"} | {
    name: f"novelty.{name}" for name in ("reference", "axes", "gains")
}


def from_version_1(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Version 1 did not screen its clean images, and trusted each one that came twice.

    Its calibration scores are enough to find the outliers now, and to limit that trust to ordinary scores.
    """
    preprocess = header["model"]["preprocess"]
    preprocess["library"] = "transformers" if preprocess.pop("floors_offset") else "torchvision"
    if header["detector"] != "default":
        return header, arrays
    header["settings"], arrays = _as_list_of_evidence(header["settings"], arrays)
    scores = arrays["calibration"].copy()
    limit, tail = outlier_limit(scores[0]), FittedTail.of(scores[0])
    trusted_up_to = min(limit, np.inf if tail is None else tail.threshold(FITTED_BOUNDS[0]))
    header["policy"] |= {
        "has_light_tail": True,
        "reading_margins": (2.0, 2.0),
        "trusted_up_to": trusted_up_to if np.isfinite(trusted_up_to) else None,
    }
    # Outliers take the highest other score, so that the file supports the same alphas as before. Many of them
    # may be a second kind of clean image, which only a new fit can tell.
    if not are_too_many(int((scores[0] > limit).sum()), scores.shape[1]):
        scores[0] = np.minimum(scores[0], scores[0, scores[0] <= limit].max())
    return header, {**arrays, "calibration": scores}


def _as_list_of_evidence(settings: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Version 1 had a fixed set of evidence, and kept what all the kinds had learnt side by side."""
    kinds = {
        name: {"weight": settings["weights"].get(name, 0.0), "altered_sign": _ALTERED_SIGNS.get(name, 0)}
        for name in _EVIDENCE
        if name != "second_opinion" or "detector.opinion.signs" in arrays
    }
    renamed = {f"detector.{old}": f"detector.{new}" for old, new in _RENAMED_ARRAYS.items()}
    arrays = {
        renamed.get(name, name.replace(".opinion.", ".second_opinion.")): arrays[name] for name in arrays
    }
    return {"views": settings["views"], "evidence": kinds}, arrays
