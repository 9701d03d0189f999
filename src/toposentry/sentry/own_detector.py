"""Checks that a user's own detector gives the same scores before it is saved and after it is loaded.

The file holds the detector's state and not its code. If part of the state is lost, or the code has changed,
new scores can no longer be compared with the saved scores of clean images, and the false positive rate would
silently be wrong.
"""

import numpy as np

from toposentry.arrays import Floats
from toposentry.detectors import ImageDetector
from toposentry.detectors.protocol import checked_scores
from toposentry.errors import ToposentryError, first_line
from toposentry.images.convert import to_levels
from toposentry.models import Model
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.measuring import measure_batch


def probe_scores(model: Model, detector: ImageDetector) -> Floats:
    """Return the detector's scores for two fixed test images, with one row per verdict."""
    pixels = to_levels(model.preprocess.probe_images())
    measured = measure_batch(model, detector, pixels, list(pixels), [b"first", b"second"])
    return checked_scores(detector, measured).both()


def check_restored(model: Model, detector: ImageDetector, calibration: Calibration, expected: Floats) -> None:
    """Raise an error unless a restored `detector` has the `expected` `probe_scores`, up to rounding."""
    spreads = np.array([[scores[np.isfinite(scores)].std()] for scores in calibration.scores])
    try:
        if np.allclose(probe_scores(model, detector), expected, rtol=0.01, atol=0.05 * spreads):
            return
        fault = "gives other scores than the fitted one"
    except Exception as error:
        fault = f"fails ({type(error).__name__}: {first_line(error)})"
    raise ToposentryError(
        f"{type(detector).__name__}, once restored from its state, {fault}; if its code has changed, fit "
        "again, and otherwise make state and restore cover all that it learns"
    )
