"""Fitting on clean images."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toposentry.arrays import Arrays, Floats, Integers, join, take
from toposentry.detectors import BatchDetector, Detector, ImageDetector, is_built_in, make_detector
from toposentry.errors import ToposentryError
from toposentry.images import Frame, ImageStream
from toposentry.images.readings import is_blank
from toposentry.models import Model
from toposentry.results import FitSummary
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.clean_set import MIN_IMAGES, CleanSet, TooManyOutliersError, calibrate, check_enough
from toposentry.sentry.copies import (
    HarmlessOutliers,
    choose_radius,
    find_scenes,
    first_frames,
    lowest_of_each,
)
from toposentry.sentry.file import FittedSentry
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.measuring import content_digest, joined_digest, measure_stream
from toposentry.sentry.own_detector import probe_scores
from toposentry.sentry.reference import Reference, fit_reference

# One image must come this often, and make up this share of the clean ones, to be trusted in scans.
_MIN_TRUSTED, _TRUSTED_SHARE = 5, 0.025
# A scene that makes up this share of the clean images is what the source is like, however it scores.
_USUAL_SHARE = 0.2
_MAX_FAMILIAR = 1_000


@dataclass(frozen=True)
class _Clean:
    path: str
    frame: int
    content: bytes
    digest: bytes
    is_blank: bool
    class_index: int | None
    class_name: str | None


@dataclass(frozen=True)
class _Sample:
    """Every image and frame that was given, measured, and the `radius` within which two are near copies."""

    images: list[_Clean]
    arrays: Arrays
    sketches: Floats
    layout: CleanSet
    radius: float

    def one_of_each_scene(self, without: Container[bytes] = ()) -> Arrays:
        """The usual readings, less those of the images with the given keyed digests."""
        kept = [image for image in self.layout.scenes if self.images[image].digest not in without]
        return take(self.arrays, self.layout.starts[kept])


def fit(
    model: Model,
    given: str | ImageDetector,
    settings: dict[str, Any],
    key: bytes,
    seed: int,
    stream: ImageStream,
    attacked: ImageStream | None,
    *,
    independent: bool,
    screen: bool,
    progress: bool,
) -> tuple[FittedSentry, FitSummary]:
    """Measure the clean `stream`, and fit and calibrate a new detector on it. `Sentry` explains the rest."""
    if stream.total is not None:
        check_enough(stream.total)
    detector = make_detector(given, settings)
    name = given if is_built_in(given) else type(detector).__name__
    if attacked is not None and isinstance(detector, ImageDetector) and not detector.is_trainable:
        raise ToposentryError(
            f"the detector '{name}' learns from clean images alone; leave the attacked ones out"
        )
    detector.prepare(model, seed)
    fingerprint = Fingerprint.of(model)
    clean = _measure(model, detector, key, stream, 0.0 if independent else None, "Fitting", progress)
    vectors = None if model.class_vectors is None else model.class_vectors.cpu().numpy()
    digests, scenes, examples = {image.digest for image in clean.images}, clean.layout.scenes, None
    if attacked is not None:
        found = _measure(model, detector, key, attacked, 0.0, "Attacked examples", progress)
        examples = found.one_of_each_scene(without=digests)
    calibration: Calibration | Reference
    set_aside, recurring, familiar, probe = list[int](), dict[bytes, str](), None, None
    if isinstance(detector, BatchDetector):
        calibration, (holdout, training, reference) = fit_reference(
            detector, clean.one_of_each_scene(), examples, vectors, seed
        )
        scored, trusted = 0, frozenset(digests)
    else:
        calibration = _calibrate(detector, clean, seed, examples, screen)
        set_aside, probe = (
            list(calibration.set_aside),
            None if is_built_in(given) else probe_scores(model, detector),
        )
        scenes = np.setdiff1d(scenes, [*set_aside, *calibration.familiar])
        scored, holdout, training, reference = calibration.size, 0, 0, len(scenes) - calibration.size
        for image in np.flatnonzero(clean.layout.is_trusted):
            recurring.setdefault(clean.images[image].digest, clean.images[image].path)
        trusted = frozenset(recurring)
        if excused := sorted(calibration.familiar, key=calibration.familiar.__getitem__)[-_MAX_FAMILIAR:]:
            classes = clean.arrays["predictions"][clean.layout.starts[excused], 0]
            highest = np.array([calibration.familiar[row] for row in excused])
            familiar = HarmlessOutliers(clean.sketches[excused], classes, highest)
            recurring.setdefault(clean.images[excused[-1]].digest, clean.images[excused[-1]].path)
    streams = [stream] if attacked is None else [stream, attacked]
    predictions = clean.arrays["predictions"][clean.layout.starts[scenes], 0]
    summary = FitSummary(
        reference=reference,
        calibration=scored,
        holdout=holdout,
        training=training,
        unused=len(scenes) - reference - scored - holdout - training,
        duplicates=len(clean.images) - len(scenes) - len(set_aside),
        set_aside=tuple(dict.fromkeys(clean.images[image].path for image in set_aside)),
        trusted=tuple(recurring.values()),
        keeps_pixels=detector.keeps_pixels,
        tells_attacks=isinstance(calibration, Calibration) and calibration.main_verdict == "attacked",
        smallest_alpha=calibration.smallest_alpha,
        accuracy=_accuracy([clean.images[image] for image in scenes], predictions, model.labels),
        unreadable=tuple(file for each in streams for file in each.unreadable),
        skipped=tuple(file for each in streams for file in each.skipped),
    )
    chosen, radius = _saved(settings), clean.radius
    fitted = FittedSentry(
        name, chosen, detector, calibration, fingerprint, vectors, trusted, radius, key, familiar, probe
    )
    return fitted, summary


def _calibrate(
    detector: ImageDetector, clean: _Sample, seed: int, examples: Arrays | None, screen: bool
) -> Calibration:
    try:
        return calibrate(detector, clean.arrays, seed, examples, layout=clean.layout, screen=screen)
    except TooManyOutliersError as error:
        names = ", ".join(clean.images[image].path for image in error.images[:3])
        raise ToposentryError(
            f"{error} (such as {names}); find out where they came from and remove them or, if you know "
            "them to be harmless, use --no-screen, or screen=False in Python"
        ) from None


def _saved(settings: dict[str, Any]) -> dict[str, Any]:
    """The initial weights stay out of the file. Naming their rule makes a later fit ask for them again."""
    if settings.get("initial") is None:
        return settings
    return {**settings, "initial": None, "select": settings.get("select") or "change"}


def _measure(
    model: Model,
    detector: Detector,
    key: bytes,
    stream: ImageStream,
    radius: float | None,
    title: str,
    progress: bool,
) -> _Sample:
    """Without a `radius`, one is chosen."""
    parts, sketched, images, counts = list[Arrays](), list[Floats](), list[_Clean](), list[int]()
    for measured in measure_stream(model, detector, key, stream, title=title, progress=progress):
        if isinstance(detector, BatchDetector):
            parts.append(take(measured.arrays, measured.secret_readings()))
            counts += [1] * len(measured.frames)
        else:
            parts.append(measured.arrays)
            counts += [len(frame.readings) for frame in measured.frames]
        sketched.append(measured.sketches[measured.starts])
        images += map(_described, measured.frames, measured.digests, strict=True)
    if not parts:
        file = stream.unreadable[0]
        raise ToposentryError(f"none of the images could be used; the first, {file.path}: {file.reason}")
    arrays, starts = join(parts), np.cumsum(counts) - counts
    is_first = first_frames([image.path for image in images], [image.frame for image in images])
    files = np.flatnonzero(is_first)
    # Going by content makes the split independent of the key, and of the order and names of the files.
    contents, sketches = [images[row].content for row in files], np.concatenate(sketched)[files]
    if radius is None:
        radius = choose_radius(sketches[np.unique(contents, return_index=True)[1]])
    scenes = find_scenes(contents, sketches, arrays["predictions"][starts[files], 0].tolist(), radius)
    chosen = files[
        sorted(lowest_of_each(scenes.tolist(), range(len(files)), contents), key=contents.__getitem__)
    ]
    if len(chosen) < min(distinct := len(set(contents)), MIN_IMAGES):
        raise ToposentryError(
            f"the {distinct:,} clean images are near copies of only {len(chosen)} scenes; give more "
            "varied ones or, if they are independent although alike, use --independent"
        )
    is_common = (np.bincount(scenes)[scenes] >= _USUAL_SHARE * len(files))[is_first.cumsum() - 1]
    copies, fewest = (
        Counter(images[row].digest for row in files),
        max(_MIN_TRUSTED, _TRUSTED_SHARE * len(files)),
    )
    is_trusted = np.array([copies[image.digest] >= fewest for image in images])
    layout = CleanSet(
        starts, chosen, is_common | is_trusted | [image.is_blank for image in images], is_trusted
    )
    return _Sample(images, arrays, np.concatenate(sketched), layout, radius)


def _described(frame: Frame, digest: bytes) -> _Clean:
    content = joined_digest([content_digest(pixels) for pixels in frame.readings])
    return _Clean(
        frame.path, frame.frame, content, digest, is_blank(frame.pixels), frame.class_index, frame.class_name
    )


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
