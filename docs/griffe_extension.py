"""Adapt Griffe, which reads the docstrings for the site's Python reference."""

import logging

from griffe import Extension


class FailOnWarning(logging.Handler):
    """Stops the build at a warning about a docstring, which `zensical build --strict` would only print."""

    def emit(self, record: logging.LogRecord) -> None:
        raise RuntimeError(record.getMessage())


logging.getLogger().addHandler(FailOnWarning(logging.WARNING))


class DoctestSections(Extension):
    """Renames each `Example:` section to `Examples:`, the only title under which Griffe parses doctests."""

    def on_instance(self, *, obj, **_) -> None:
        if obj.docstring:
            obj.docstring.value = obj.docstring.value.replace("\nExample:\n", "\nExamples:\n")
