"""Replacements for standard output and standard error that notice when any output is lost.

Python's own streams ignore a short write when they are unbuffered. Rich and Typer answer a closed pipe by
exiting with 1, which is toposentry's exit status for a batch that is attacked.
"""

import io
import os
import sys
from collections.abc import Buffer

from toposentry.errors import ToposentryError, first_line


class StandardStream(io.FileIO):
    """An unbuffered stream that writes every byte that it is given, or else sets `has_failed`.

    A failure on standard output also raises an error. Standard error carries no results, so after a failure
    there the work goes on.
    """

    has_failed = False

    def write(self, content: Buffer, /) -> int:
        """Write all of `content`, repeating the system call after a short write."""
        left = whole = memoryview(content).cast("B")
        try:
            while left:
                left = left[os.write(self.fileno(), left) :]
        except OSError as error:
            self.has_failed = True
            if self.fileno() == 1:
                raise ToposentryError(
                    f"cannot write to standard output: {first_line(error)}; send it where all of it fits"
                ) from error
        return len(whole)


def replace_standard_streams() -> list[StandardStream]:
    """Make `sys.stdout` and `sys.stderr` write through a `StandardStream` each, and return those streams."""
    streams = []
    for name in ("stdout", "stderr"):
        # A stream that is closed, or is a Windows console or a Python caller's own object, is left alone.
        buffer = getattr(text := getattr(sys, name), "buffer", None)
        if isinstance(getattr(buffer, "raw", buffer), io.FileIO):
            text.flush()
            streams.append(stream := StandardStream(text.fileno(), "w", closefd=False))
            # Escape what the terminal cannot encode, so that an odd file name does not crash the report.
            wrapper = io.TextIOWrapper(stream, text.encoding, "backslashreplace", write_through=True)
            setattr(sys, name, wrapper)
    return streams
