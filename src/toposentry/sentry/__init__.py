"""Fitting a sentry, scanning and monitoring with it, and its file."""

from toposentry.sentry.monitor import Monitor
from toposentry.sentry.sentry import Sentry

__all__ = ["Monitor", "Sentry"]
