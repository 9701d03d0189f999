"""Fitting a sentry, scanning with it, and its file."""

from toposentry.sentry.calibration import DEFAULT_ALPHA
from toposentry.sentry.sentry import Sentry

__all__ = ["DEFAULT_ALPHA", "Sentry"]
