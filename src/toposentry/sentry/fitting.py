"""Fitting on clean images."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toposentry.arrays import Arrays, Integers, join, take
from toposentry.detectors import BatchDetector, Detector, make_detector
from toposentry.errors import ToposentryError
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.results import FitSummary
from toposentry.sentry.calibration import FEWEST_IMAGES, Calibration, calibrate, check_enough
from toposentry.sentry.copies import choose_radius, independent_rows, lowest_of_each
from toposentry.sentry.file import Fitted
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.measuring import content_digest, measure
from toposentry.sentry.reference import Reference, fit_reference


@dataclass(frozen=True)
class _Clean:
    path: str
    content: bytes
    digest: bytes
    class_index: int | None
    class_name: str | None


@dataclass(frozen=True)
class _Distinct:
    """One image of each group of near copies, measured. `copies` counts how often each keyed digest came."""

    images: list[_Clean]
    arrays: Arrays
    copies: Counter[bytes]
    radius: float


def fit(
    model: Model,
    name: str,
    settings: dict[str, Any],
    key: bytes,
    seed: int,
    stream: ImageStream,
    attacked: ImageStream | None,
    *,
    independent: bool,
    progress: bool,
) -> tuple[Fitted, FitSummary]:
    if stream.total is not None:
        check_enough(stream.total)
    detector = make_detector(name, settings)
    if not isinstance(detector, BatchDetector):
        if attacked is not None and not detector.is_trainable:
            raise ToposentryError(
                f"the detector '{name}' learns from clean images alone; leave the attacked ones out"
            )
        detector.prepare(model, seed)
    fingerprint = Fingerprint.of(model)
    clean = _measure_distinct(model, detector, key, stream, 0.0 if independent else None, "Fitting", progress)
    vectors = None if model.class_vectors is None else model.class_vectors.cpu().numpy()
    calibration: Calibration | Reference
    examples = None
    if attacked is not None:
        found = _measure_distinct(model, detector, key, attacked, 0.0, "Attacked examples", progress)
        examples = take(found.arrays, np.array([image.digest not in clean.copies for image in found.images]))
    if isinstance(detector, BatchDetector):
        calibration, (holdout, training, reference) = fit_reference(
            detector, clean.arrays, examples, vectors, seed
        )
        scored, trusted = 0, frozenset(clean.copies)
    else:
        calibration, holdout, training = calibrate(detector, clean.arrays, seed, examples), 0, 0
        scored = calibration.size
        reference = len(clean.images) - scored
        trusted = frozenset(digest for digest, count in clean.copies.items() if count > 1)
    streams = [stream] if attacked is None else [stream, attacked]
    summary = FitSummary(
        reference=reference,
        calibration=scored,
        holdout=holdout,
        training=training,
        unused=len(clean.images) - reference - scored - holdout - training,
        duplicates=clean.copies.total() - len(clean.images),
        keeps_pixels=detector.keeps_pixels,
        tells_attacks=isinstance(calibration, Calibration) and calibration.main_verdict == "attacked",
        smallest_alpha=calibration.smallest_alpha,
        accuracy=_accuracy(clean.images, clean.arrays["predictions"][:, 0], model.labels),
        unreadable=tuple(file for each in streams for file in each.unreadable),
        skipped=tuple(file for each in streams for file in each.skipped),
    )
    return Fitted(
        name, _saved(settings), detector, calibration, fingerprint, vectors, trusted, clean.radius, key
    ), summary


def _saved(settings: dict[str, Any]) -> dict[str, Any]:
    """The initial weights stay out of the file. Naming their rule makes a later fit ask for them again."""
    if settings.get("initial") is None:
        return settings
    return {**settings, "initial": None, "select": settings.get("select") or "change"}


def _measure_distinct(
    model: Model,
    detector: Detector,
    key: bytes,
    stream: ImageStream,
    radius: float | None,
    title: str,
    progress: bool,
) -> _Distinct:
    """Without a `radius`, one is chosen."""
    parts, sketched, images = [], [], list[_Clean]()
    for measured in measure(model, detector, key, stream, title=title, progress=progress):
        parts.append(measured.arrays)
        sketched.append(measured.sketches)
        images += [
            _Clean(frame.path, content_digest(frame.pixels), digest, frame.class_index, frame.class_name)
            for frame, digest in zip(measured.frames, measured.digests, strict=True)
        ]
    if not parts:
        file = stream.unreadable[0]
        raise ToposentryError(f"none of the images could be used; the first, {file.path}: {file.reason}")
    files = lowest_of_each(
        [image.path for image in images], range(len(images)), [image.digest for image in images]
    )
    # Going by content makes the split independent of the key, and of the order and names of the files.
    contents, sketches = [images[row].content for row in files], np.concatenate(sketched)[files]
    if radius is None:
        radius = choose_radius(sketches[np.unique(contents, return_index=True)[1]])
    arrays, distinct = join(parts), lowest_of_each(contents, range(len(files)), contents)
    chosen = independent_rows(distinct, contents, sketches, arrays["predictions"][files, 0].tolist(), radius)
    order = [files[place] for place in sorted(chosen, key=contents.__getitem__)]
    copies = Counter(images[row].digest for row in files)
    if len(order) < min(len(copies), FEWEST_IMAGES):
        raise ToposentryError(
            f"the {len(copies):,} clean images are near copies of only {len(order)} scenes; give more "
            "varied ones or, if they are independent although alike, use --independent"
        )
    return _Distinct([images[row] for row in order], take(arrays, np.array(order)), copies, radius)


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
