"""Runs a detector's model passes on a study's images, by the same loop that `fit` and `scan` use.

The results are called measurements. They are arrays with one row per image, which the detector then scores.
"""

from collections.abc import Callable
from copy import copy

import numpy as np

from toposentry.arrays import Array, Arrays, Floats, join
from toposentry.detectors import DefaultDetector, Detector, ImageDetector
from toposentry.detectors.protocol import checked_scores
from toposentry.errors import ToposentryError
from toposentry.evaluation.study import Study
from toposentry.images import Frame, ImageStream
from toposentry.images.convert import channels_first, to_pil
from toposentry.models import Model
from toposentry.results import Unreadable
from toposentry.sentry.calibration import Policy
from toposentry.sentry.measuring import measure, worst_readings

KEY = b"experiments"
_REFUSED_SCORE = 1e9


def measure_group(study: Study, detector: Detector, group: Arrays, title: str = "Measuring") -> Arrays:
    """Return the detector's measurements of a `group` of the study's images, through the study's cache."""
    with study.progress(title, len(group["pixels"])) as show:
        return measure_pixels(study.cached_model, _with_cache(study, detector), group["pixels"], show=show)


def whole_image_scores(study: Study, detector: ImageDetector, policy: Policy, images: Array) -> Floats:
    """Return the (2, N) scores of large (C, H, W) `images`, which are read in every way that a scan does."""
    stream, parts = ImageStream([to_pil(image) for image in images]), []
    frames = stream.resized_frames(study.model.preprocess)
    for one in measure(study.cached_model, _with_cache(study, detector), KEY, frames, stream.unreadable):
        storages = (frame.storage for frame in one.frames)
        parts.append(
            worst_readings(checked_scores(detector, one.arrays).both(), one.starts, storages, policy)[0]
        )
    # A scan never calls an image clean that it refused to read.
    return np.concatenate([*parts, np.full((2, len(stream.unreadable)), _REFUSED_SCORE)], axis=1)


def _with_cache(study: Study, detector: Detector) -> Detector:
    if isinstance(detector, DefaultDetector) and (second := detector.second_model) is not None:
        (detector := copy(detector)).second_model = study.with_cache(second)
    return detector


def measure_pixels(
    model: Model, detector: Detector, images: Array, key: bytes = KEY, show: Callable[[int], object] = int
) -> Arrays:
    """Return the detector's measurements of uint8 (N, H, W, C) `images` at the model's input size.

    `key` seeds the detector's random transformations. `show` is called with the number of images done so far.
    """
    parts, unscored = list[Arrays](), list[Unreadable]()
    frames = (Frame("", image) for image in channels_first(images))
    for measured in measure(model, detector, key, frames, unscored):
        parts.append(measured.arrays)
        show(sum(len(part["predictions"]) for part in parts))
    if unscored:
        raise ToposentryError(
            "the model or the detector gave NaN or infinity for an image, which cannot be scored"
        )
    return join(parts)
