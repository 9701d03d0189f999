"""Fitting on clean images."""

from collections import Counter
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
from toposentry.sentry.measuring import content_digest, join, measure, one_frame_a_file, take


@dataclass(frozen=True)
class _Clean:
    path: str
    content: bytes
    class_index: int | None
    class_name: str | None


def fit(
    model: Model, name: str, key: bytes, seed: int, stream: ImageStream, *, progress: bool
) -> tuple[Fitted, FitSummary]:
    if stream.total is not None:
        check_enough(stream.total)
    detector, fingerprint = detector_class(name)(), Fingerprint.of(model)
    parts, images, digests = [], list[_Clean](), list[bytes]()
    for measured in measure(model, detector, key, stream, title="Fitting", progress=progress):
        parts.append(measured.arrays)
        images += [
            _Clean(frame.path, content_digest(frame.pixels), frame.class_index, frame.class_name)
            for frame in measured.frames
        ]
        digests += measured.digests
    if not parts:
        file = stream.unreadable[0]
        raise ToposentryError(f"none of the images could be used; the first, {file.path}: {file.reason}")
    rows = one_frame_a_file([image.path for image in images], digests)
    copies, distinct = Counter(digests[row] for row in rows), {digests[row]: row for row in rows}
    # Sorting by content makes the split independent of the key, and of the order and names of the files.
    order = sorted(distinct.values(), key=lambda row: images[row].content)
    clean, arrays = [images[row] for row in order], take(join(parts), np.array(order))
    calibration = calibrate(detector, arrays, seed)
    summary = FitSummary(
        reference=len(clean) - len(calibration.attacked),
        calibration=len(calibration.attacked),
        duplicates=len(rows) - len(clean),
        smallest_alpha=calibration.smallest_alpha,
        accuracy=_accuracy(clean, arrays["predictions"][:, 0], model.labels),
        unreadable=tuple(stream.unreadable),
        skipped=tuple(stream.skipped),
    )
    vectors = None if model.class_vectors is None else model.class_vectors.cpu().numpy()
    recurring = frozenset(digest for digest, count in copies.items() if count > 1)
    return Fitted(name, detector, calibration, fingerprint, vectors, recurring, key), summary


def _accuracy(clean: Sequence[_Clean], predictions: Integers, labels: Sequence[str]) -> float | None:
    """By class name if the model knows every image's, and otherwise by class index."""

    def plain(name: str | None) -> str:
        return (name or "").replace("_", " ").casefold()

    known, names = [plain(label) for label in labels], [plain(image.class_name) for image in clean]
    if set(names) <= set(known) and len(set(names)) > 1:
        return float(np.mean(np.array(known)[predictions] == np.array(names)))
    indices = [image.class_index for image in clean]
    # A few classes under other names are another task's, whose indices mean nothing to this model.
    is_other_task = all(names) and 2 * len(set(names)) < min(len(labels), len(clean) // 10)
    if not is_other_task and all(index is not None and 0 <= index < len(labels) for index in indices):
        return float(np.mean(predictions == np.array(indices)))
    return None
