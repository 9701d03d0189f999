"""The log to which the `watch` command writes one line of JSON for each image."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from toposentry.errors import ToposentryError, first_line


class Log:
    """Appends to the file `target`, or to an open stream such as standard output.

    `path` is the regular file that receives the lines, or None for a pipe or a device. If that file is
    renamed or deleted, as by logrotate, the next lines go to a new file at `path`.
    """

    def __init__(self, target: Path | BinaryIO) -> None:
        self._name = target if isinstance(target, Path) else "standard output"
        self._owns_stream = False
        self.path: Path | None = None
        if isinstance(target, Path):
            with self._explaining_errors():
                self._open(target)
            self.path = target if target.is_file() else None
        else:
            self._stream = target
            with suppress(OSError):
                path = Path(f"/dev/fd/{target.fileno()}").resolve()
                self.path = path if path.is_file() else None

    def append(self, lines: bytes) -> None:
        """Write all of `lines`. If the log is a file, return only when they have reached the disk."""
        with self._explaining_errors():
            while lines:
                if self.path and self._is_rotated(self.path):
                    self.close()
                    self._open(self.path)
                self._stream.write(lines)
                self._stream.flush()
                if self.path is None:
                    return
                os.fsync(self._stream.fileno())
                # The lines are written again if the file was deleted in the meantime.
                if os.fstat(self._stream.fileno()).st_nlink or not self._is_rotated(self.path):
                    return

    def resume(self, lines: bytes) -> None:
        """Append the part of `lines` that an interrupted run did not get to write."""
        end = b""
        with suppress(OSError):
            if self.path and lines:
                with self.path.open("rb") as file:
                    file.seek(max(0, self.path.stat().st_size - len(lines)))
                    end = file.read()
        starts = [0, *(place + 1 for place, byte in enumerate(end) if byte == ord("\n"))]
        rests = (lines[len(end) - start :] for start in starts if lines.startswith(end[start:]))
        # If the file ends in part of some other line, ours must not be joined to it.
        self.append(next(rests, b"\n" + lines))

    def close(self) -> None:
        """Close the file if this log opened it. A stream that the caller gave stays open."""
        if self._owns_stream:
            # Only a write that has already been reported as failed can leave anything to flush.
            with suppress(OSError):
                self._stream.close()

    def _open(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._stream, self._owns_stream = path.open("ab"), True

    def _is_rotated(self, path: Path) -> bool:
        try:
            return not os.path.samestat(path.stat(), os.fstat(self._stream.fileno()))
        except FileNotFoundError:
            return True

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ToposentryError(
                f"cannot write to {self._name}: {first_line(error)}; mend that, and start again to resume"
            ) from error
