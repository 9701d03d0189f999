"""A per-image detector on a study's images, by the steps that `fit` and `scan` take."""

import numpy as np

from toposentry.arrays import Array, Arrays, join
from toposentry.detectors import Detector, ImageDetector
from toposentry.errors import ToposentryError
from toposentry.experiments.study import Study
from toposentry.images.convert import channels_first
from toposentry.models import Model
from toposentry.sentry.measuring import keyed_digest

KEY = b"experiments"


def measure(study: Study, detector: ImageDetector, group: Arrays, title: str = "Measuring") -> Arrays:
    with study.progress(title, len(group["pixels"])) as show:
        parts, size = list[Arrays](), study.model.scan_size
        for start in range(0, len(group["pixels"]), size):
            parts.append(measure_batch(study.remembering, detector, group["pixels"][start : start + size]))
            show(start + len(parts[-1]["predictions"]))
    return join(parts)


def measure_batch(model: Model, detector: Detector, images: Array, key: bytes = KEY) -> Arrays:
    """uint8 N x H x W x C `images` of the model's size."""
    pixels = channels_first(images).contiguous()
    measured = detector.measure(model, pixels, [keyed_digest(key, image) for image in pixels])
    if "predictions" not in measured or any(len(values) != len(images) for values in measured.values()):
        raise ToposentryError(
            "the detector's measure must give `predictions`, and in each array a row an image"
        )
    if not all(np.isfinite(values).all() for values in measured.values()):
        raise ToposentryError(
            "the model or the detector gave NaN or infinity for an image, which cannot be scored"
        )
    return measured
