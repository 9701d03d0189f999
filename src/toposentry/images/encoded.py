"""Image files that are held in memory, and the functions that let them be read as files on disk are."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from toposentry.errors import ToposentryError

Bytes = bytes | bytearray | memoryview
# A file is either its path or its content.
File = Path | bytes


@dataclass(frozen=True)
class EncodedImage:
    """The bytes of one image file, with the name that its rows should have in a report.

    It is never skipped, and never opened as an archive, a table or an array file. If it cannot be decoded as
    an image, it is listed as unreadable with the cause. That makes it the form to use for uploads.

    Attributes:
        name: Any name for the image. It is never used as a path.
        content: The file's bytes.

    Example:
        >>> from toposentry.images import ImageStream
        >>> stream = ImageStream([EncodedImage("grey", b"P5 2 1 255 ab"), EncodedImage("notes", b"hello")])
        >>> [frame.path for frame in stream.frames(lambda pixels: pixels)]
        ['grey']
        >>> stream.unreadable[0].path
        'notes'
    """

    name: str
    content: bytes = field(repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not isinstance(self.content, Bytes):
            given = f"{type(self.name).__name__} and {type(self.content).__name__}"
            raise ToposentryError(f"EncodedImage takes a name and bytes, and got {given}")
        object.__setattr__(self, "content", bytes(self.content))


@dataclass(frozen=True)
class FileInMemory:
    """The content of one file that may be an image, ready for a decoding thread.

    `may_skip` is true for a file that was found in an archive or a folder, which is skipped if it clearly
    holds no image.
    """

    name: str
    content: bytes = field(repr=False)
    class_index: int | None = None
    class_name: str | None = None
    may_skip: bool = False


def open_binary(file: File) -> IO[bytes]:
    """Open a file for reading, whether it is on disk or in memory."""
    return file.open("rb") if isinstance(file, Path) else io.BytesIO(file)


def held_bytes(entry: object) -> int:
    """Return the size of the content or the pixels that an entry of a stream holds in memory."""
    if isinstance(entry, FileInMemory):
        return len(entry.content)
    return int(getattr(entry, "nbytes", 0))


def is_file_object(value: Any) -> bool:
    """Return whether `value` is an open file or stream."""
    return callable(getattr(value, "read", None))
