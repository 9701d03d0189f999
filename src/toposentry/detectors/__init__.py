"""Detectors, which turn model passes into scores, and their registry."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from toposentry.detectors.default import DefaultDetector
from toposentry.detectors.graphs import PersistenceDiagram, RawGraph
from toposentry.detectors.layerwise import LID, Mahalanobis
from toposentry.detectors.mmd import MMD, SAMMD
from toposentry.detectors.protocol import BatchDetector, Detector, ImageDetector, Scores
from toposentry.detectors.rivals import FeatureSqueezing, LowConfidence, NearestNeighbour, PaddingDrift
from toposentry.detectors.topological import MKSAMMD, TPSAMMD
from toposentry.detectors.views import View
from toposentry.detectors.witnesses import C2ST, ME, SCF
from toposentry.errors import ToposentryError, check_choice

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
    "BATCH_DETECTORS",
    "DETECTORS",
    "IMAGE_DETECTORS",
    "BatchDetector",
    "Detector",
    "ImageDetector",
    "Scores",
    "View",
    "detector_class",
    "make_detector",
]


def detector_class(name: str) -> type[Detector]:
    check_choice("detector", name, DETECTORS)
    return DETECTORS[name]


def make_detector(name: str, settings: Mapping[str, Any]) -> Detector:
    kind = detector_class(name)
    if unknown := [setting for setting in settings if setting not in signature(kind).parameters]:
        raise ToposentryError(f"{', '.join(unknown)} cannot be set for the detector '{name}'; leave that out")
    return kind(**settings)
