"""Fitting a sentry, scanning with it, and its file."""

from toposentry.sentry.sentry import Sentry

__all__ = ["Sentry"]
