"""Holds the published per-image detectors that the default detector is compared with."""
