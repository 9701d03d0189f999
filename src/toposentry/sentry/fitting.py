"""Fitting on clean images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toposentry.arrays import Integers
from toposentry.detectors import detector_class
from toposentry.errors import ToposentryError
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.results import FitSummary
from toposentry.sentry.calibration import calibrate, check_enough
from toposentry.sentry.file import Fitted
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.measuring import join, measure, take


@dataclass(frozen=True)
class _Clean:
    row: int
    class_index: int | None
    class_name: str | None


def fit(
    model: Model, name: str, key: bytes, seed: int, stream: ImageStream, *, progress: bool
) -> tuple[Fitted, FitSummary]:
    if stream.total is not None:
        check_enough(stream.total)
    detector, fingerprint = detector_class(name)(), Fingerprint.of(model)
    parts, distinct, rows, images = [], dict[bytes, _Clean](), 0, 0
    for measured in measure(model, detector, key, stream, title="Fitting", progress=progress):
        parts.append(measured.arrays)
        for frame, digest in zip(measured.frames, measured.digests, strict=True):
            # Later frames are near copies of the first, and would pass for independent evidence.
            if frame.frame == 0:
                distinct.setdefault(digest, _Clean(rows, frame.class_index, frame.class_name))
                images += 1
            rows += 1
    if not parts:
        file = stream.unreadable[0]
        raise ToposentryError(f"none of the images could be used; the first, {file.path}: {file.reason}")
    check_enough(len(distinct))
    # Sorting by content makes the split independent of the order and names of the files.
    clean = [distinct[digest] for digest in sorted(distinct)]
    arrays = take(join(parts), np.array([image.row for image in clean]))
    calibration = calibrate(detector, arrays, seed)
    summary = FitSummary(
        reference=len(clean) - len(calibration.attacked),
        calibration=len(calibration.attacked),
        duplicates=images - len(clean),
        smallest_alpha=calibration.smallest_alpha,
        accuracy=_accuracy(clean, arrays["predictions"][:, 0], model.labels),
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
    )
    vectors = None if model.class_vectors is None else model.class_vectors.cpu().numpy()
    return Fitted(name, detector, calibration, fingerprint, vectors, key), summary


def _accuracy(clean: Sequence[_Clean], predictions: Integers, labels: Sequence[str]) -> float | None:
    """By class name if the model knows every image's, and otherwise by class index."""

    def plain(name: str | None) -> str:
        return (name or "").replace("_", " ").casefold()

    known, names = [plain(label) for label in labels], [plain(image.class_name) for image in clean]
    if set(names) <= set(known) and len(set(names)) > 1:
        return float(np.mean(np.array(known)[predictions] == np.array(names)))
    indices = [image.class_index for image in clean]
    if all(index is not None and 0 <= index < len(labels) for index in indices):
        return float(np.mean(predictions == np.array(indices)))
    return None
