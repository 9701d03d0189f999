"""Holds the batch detectors, which test whether a whole batch comes from the clean images' source."""
