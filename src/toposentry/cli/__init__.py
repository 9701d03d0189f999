"""The `toposentry` command: arguments in, exit status out."""

from toposentry.cli.app import main

__all__ = ["main"]
