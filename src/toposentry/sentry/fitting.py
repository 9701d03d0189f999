"""Does the work of `Sentry.fit`.

The detector's `measure` runs the model on every clean image, and its results (the measurements) are kept in
memory. Near copies are grouped into scenes, which count as one image each.

A per-image detector then learns from some of the scenes, and is calibrated on the others: their scores are
kept to compare new scores with. For a batch detector, the fit keeps a reference sample of clean images to
compare each batch with.
"""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np

from toposentry.arrays import Arrays, Floats, Integers, join, take
from toposentry.detectors import (
    BatchDetector,
    DefaultDetector,
    Detector,
    ImageDetector,
    is_built_in,
    make_detector,
)
from toposentry.detectors.views import is_small
from toposentry.errors import ToposentryError
from toposentry.images import Frame, ImageStream
from toposentry.images.convert import to_levels
from toposentry.images.readings import is_blank
from toposentry.models import Model
from toposentry.results import FitSummary
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.clean_set import MIN_IMAGES, CleanLayout, TooManyOutliersError, calibrate, check_enough
from toposentry.sentry.copies import HarmlessOutliers, choose_radius, find_scenes, first_frames, one_per_group
from toposentry.sentry.file import SEEN_BYTES, FittedSentry
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.measuring import content_digest, joined_digest, measure_stream, nothing_usable
from toposentry.sentry.missing import missing_evidence
from toposentry.sentry.own_detector import probe_scores
from toposentry.sentry.reference import Reference, fit_reference

# Scans do not flag an image that comes at least this many times, and makes up this fraction of the clean
# files.
_MIN_TRUSTED_COPIES, _MIN_TRUSTED_SHARE = 5, 0.025
# A scene that makes up this fraction of the clean files is taken to be harmless, however it scores.
_COMMON_SHARE = 0.2
_MAX_HARMLESS_OUTLIERS = 1_000
# An image is in colour if a pixel's largest and smallest channel differ by this many levels on average.
_MIN_CHROMA = 10


@dataclass(frozen=True)
class _Image:
    """What the fit remembers of an image or frame.

    `content` is a hash of its pixels, and `digest` is a hash that also depends on the sentry's secret key.
    """

    path: str
    frame: int
    content: bytes
    digest: bytes
    is_blank: bool
    is_colour: bool
    storage: str
    class_index: int | None
    class_name: str | None


@dataclass(frozen=True)
class _MeasuredSet:
    """All the given images and frames, with their measurements.

    Attributes:
        images: One entry per image or frame.
        arrays: The detector's measurements. An image has a row for each way to decode it (a reading).
        sketches: An 8 x 8 thumbnail of each image.
        layout: Which rows belong to which image, and which images represent the scenes.
        radius: The distance between sketches up to which two images are near copies.
    """

    images: list[_Image]
    arrays: Arrays
    sketches: Floats
    layout: CleanLayout
    radius: float

    def one_of_each_scene(self, without: Container[bytes] = ()) -> Arrays:
        """Return the measurements of one image per scene, except images whose digest is in `without`."""
        kept = [image for image in self.layout.scenes if self.images[image].digest not in without]
        return take(self.arrays, self.layout.starts[kept])


def fit(
    model: Model,
    given: str | ImageDetector,
    settings: dict[str, Any],
    key: bytes,
    seed: int,
    protected: Sequence[int],
    stream: ImageStream,
    attacked: ImageStream | None,
    *,
    independent: bool,
    screen: bool,
    progress: bool,
) -> tuple[FittedSentry, FitSummary]:
    """Run the model on the clean images in `stream`, and fit a new detector on the results.

    `given` is the detector's name, or the user's own detector, and `settings` are its options. `key` is the
    secret that seeds the detector's random choices for each image, and `seed` decides how the clean images
    are split. `protected` holds the indices of the classes to protect. The other arguments are those of
    `Sentry.fit`.

    Return everything that a scan needs, and a summary of how the images were used.
    """
    if stream.total is not None:
        check_enough(stream.total)
    detector = make_detector(given, settings)
    name = given if is_built_in(given) else type(detector).__name__
    if attacked is not None and isinstance(detector, ImageDetector) and not detector.is_trainable:
        raise ToposentryError(
            f"the detector '{name}' learns from clean images alone; leave the attacked ones out"
        )
    if protected and isinstance(detector, DefaultDetector):
        detector.protect(protected)
    detector.prepare(model, seed)
    fingerprint, chosen = Fingerprint.of(model), _settings_to_save(settings)
    vectors = None if model.class_vectors is None else model.class_vectors.cpu().numpy()

    clean = _measure(model, detector, key, stream, 0.0 if independent else None, "Fitting", progress)
    digests, examples = frozenset(image.digest for image in clean.images), None
    if attacked is not None:
        measured = _measure(model, detector, key, attacked, 0.0, "Attacked examples", progress)
        examples = measured.one_of_each_scene(without=digests)

    calibration: Calibration | Reference
    if isinstance(detector, BatchDetector):
        calibration, sizes = fit_reference(detector, clean.one_of_each_scene(), examples, vectors, seed)
        trusted, outliers, probe = digests, None, None
    else:
        calibration, sizes = _fit_image_detector(detector, clean, examples, seed, screen), None
        trusted = frozenset(image.digest for image in compress(clean.images, clean.layout.is_trusted))
        outliers = _harmless_outliers(clean, calibration)
        probe = None if is_built_in(given) else probe_scores(model, detector)
    fitted = FittedSentry(
        name, chosen, detector, calibration, fingerprint, vectors, trusted, clean.radius, key, outliers, probe
    )
    summary = _summarise(model, fitted, clean, sizes, [stream] if attacked is None else [stream, attacked])
    seen = frozenset(digest[:SEEN_BYTES] for digest in digests)
    return replace(fitted, seen=seen, reference_size=summary.reference), summary


def _fit_image_detector(
    detector: ImageDetector, clean: _MeasuredSet, examples: Arrays | None, seed: int, screen: bool
) -> Calibration:
    """Fit and calibrate a per-image detector. If it finds too many outliers, the error names a few."""
    try:
        return calibrate(detector, clean.arrays, seed, examples, layout=clean.layout, screen=screen)
    except TooManyOutliersError as error:
        raise error.naming([image.path for image in clean.images]) from None


def _harmless_outliers(clean: _MeasuredSet, calibration: Calibration) -> HarmlessOutliers | None:
    """Return the blank or common images that scored high, up to the highest 1,000, or None without any."""
    scores = calibration.harmless_outliers
    if not (images := sorted(scores, key=scores.__getitem__)[-_MAX_HARMLESS_OUTLIERS:]):
        return None
    classes = clean.arrays["predictions"][clean.layout.starts[images], 0]
    return HarmlessOutliers(clean.sketches[images], classes, np.array([scores[image] for image in images]))


def _summarise(
    model: Model,
    fitted: FittedSentry,
    clean: _MeasuredSet,
    sizes: Sequence[int] | None,
    streams: list[ImageStream],
) -> FitSummary:
    """Say how the fit used its images. `sizes` are those from `fit_reference`, for a batch detector."""
    calibration, scenes = fitted.calibration, clean.layout.scenes
    scored, set_aside, trusted = 0, list[int](), list[int]()
    if isinstance(calibration, Calibration):
        scored, set_aside = calibration.size, list(calibration.set_aside)
        scenes = np.setdiff1d(scenes, [*set_aside, *calibration.harmless_outliers])
        trusted = np.flatnonzero(clean.layout.is_trusted).tolist()
        # There may be very many harmless outliers, so the one with the highest score stands for them all.
        trusted += sorted(calibration.harmless_outliers, key=calibration.harmless_outliers.__getitem__)[-1:]
    holdout, training, reference = sizes or (0, 0, len(scenes) - scored)
    trusted_paths = dict[bytes, str]()
    for image in trusted:
        trusted_paths.setdefault(clean.images[image].digest, clean.images[image].path)
    return FitSummary(
        reference=reference,
        calibration=scored,
        holdout=holdout,
        training=training,
        unused=len(scenes) - reference - scored - holdout - training,
        duplicates=len(clean.images) - len(scenes) - len(set_aside),
        set_aside=tuple(dict.fromkeys(clean.images[image].path for image in set_aside)),
        trusted=tuple(trusted_paths.values()),
        keeps_pixels=fitted.detector.keeps_pixels,
        tells_attacks=isinstance(calibration, Calibration) and calibration.main_verdict == "attacked",
        smallest_alpha=calibration.smallest_alpha,
        accuracy=_accuracy(clean, scenes, model.labels) if model.recipe.task == "single-label" else None,
        unreadable=tuple(file for stream in streams for file in stream.unreadable),
        skipped=tuple(file for stream in streams for file in stream.skipped),
        missing=missing_evidence(model, fitted.detector),
    )


def _settings_to_save(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the detector's settings without `initial`, the network's weights before training.

    A graph detector uses those weights to select its edges. They are not saved, but the name of the selection
    rule is, so that a later fit asks for them again.
    """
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
) -> _MeasuredSet:
    """Run the detector's `measure` on a whole stream, and group its images into scenes.

    `radius` is the distance between thumbnails up to which images are near copies. If it is None, it is
    chosen from the images.
    """
    parts, sketch_parts, images, counts = list[Arrays](), list[Floats](), list[_Image](), list[int]()
    for measured in measure_stream(model, detector, key, stream, title=title, progress=progress):
        if isinstance(detector, BatchDetector):
            parts.append(take(measured.arrays, measured.secret_readings()))
            counts += [1] * len(measured.frames)
        else:
            parts.append(measured.arrays)
            counts += [len(frame.readings) for frame in measured.frames]
        sketch_parts.append(measured.sketches[measured.starts])
        images += map(_remember, measured.frames, measured.digests, strict=True)
    if not parts:
        raise nothing_usable(stream)
    arrays, starts, sketches = join(parts), np.cumsum(counts) - counts, np.concatenate(sketch_parts)

    # A file is represented by its first frame.
    is_first = first_frames([image.path for image in images], [image.frame for image in images])
    files = np.flatnonzero(is_first)
    contents = [images[row].content for row in files]
    if radius is None:
        radius = choose_radius(sketches[files[np.unique(contents, return_index=True)[1]]])
    scenes = find_scenes(contents, sketches[files], arrays["predictions"][starts[files], 0].tolist(), radius)
    # Ordering by content makes the later split into reference and calibration images independent of the
    # secret key, and of the order and names of the files.
    chosen = sorted(one_per_group(scenes.tolist(), range(len(files)), contents), key=contents.__getitem__)
    if len(chosen) < min(distinct := len(set(contents)), MIN_IMAGES):
        raise ToposentryError(
            f"the {distinct:,} clean images are near copies of only {len(chosen)} scenes; give more "
            "varied ones or, if they are independent although alike, use --independent"
        )

    is_common = (np.bincount(scenes)[scenes] >= _COMMON_SHARE * len(files))[is_first.cumsum() - 1]
    copies = Counter(images[row].digest for row in files)
    min_copies = max(_MIN_TRUSTED_COPIES, _MIN_TRUSTED_SHARE * len(files))
    is_trusted = np.array([copies[image.digest] >= min_copies for image in images])
    is_harmless = is_common | is_trusted | [image.is_blank for image in images]
    # A palette can hold a grey or a small image almost exactly, so a margin for it would only help attackers.
    is_colour = (
        not is_small(model.preprocess.size) and np.mean([images[row].is_colour for row in files]) > 0.5
    )
    storages = np.array([image.storage for image in images])
    layout = CleanLayout(starts, files[chosen], is_harmless, is_trusted, storages, bool(is_colour))
    return _MeasuredSet(images, arrays, sketches, layout, radius)


def _remember(frame: Frame, digest: bytes) -> _Image:
    content = joined_digest([content_digest(pixels) for pixels in frame.readings])
    levels = to_levels(frame.pixels)
    is_colour = (
        not frame.storage and float((levels.amax(dim=0) - levels.amin(dim=0)).float().mean()) > _MIN_CHROMA
    )
    traits = is_blank(frame.pixels), is_colour, frame.storage
    return _Image(frame.path, frame.frame, content, digest, *traits, frame.class_index, frame.class_name)


def _accuracy(clean: _MeasuredSet, scenes: Integers, labels: Sequence[str]) -> float | None:
    """Return the model's accuracy on the scenes, or None without true classes that match the model's.

    `labels` are the model's class names. An image's true class is matched by name if every image's class name
    is among them, and otherwise by index.
    """

    def plain(name: str | None) -> str:
        return (name or "").replace("_", " ").casefold()

    images = [clean.images[image] for image in scenes]
    predictions = clean.arrays["predictions"][clean.layout.starts[scenes], 0]
    known, names = [plain(label) for label in labels], [plain(image.class_name) for image in images]
    if set(names) <= set(known) and len(set(names)) > 1:
        return float(np.mean(np.array(known)[predictions] == np.array(names)))
    indices = [image.class_index for image in images]
    # A few classes with unknown names belong to another task, whose indices mean nothing to this model.
    is_other_task = all(names) and 2 * len(set(names)) < min(len(labels), len(images) // 10)
    if not is_other_task and all(index is not None and 0 <= index < len(labels) for index in indices):
        return float(np.mean(predictions == np.array(indices)))
    return None
