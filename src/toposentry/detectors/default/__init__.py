"""Holds the default detector, with one module for each kind of evidence."""

from toposentry.detectors.default.detector import DefaultDetector
from toposentry.detectors.default.evidence import Evidence, Observations

__all__ = ["DefaultDetector", "Evidence", "Observations"]
