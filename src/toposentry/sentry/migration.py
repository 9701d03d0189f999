"""Bringing the content of an older `.sentry` file up to the current format, in memory."""

from typing import Any

import numpy as np

from toposentry.arrays import Arrays
from toposentry.detectors.default import DefaultDetector
from toposentry.stats.extremes import outlier_limit


def from_version_1(header: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """Version 1 did not screen its clean images, and trusted each one that came twice.

    Its calibration scores are enough to find the outliers now, and to limit that trust to ordinary scores.
    """
    preprocess = header["model"]["preprocess"]
    preprocess["library"] = "transformers" if preprocess.pop("floors_offset") else "torchvision"
    if header["detector"] != "default":
        return header, arrays
    scores = arrays["calibration"]
    limit = outlier_limit(scores[0])
    header["policy"] |= {
        "has_light_tail": True,
        "reading_margins": DefaultDetector.reading_margins,
        "trusted_up_to": limit if np.isfinite(limit) else None,
    }
    return header, {**arrays, "calibration": scores[:, scores[0] <= limit]}
