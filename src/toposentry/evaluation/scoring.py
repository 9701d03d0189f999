"""Runs a detector's model passes on a study's images, by the same loop that `fit` and `scan` use.

The results are called measurements. They are arrays with one row per image, which the detector then scores.
"""

from collections.abc import Callable
from copy import copy

from toposentry.arrays import Array, Arrays, join
from toposentry.detectors import DefaultDetector, Detector
from toposentry.errors import ToposentryError
from toposentry.evaluation.study import Study
from toposentry.images import Frame
from toposentry.images.convert import channels_first
from toposentry.models import Model
from toposentry.results import Unreadable
from toposentry.sentry.measuring import measure

KEY = b"experiments"


def measure_group(study: Study, detector: Detector, group: Arrays, title: str = "Measuring") -> Arrays:
    """Return the detector's measurements of a `group` of the study's images, through the study's cache."""
    if isinstance(detector, DefaultDetector) and (second := detector.second_model) is not None:
        (detector := copy(detector)).second_model = study.with_cache(second)
    with study.progress(title, len(group["pixels"])) as show:
        return measure_pixels(study.cached_model, detector, group["pixels"], show=show)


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
