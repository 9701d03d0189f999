"""Standard output and standard error that never lose a byte unnoticed.

Python's own streams ignore a short write when they are unbuffered. Rich and Typer answer a closed pipe by
exiting with 1, which here means attacked.
"""

import io
import os
import sys
from collections.abc import Buffer

from toposentry.errors import ToposentryError, first_line


class StandardStream(io.FileIO):
    """Writes all that it is given at once, or sets `has_failed`.

    A failure on standard output also raises. Standard error only carries remarks, so the work goes on.
    """

    has_failed = False

    def write(self, content: Buffer, /) -> int:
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
    """Put a `StandardStream` under `sys.stdout` and `sys.stderr`, and return those."""
    streams = []
    for name in ("stdout", "stderr"):
        # A stream that is closed, or is a Windows console or a Python caller's own object, is left alone.
        buffer = getattr(text := getattr(sys, name), "buffer", None)
        if isinstance(getattr(buffer, "raw", buffer), io.FileIO):
            text.flush()
            streams.append(stream := StandardStream(text.fileno(), "w", closefd=False))
            # A file name that the terminal's encoding lacks must not cost the verdict.
            setattr(
                sys, name, io.TextIOWrapper(stream, text.encoding, "backslashreplace", write_through=True)
            )
    return streams
