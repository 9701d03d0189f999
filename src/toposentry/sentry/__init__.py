"""Fits a sentry, scans with it, and reads and writes its file."""

from toposentry.sentry.sentry import Sentry

__all__ = ["Sentry"]
