"""Converts the content of an older `.sentry` file to the current format, in memory."""

from typing import Any

import numpy as np

from toposentry.arrays import Arrays
from toposentry.sentry.clean_set import are_too_many
from toposentry.stats.extremes import FittedTail, outlier_limit
from toposentry.stats.tail import FITTED_BOUNDS

# These are the kinds of evidence in version 1, in the order of its saved means and standard deviations.
_EVIDENCE = "view_insertion", "prediction_change", "confidence_drop", "second_opinion", "novelty", "stability"
_ALTERED_SIGNS = {"view_insertion": -1, "novelty": 1, "stability": 1}
_NOVELTY_ARRAYS = "reference", "axes", "gains"


def from_version_1(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Return the header and the arrays of a version 1 file in the current format.

    Version 1 did not screen its clean images for outliers, and its scans never flagged an image that came
    twice among them. The saved scores of the clean images are enough to find the outliers now, and to limit
    that exemption to images with ordinary scores.
    """
    preprocess = header["model"]["preprocess"]
    preprocess["library"] = "transformers" if preprocess.pop("floors_offset") else "torchvision"
    if header["detector"] != "default":
        return header, arrays
    header["settings"], arrays = _as_list_of_evidence(header["settings"], arrays)
    header["reference_size"] = len(arrays["detector.novelty.reference"])
    scores = arrays["calibration"].copy()
    limit, tail = outlier_limit(scores[0]), FittedTail.of(scores[0])
    trusted_up_to = min(limit, np.inf if tail is None else tail.threshold(FITTED_BOUNDS[0]))
    header["policy"] |= {
        "has_light_tail": True,
        "reading_margins": (2.0, 2.0),
        "trusted_up_to": trusted_up_to if np.isfinite(trusted_up_to) else None,
    }
    # Outliers are lowered to the highest other score, and not removed, so that the file supports the same
    # alphas as before. If there are many they stay, as they may be a second kind of clean image.
    if not are_too_many(int((scores[0] > limit).sum()), scores.shape[1]):
        scores[0] = np.minimum(scores[0], scores[0, scores[0] <= limit].max())
    return header, {**arrays, "calibration": scores}


def _as_list_of_evidence(settings: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Regroup the default detector's state by kind of evidence. Version 1 kept it in one flat set."""
    kinds = {
        name: {"weight": settings["weights"].get(name, 0.0), "altered_sign": _ALTERED_SIGNS.get(name, 0)}
        for name in _EVIDENCE
        if name != "second_opinion" or "detector.opinion.signs" in arrays
    }
    names = {name: name.replace(".opinion.", ".second_opinion.") for name in arrays}
    names |= {f"detector.{name}": f"detector.novelty.{name}" for name in _NOVELTY_ARRAYS}
    names["detector.shares"] = "detector.view_weights"
    regrouped = {"views": settings["views"], "evidence": kinds, "protected": [], "flags_rescaled": True}
    regrouped |= {"own_tests": {}, "allowance": None, "gate": None}
    return regrouped, {names[old]: arrays[old] for old in arrays}
