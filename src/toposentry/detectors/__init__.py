"""Holds the built-in detectors, which turn a model's outputs into scores, and their base classes."""

from collections.abc import Mapping
from copy import deepcopy
from inspect import signature
from typing import Any, TypeGuard

from toposentry.detectors.baselines.graphs import PersistenceDiagram, RawGraph
from toposentry.detectors.baselines.layerwise import LID, Mahalanobis
from toposentry.detectors.baselines.simple import (
    FeatureSqueezing,
    LowConfidence,
    NearestNeighbour,
    PaddingDrift,
)
from toposentry.detectors.batch.mmd import MMD, SAMMD
from toposentry.detectors.batch.topological import MKSAMMD, TPSAMMD
from toposentry.detectors.batch.witnesses import C2ST, ME, SCF
from toposentry.detectors.default import DefaultDetector, Evidence, Observations
from toposentry.detectors.protocol import BatchDetector, Detector, ImageDetector, Scores
from toposentry.detectors.views import View
from toposentry.errors import ToposentryError, check_choice
from toposentry.importing import import_named

BATCH_DETECTORS: dict[str, type[BatchDetector]] = {
    "tpsammd": TPSAMMD,
    "mksammd": MKSAMMD,
    "sammd": SAMMD,
    "mmd": MMD,
    "me": ME,
    "scf": SCF,
    "c2st": C2ST,
}
IMAGE_DETECTORS: dict[str, type[ImageDetector]] = {
    "default": DefaultDetector,
    "persistence-diagram": PersistenceDiagram,
    "raw-graph": RawGraph,
    "lid": LID,
    "mahalanobis": Mahalanobis,
    "padding": PaddingDrift,
    "squeezing": FeatureSqueezing,
    "nearest-neighbour": NearestNeighbour,
    "low-confidence": LowConfidence,
}
DETECTORS: dict[str, type[Detector]] = {**IMAGE_DETECTORS, **BATCH_DETECTORS}

__all__ = [
    "BatchDetector",
    "DefaultDetector",
    "Detector",
    "Evidence",
    "ImageDetector",
    "Observations",
    "Scores",
    "View",
]


def detector_class(name: str) -> type[Detector]:
    """Return the built-in detector class called `name`.

    This never imports anything, so it is safe for a name that comes from a file.
    """
    check_choice("detector", name, DETECTORS)
    return DETECTORS[name]


def make_detector(given: str | ImageDetector, settings: Mapping[str, Any]) -> Detector:
    """Return a new detector, which has not been prepared or fitted for this use.

    `given` is a built-in name, the text `package.module:Class`, or an instance, which is copied. Only a
    built-in detector takes `settings`, and each must be a parameter of its constructor.
    """
    kind = detector_class(given) if is_built_in(given) else None
    if unknown := [name for name in settings if kind is None or name not in signature(kind).parameters]:
        raise ToposentryError(
            f"{', '.join(unknown)} cannot be set for the detector {given!r}; leave that out"
        )
    if kind is not None:
        return kind(**settings)
    own = import_named(given, "a detector") if isinstance(given, str) else deepcopy(given)
    if not isinstance(own, ImageDetector):
        raise ToposentryError(
            f"cannot use {given!r} as a detector; give a name, or an instance of a subclass of "
            "toposentry.detectors.ImageDetector"
        )
    return own


def is_built_in(given: object) -> TypeGuard[str]:
    """Return whether `given` is a plain name, and not the user's own detector or the path to its class."""
    return isinstance(given, str) and ":" not in given
