"""Detectors, which turn model passes into scores, and their registry."""

from toposentry.detectors.default import DefaultDetector
from toposentry.detectors.protocol import Arrays, ImageDetector, Scores
from toposentry.errors import ToposentryError

DETECTORS: dict[str, type[ImageDetector]] = {"default": DefaultDetector}

__all__ = ["DETECTORS", "Arrays", "ImageDetector", "Scores", "detector_class"]


def detector_class(name: str) -> type[ImageDetector]:
    if name not in DETECTORS:
        raise ToposentryError(f"unknown detector '{name}'; choose from: {', '.join(DETECTORS)}")
    return DETECTORS[name]
