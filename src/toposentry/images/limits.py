"""The limits on archives and tables, which keep a small file from taking much memory or time."""

from collections.abc import Callable
from typing import IO

from toposentry.errors import ToposentryError

MAX_MEMBERS = 2_000_000
MAX_FILE_BYTES = 256 << 20
MAX_DEPTH = 3
# A container may expand to `MAX_RATIO` times its own size, or to `FREE_BYTES` if that is more.
MAX_RATIO, FREE_BYTES = 100, 256 << 20
# Even an empty member takes time and a row in the report, so it counts as this many bytes.
_MIN_MEMBER_BYTES = 4096


class LimitError(ToposentryError):
    """A container is past a limit, so nothing more is read from it, or from the containers around it."""


class Budget:
    """Counts the members and the expanded bytes of one container, including the containers inside it.

    `packed_size` returns the container's own size or, for a stream, how much of it has been read so far.
    """

    def __init__(self, packed_size: Callable[[], int]) -> None:
        self._packed_size, self._members, self._bytes = packed_size, 0, 0

    def spend(self, size: int, members: int = 0) -> None:
        """Count `size` more expanded bytes in so many new `members`, and raise an error past a limit."""
        self._members += members
        self._bytes += max(size, members * _MIN_MEMBER_BYTES)
        check_members(self._members)
        if self._bytes > (limit := max(FREE_BYTES, MAX_RATIO * self._packed_size())):
            raise LimitError(
                f"it expands past the limit of {limit >> 20:,} MiB for a file of its size; "
                "if you trust it, unpack it and scan the folder"
            )


def check_members(count: int) -> None:
    """Raise an error if a container has too many members or rows."""
    if count > MAX_MEMBERS:
        raise LimitError(f"it is over the limit of {MAX_MEMBERS:,} members or rows; split it")


def check_file_size(size: int) -> None:
    """Raise an error if a file is too large to be held in memory."""
    if size > MAX_FILE_BYTES:
        raise ToposentryError(
            f"it is over the limit of {MAX_FILE_BYTES >> 20} MiB for a file that is read into memory; "
            "save it as a file of its own, and scan that"
        )


def read_whole(file: IO[bytes]) -> bytes:
    """Return the rest of a file, or raise an error as soon as it is too large to be held in memory."""
    chunks, size = [], 0
    while chunk := file.read(1 << 20):
        check_file_size(size := size + len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)
