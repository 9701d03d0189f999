"""Looking at the start of a stream that cannot seek, such as a pipe, a request's body or a decompressor."""

import io
from collections.abc import Callable
from typing import IO

from toposentry.errors import ToposentryError


class Pipe(io.BufferedIOBase):
    """Reads a binary stream forwards, and never closes it. A read is short only at the stream's end.

    `on_read` is called with the size of each piece that is taken from the stream.

    Attributes:
        head: The first `head_size` bytes of the stream. `read` still begins with them.
    """

    def __init__(self, stream: IO[bytes], head_size: int, on_read: Callable[[int], object] = int) -> None:
        self._stream, self._on_read, self._position = stream, on_read, 0
        self.head = self._take(head_size)

    def readable(self) -> bool:
        """Return True."""
        return True

    def tell(self) -> int:
        """Return the number of bytes that `read` has given."""
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        """Return the next `size` bytes. A size is required, because the stream may be of any length."""
        if size is None or size < 0:
            raise io.UnsupportedOperation("a stream cannot be read whole")
        data = self.head[self._position : self._position + size]
        data += self._take(size - len(data))
        self._position += len(data)
        return data

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        """Move forwards to `position`, or to the end if that comes first."""
        if whence != io.SEEK_SET or position < self._position:
            raise io.UnsupportedOperation("a stream cannot seek backwards")
        while self._position < position and self.read(min(position - self._position, 1 << 20)):
            pass
        return self._position

    def _take(self, size: int) -> bytes:
        chunks = []
        while size and (chunk := self._stream.read(size)) != b"":
            if not isinstance(chunk, bytes | bytearray):
                raise ToposentryError(
                    'it does not give bytes; give a blocking file that was opened with "rb"'
                )
            self._on_read(len(chunk))
            chunks.append(chunk)
            size -= len(chunk)
        return b"".join(chunks)
