"""The `toposentry` command, which turns arguments into library calls and results into an exit status."""

from toposentry.cli.app import main

__all__ = ["main"]
