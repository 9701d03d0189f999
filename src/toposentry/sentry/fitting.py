"""Does the work of `Sentry.fit`.

The detector's `measure` runs the model on every clean image, and its results (the measurements) are kept in
memory. Near copies are grouped into scenes, which count as one image each.

A per-image detector then learns from some of the scenes, and is calibrated on the others: their scores are
kept to compare new scores with. For a batch detector, the fit keeps a reference sample of clean images to
compare each batch with.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np

from toposentry.arrays import Arrays, Integers
from toposentry.detectors import (
    BatchDetector,
    DefaultDetector,
    ImageDetector,
    is_built_in,
    make_detector,
)
from toposentry.errors import ToposentryError
from toposentry.images import ImageStream
from toposentry.models import Model
from toposentry.models.labels import plain_name
from toposentry.results import FitSummary
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.clean_set import TooManyOutliersError, calibrate, check_enough
from toposentry.sentry.copies import HarmlessOutliers
from toposentry.sentry.file import SEEN_BYTES, FittedSentry
from toposentry.sentry.fingerprint import Fingerprint
from toposentry.sentry.measured_set import MeasuredSet, measure_set
from toposentry.sentry.missing import missing_evidence
from toposentry.sentry.own_detector import probe_scores
from toposentry.sentry.reference import Reference, fit_reference
from toposentry.sentry.second_record import SecondRecord, second_summary

_MAX_HARMLESS_OUTLIERS = 1_000


@dataclass(frozen=True)
class FitPlan:
    """What the user chose when making the `Sentry`.

    Attributes:
        detector: The detector's name, or the user's own detector.
        settings: The options of a built-in detector.
        key: The secret that seeds the detector's random choices for each image.
        seed: The seed that splits the clean images.
        protected: The indices of the classes to protect.
        second_model: The second model, or None without one.
    """

    detector: str | ImageDetector
    settings: dict[str, Any]
    key: bytes = field(repr=False)
    seed: int
    protected: Sequence[int]
    second_model: Model | None


def fit(
    model: Model,
    plan: FitPlan,
    stream: ImageStream,
    attacked: ImageStream | None,
    *,
    independent: bool,
    screen: bool,
    progress: bool,
) -> tuple[FittedSentry, FitSummary]:
    """Run the model on the clean images in `stream`, and fit a new detector on the results.

    The other arguments are those of `Sentry.fit`. Return everything that a scan needs, and a summary of how
    the images were used.
    """
    given, settings, key, seed = plan.detector, plan.settings, plan.key, plan.seed
    if stream.total is not None:
        check_enough(stream.total)
    detector = make_detector(given, settings)
    name = given if is_built_in(given) else type(detector).__name__
    if attacked is not None and isinstance(detector, ImageDetector) and not detector.is_trainable:
        raise ToposentryError(
            f"the detector '{name}' learns from clean images alone; leave the attacked ones out"
        )
    if isinstance(detector, DefaultDetector):
        detector.second_model = plan.second_model
        detector.protect(plan.protected or detector.protected)
    detector.prepare(model, seed)
    fingerprint, chosen = Fingerprint.of(model), _settings_to_save(settings)
    second = None if plan.second_model is None else SecondRecord.of(plan.second_model, fingerprint)
    vectors = None if model.class_vectors is None else model.class_vectors.cpu().numpy()

    clean = measure_set(model, detector, key, stream, 0.0 if independent else None, "Fitting", progress)
    digests, examples = frozenset(image.digest for image in clean.images), None
    if attacked is not None:
        measured = measure_set(model, detector, key, attacked, 0.0, "Attacked examples", progress)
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
    return replace(fitted, seen=seen, reference_size=summary.reference, second=second), summary


def _fit_image_detector(
    detector: ImageDetector, clean: MeasuredSet, examples: Arrays | None, seed: int, screen: bool
) -> Calibration:
    """Fit and calibrate a per-image detector. If it finds too many outliers, the error names a few."""
    try:
        return calibrate(detector, clean.arrays, seed, examples, layout=clean.layout, screen=screen)
    except TooManyOutliersError as error:
        raise error.naming([image.path for image in clean.images]) from None


def _harmless_outliers(clean: MeasuredSet, calibration: Calibration) -> HarmlessOutliers | None:
    """Return the blank or common images that scored high, up to the highest 1,000, or None without any."""
    scores = calibration.harmless_outliers
    if not (images := sorted(scores, key=scores.__getitem__)[-_MAX_HARMLESS_OUTLIERS:]):
        return None
    classes = clean.arrays["predictions"][clean.layout.starts[images], 0]
    return HarmlessOutliers(clean.sketches[images], classes, np.array([scores[image] for image in images]))


def _summarise(
    model: Model,
    fitted: FittedSentry,
    clean: MeasuredSet,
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
        smallest_exact_alpha=calibration.smallest_exact_alpha
        if isinstance(calibration, Calibration)
        else calibration.smallest_alpha,
        accuracy=_accuracy(clean, scenes, model.labels) if model.recipe.task == "single-label" else None,
        unreadable=tuple(file for stream in streams for file in stream.unreadable),
        skipped=tuple(file for stream in streams for file in stream.skipped),
        missing=missing_evidence(model, fitted.detector),
        second_model=second_summary(fitted.detector),
    )


def _settings_to_save(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the detector's settings without `initial`, the network's weights before training.

    A graph detector uses those weights to select its edges. They are not saved, but the name of the selection
    rule is, so that a later fit asks for them again.
    """
    if settings.get("initial") is None:
        return settings
    return {**settings, "initial": None, "select": settings.get("select") or "change"}


def _accuracy(clean: MeasuredSet, scenes: Integers, labels: Sequence[str]) -> float | None:
    """Return the model's accuracy on the scenes, or None without true classes that match the model's.

    `labels` are the model's class names. An image's true class is matched by name if every image's class name
    is among them, and otherwise by index.
    """
    images = [clean.images[image] for image in scenes]
    predictions = clean.arrays["predictions"][clean.layout.starts[scenes], 0]
    known, names = list(map(plain_name, labels)), [plain_name(image.class_name or "") for image in images]
    if set(names) <= set(known) and len(set(names)) > 1:
        return float(np.mean(np.array(known)[predictions] == np.array(names)))
    indices = [image.class_index for image in images]
    # A few classes with unknown names belong to another task, whose indices mean nothing to this model.
    is_other_task = all(names) and 2 * len(set(names)) < min(len(labels), len(images) // 10)
    if not is_other_task and all(index is not None and 0 <= index < len(labels) for index in indices):
        return float(np.mean(predictions == np.array(indices)))
    return None
