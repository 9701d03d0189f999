"""Batch detectors: two-sample tests of whether a whole batch comes from the clean source."""
