"""Bringing the content of an older `.sentry` file up to the current format, in memory."""

from typing import Any

import numpy as np

from toposentry.arrays import Arrays
from toposentry.detectors.default import DefaultDetector
from toposentry.sentry.clean_set import are_too_many
from toposentry.stats.extremes import FittedTail, outlier_limit
from toposentry.stats.tail import FITTED_BOUNDS


def from_version_1(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Version 1 did not screen its clean images, and trusted each one that came twice.

    Its calibration scores are enough to find the outliers now, and to limit that trust to ordinary scores.
    """
    preprocess = header["model"]["preprocess"]
    preprocess["library"] = "transformers" if preprocess.pop("floors_offset") else "torchvision"
    if header["detector"] != "default":
        return header, arrays
    scores = arrays["calibration"].copy()
    limit, tail = outlier_limit(scores[0]), FittedTail.of(scores[0])
    trusted_up_to = min(limit, np.inf if tail is None else tail.threshold(FITTED_BOUNDS[0]))
    header["policy"] |= {
        "has_light_tail": True,
        "reading_margins": DefaultDetector.reading_margins,
        "trusted_up_to": trusted_up_to if np.isfinite(trusted_up_to) else None,
    }
    # Outliers take the highest other score, so that the file supports the same alphas as before. Many of them
    # may be a second kind of clean image, which only a new fit can tell.
    if not are_too_many(int((scores[0] > limit).sum()), scores.shape[1]):
        scores[0] = np.minimum(scores[0], scores[0, scores[0] <= limit].max())
    return header, {**arrays, "calibration": scores}
