"""Listing the members of zip and tar archives, in the order in which they are stored.

Nothing is written to disk, and a member's name is never used as a path.
"""

import re
import stat
import struct
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zstd
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import IO, Any, cast

from toposentry.errors import ToposentryError
from toposentry.images import limits
from toposentry.images.limits import Budget, LimitError, check_members
from toposentry.images.pipes import Pipe

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    # The second form is the skippable frame with which parallel compressors begin.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": zstd.open,
}
_MAX_ZIP_INDEX_BYTES, _MAX_TAR_HEADER_BYTES = 256 << 20, 1 << 20
# These fields are applied anew to every member.
_MAX_GLOBAL_FIELDS = 64
# A zip member has a header of 30 bytes, which ends with the lengths of the two fields that follow it. After
# its data come up to 24 bytes with its sizes.
_ZIP_HEADER, _MAX_ZIP_TRAILER = struct.Struct("<26x2H"), 24
_LINK = "it is a link or a device, which is not followed; pack the file itself"
_UNLISTED = "it holds data that its index does not list, which was not read; pack it again"


@dataclass(frozen=True)
class Member:
    """A file in an archive. `open` works until the next one is listed, and raises an error for a bad one."""

    name: str
    size: int
    open: Callable[[], IO[bytes]]


def is_tar(head: bytes) -> bool:
    """Return whether a file that begins with `head` is a tar archive, or is compressed and so may be one."""
    return _has_tar_header(head) or any(re.match(signature, head) for signature in _DECOMPRESSORS)


def zip_members(file: IO[bytes], budget: Budget, *, follows_image: bool) -> Iterator[Member]:
    """Yield the files in a zip archive. Then raise an error if it has data that belongs to none of them.

    A program that reads the archive from its start, and not by its index, could find more members there. With
    `follows_image`, the data before the first member is an image that has been accounted for.
    """
    guarded = _Guarded(file)
    guarded.allow(_MAX_ZIP_INDEX_BYTES, is_zip_index=True)
    with zipfile.ZipFile(cast(IO[bytes], guarded)) as archive:
        guarded.allow(None)
        infos = sorted(archive.infolist(), key=lambda info: info.header_offset)
        # A larger member is refused unread, unless it is a tar archive, which is counted as it is read.
        budget.spend(
            sum(info.file_size for info in infos if info.file_size <= limits.MAX_FILE_BYTES), len(infos)
        )
        for info in infos:
            if info.file_size or not info.filename.endswith(("/", "\\")):
                yield Member(info.filename, info.file_size, partial(_open_zip_member, archive, info))
        starts = [*(info.header_offset for info in infos), archive.start_dir]
        if starts[0] > _MAX_ZIP_TRAILER and not follows_image:
            raise ToposentryError(_UNLISTED)
        for info, (start, end) in zip(infos, pairwise(starts), strict=True):
            file.seek(start)
            header_size = _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size)))
            if end - start > header_size + info.compress_size + _MAX_ZIP_TRAILER:
                raise ToposentryError(_UNLISTED)


def _open_zip_member(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> IO[bytes]:
    if info.flag_bits & 1:
        raise ToposentryError("it is encrypted; pack it without a password")
    if stat.S_ISLNK(info.external_attr >> 16):
        raise ToposentryError(_LINK)
    return archive.open(info)


def tar_members(file: IO[bytes], head: bytes, budget: Budget) -> Iterator[Member]:
    """Yield the files in a plain or compressed tar archive. Then raise an error unless it ends properly.

    `head` is the start of `file`, which is only read forwards.
    """
    if not _has_tar_header(head):
        decompress = next(opener for signature, opener in _DECOMPRESSORS.items() if re.match(signature, head))
        pipe = Pipe(decompress(file), tarfile.BLOCKSIZE)
        if not _has_tar_header(pipe.head):
            raise ToposentryError(
                "it is compressed, and holds no tar archive; unpack it, and scan the result"
            )
        file = cast(IO[bytes], pipe)
    guarded = _Guarded(file)
    guarded.allow(_MAX_TAR_HEADER_BYTES)
    with tarfile.TarFile(fileobj=cast(IO[bytes], guarded), stream=True) as archive:
        end = 0
        while (info := archive.next()) is not None:
            # A sparse member's size may be more or less than the room that it takes.
            budget.spend(max(info.size, archive.offset - end), 1)
            end = archive.offset
            if len(archive.pax_headers) > _MAX_GLOBAL_FIELDS:
                raise LimitError(
                    f"its global header is over the limit of {_MAX_GLOBAL_FIELDS} fields; pack it again"
                )
            guarded.allow(None)
            if not info.isdir():
                yield Member(info.name, info.size, partial(_open_tar_member, archive, info))
            guarded.allow(_MAX_TAR_HEADER_BYTES)
    # The tarfile module takes a missing or damaged header for the end, which should be a block of zeros.
    if guarded.last != bytes(tarfile.BLOCKSIZE):
        raise ToposentryError("it is cut short or damaged, so members may be missing; copy it again")
    # Reading to the end also makes a decompressor verify its checksum.
    while chunk := file.read(1 << 20):
        budget.spend(len(chunk))
        if chunk.count(0) < len(chunk):
            raise ToposentryError(
                "more data follows its end, and was not read; keep each archive in its own file"
            )


def _open_tar_member(archive: tarfile.TarFile, info: tarfile.TarInfo) -> IO[bytes]:
    if not info.isreg() or (opened := archive.extractfile(info)) is None:
        raise ToposentryError(_LINK)
    return opened


def _has_tar_header(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


class _Guarded:
    """A file that limits how much a library reads into memory while it parses an index or a header.

    Attributes:
        last: What the latest read gave.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.seek, self.tell, self.last = file, file.seek, file.tell, b""
        self.allow(None)

    def allow(self, size: int | None, *, is_zip_index: bool = False) -> None:
        """Allow `size` more bytes to be read, or any number if that is None."""
        self._allowed, self._left, self._is_zip_index = size, size or 0, is_zip_index

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        self._left -= size
        if self._allowed is not None and self._left < 0:
            raise LimitError(
                f"its index or a header is over the limit of {self._allowed >> 20} MiB; pack it again"
            )
        self.last = self._file.read(size)
        if self._is_zip_index:
            # Counting the entries' signatures is far quicker than parsing them.
            check_members(self.last.count(b"PK\1\2"))
        return self.last
