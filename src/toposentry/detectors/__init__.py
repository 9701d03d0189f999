"""Detectors, which turn model passes into scores, and their registry."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from toposentry.detectors.default import DefaultDetector
from toposentry.detectors.mmd import MMD, SAMMD
from toposentry.detectors.protocol import Arrays, BatchDetector, Detector, ImageDetector, Scores
from toposentry.detectors.topological import MKSAMMD, TPSAMMD
from toposentry.detectors.witnesses import C2ST, ME, SCF
from toposentry.errors import ToposentryError

BATCH_DETECTORS: dict[str, type[BatchDetector]] = {
    "tpsammd": TPSAMMD,
    "mksammd": MKSAMMD,
    "sammd": SAMMD,
    "mmd": MMD,
    "me": ME,
    "scf": SCF,
    "c2st": C2ST,
}
DETECTORS: dict[str, type[Detector]] = {"default": DefaultDetector, **BATCH_DETECTORS}

__all__ = [
    "BATCH_DETECTORS",
    "DETECTORS",
    "Arrays",
    "BatchDetector",
    "Detector",
    "ImageDetector",
    "Scores",
    "detector_class",
    "make_detector",
]


def detector_class(name: str) -> type[Detector]:
    if name not in DETECTORS:
        raise ToposentryError(f"unknown detector '{name}'; choose from: {', '.join(DETECTORS)}")
    return DETECTORS[name]


def make_detector(name: str, settings: Mapping[str, Any]) -> Detector:
    kind = detector_class(name)
    if unknown := [setting for setting in settings if setting not in signature(kind).parameters]:
        raise ToposentryError(f"{', '.join(unknown)} cannot be set for the detector '{name}'; leave that out")
    return kind(**settings)
