"""Streaming the images out of containers, which are zip archives, tar archives and Parquet tables.

A container is a sequence of parts: an archive's members, or a table's rows. They are numbered from 0, so that
a caller can ask for only some of them. An archive's member is treated as the same file in a folder would be.
"""

import io
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Literal, cast

from toposentry.errors import ToposentryError, first_line, import_extra
from toposentry.images import limits
from toposentry.images.archives import Member, is_tar, tar_members, zip_members
from toposentry.images.array_files import array_rows, is_array_file, read_array_file
from toposentry.images.contents import is_named_as_container, is_named_as_image
from toposentry.images.decode import DecodedImage
from toposentry.images.encoded import File, FileInMemory, held_bytes, open_binary
from toposentry.images.files import is_image
from toposentry.images.limits import Budget, LimitError, check_file_size, read_whole
from toposentry.images.pipes import Pipe
from toposentry.images.sidecars import with_labels
from toposentry.results import Skipped, Unreadable

Kind = Literal["zip", "tar", "parquet"]
# An entry is one image, one file that may be an image, or the reason why there is none.
Entry = FileInMemory | DecodedImage | Unreadable
_HEAD_BYTES, _STREAM_HEAD_BYTES = 512, 1 << 20
_MAX_NAME = 1_000
_SIDECAR_SUFFIXES = ".cls", ".json", ".txt", ".xml", ".csv", ".md"


@dataclass(frozen=True)
class _Part:
    """A member or a row. `read` works until the next part is listed, and gives one entry if `is_single`."""

    read: Callable[[], Iterable[Entry]]
    is_single: bool = True


@dataclass(frozen=True)
class ContainerFile:
    """A container on disk.

    Attributes:
        path: The file's path.
        wanted: The numbers of the parts to read, in increasing order, or None for all of them.
        size: The number of entries, if it is known without reading them.
    """

    path: Path
    wanted: Sequence[int] | None = None
    size: int | None = None

    def read(self) -> Iterator[tuple[int, Entry]]:
        """Yield each entry with the number of its part. A fault of the whole file counts as one last part."""
        return with_labels(_entries(str(self.path), self._parts(), self.wanted))

    def count_parts(self) -> int:
        """Return the number of parts, without reading them. A compressed tar is decompressed for that."""
        count = 0
        try:
            for _ in self._parts():
                count += 1
        except Exception:  # `read` says what is wrong.
            return count + 1
        return count

    def _parts(self) -> Iterator[_Part]:
        with self.path.open("rb") as file:
            yield from _parts(str(self.path), file, _budget_for(file), 1)


def find_container(path: Path) -> ContainerFile | None:
    """Return the container at `path`, or None if the file is none.

    A file that is named as an image is not opened here. If it is no image, its decoding will say what it is.
    """
    kind = None
    with suppress(OSError):
        if not is_named_as_image(path) and path.is_file():
            with path.open("rb") as file:
                kind = _kind_of(file)
    if kind is None:
        return None
    # A tar archive has no index, so counting its members would take a pass over it.
    with suppress(Exception):  # `read` says what is wrong.
        if kind != "tar" and all(singles := [part.is_single for part in ContainerFile(path)._parts()]):
            return ContainerFile(path, size=len(singles))
    return ContainerFile(path)


def is_container(file: File) -> bool:
    """Return whether a file's content is a container."""
    with open_binary(file) as opened:
        return _kind_of(opened) is not None


def read_given(name: str, file: IO[bytes], class_index: int | None) -> Iterator[Entry]:
    """Yield the entries of a binary file that the caller gave, which is one image or else a container.

    A file that can seek is read from its start, and is put back where it was.
    """
    try:
        if getattr(file, "seekable", bool)():
            position = file.tell()
            try:
                file.seek(0)
                yield from _read_seekable(name, file, class_index)
            finally:
                file.seek(position)
        elif _can_stream(pipe := Pipe(file, _STREAM_HEAD_BYTES)):
            yield from _unnumbered(name, _streamed_parts(name, pipe, Budget(pipe.tell), 1))
        else:
            yield from _read_seekable(name, io.BytesIO(read_whole(cast(IO[bytes], pipe))), class_index)
    except Exception as error:  # The caller's file may raise anything, as when a connection is lost.
        yield Unreadable(name, first_line(error))


def read_named(name: str, content: bytes) -> Iterator[Entry]:
    """Yield the entries of a file in memory, exactly as if it lay in a folder under the path `name`."""
    path = Path(name)
    if is_array_file(path, content):
        yield from _array_entries(name, content)
    elif not is_named_as_image(path) and is_container(content):
        yield from _unnumbered(name, _parts(name, io.BytesIO(content), Budget(content.__len__), 1))
    else:
        yield FileInMemory(name, content, None, path.parent.name, may_skip=True)


def _read_seekable(name: str, file: IO[bytes], class_index: int | None) -> Iterator[Entry]:
    if _kind_of(file) is None:
        yield FileInMemory(name, read_whole(file), class_index)
    else:
        yield from _unnumbered(name, _parts(name, file, _budget_for(file), 1))


def _kind_of(file: IO[bytes]) -> Kind | None:
    """Return the kind of container that a file is, if any. The file is left at its start."""
    head, kind = Pipe(file, _HEAD_BYTES).head, cast(Kind | None, None)
    if is_tar(head):
        kind = "tar"
    elif re.match(rb"PAR1[\x00-\x1f]", head):
        kind = "parquet"
    # A zip archive's index is at its end, and anything may come before its members.
    elif head.startswith(b"PK\3\4") or zipfile.is_zipfile(file):
        kind = "zip"
    file.seek(0)
    return kind


def _can_stream(pipe: Pipe) -> bool:
    """Return whether a stream is a long tar archive, the one kind of container that needs no seeking."""
    return len(pipe.head) == _STREAM_HEAD_BYTES and is_tar(pipe.head) and not is_image(pipe.head)


def _budget_for(file: IO[bytes]) -> Budget:
    file.seek(0, io.SEEK_END)
    size = file.tell()
    file.seek(0)
    return Budget(lambda: size)


def _unnumbered(name: str, parts: Iterator[_Part]) -> Iterator[Entry]:
    return (entry for _, entry in with_labels(_entries(name, parts, None)))


def _entries(name: str, parts: Iterator[_Part], wanted: Sequence[int] | None) -> Iterator[tuple[int, Entry]]:
    """Yield the entries of the `wanted` parts, each with its number, and last any fault of the whole."""
    number, chosen = 0, None if wanted is None else set(wanted)
    try:
        for part in parts:
            if chosen is None or number in chosen:
                yield from ((number, entry) for entry in part.read())
            if wanted is not None and number == wanted[-1]:
                return
            number += 1
        if wanted is not None:
            raise ToposentryError("it changed while it was being read")
    except Exception as error:  # Archive readers and decompressors raise many types on damaged files.
        yield number, Unreadable(name, _reason(error))


def _reason(error: Exception) -> str:
    if isinstance(error, ToposentryError):
        return str(error)
    if isinstance(error, NotImplementedError):
        return f"it is packed in a way that is not supported ({first_line(error)}); pack it again"
    if isinstance(error, OSError) and error.errno:
        return first_line(error)
    return f"it is cut short or damaged ({first_line(error)}); copy it again"


def _parts(name: str, file: IO[bytes], budget: Budget, depth: int) -> Iterator[_Part]:
    """Yield the parts of a container that can seek. It lies inside `depth - 1` others."""
    kind, has_image = _kind_of(file), is_image(file)
    if has_image:
        # Some files are valid both as an image and as an archive, and a service may take them for either.
        yield _Part(partial(_whole_file, name, file))
    file.seek(0)
    parts: Iterator[_Part]
    if kind == "zip":
        parts = _member_parts(name, zip_members(file, budget, follows_image=has_image), budget, depth)
    elif kind == "tar":
        parts = _streamed_parts(name, file, budget, depth)
    elif kind == "parquet":
        parts = _row_parts(name, file, budget)
    else:
        raise ToposentryError("it changed while it was being read")
    if (first := next(parts, None)) is not None:
        yield first
        yield from parts
    elif not has_image:
        yield _Part(lambda: [Skipped(name, "it holds no image")])


def _whole_file(name: str, file: IO[bytes]) -> list[Entry]:
    file.seek(0)
    return [FileInMemory(name, read_whole(file))]


def _streamed_parts(name: str, file: IO[bytes] | Pipe, budget: Budget, depth: int) -> Iterator[_Part]:
    head = file.head if isinstance(file, Pipe) else file.read(_HEAD_BYTES)
    file.seek(0)
    return _member_parts(name, tar_members(cast(IO[bytes], file), head, budget), budget, depth)


def _row_parts(name: str, file: IO[bytes], budget: Budget) -> Iterator[_Part]:
    import_extra("pyarrow.parquet", "parquet")
    from toposentry.images.tables import Table

    table = Table(name, file, budget)
    return (_Part(read, table.has_one_image) for read in table.rows())


def _member_parts(name: str, members: Iterator[Member], budget: Budget, depth: int) -> Iterator[_Part]:
    """Yield a part for each member, under a unique name that cannot seem to lie outside the archive."""
    uses = Counter[str]()
    for member in members:
        steps = [step for step in re.split(r"[/\\]", member.name[-_MAX_NAME:]) if step not in ("", ".")]
        path = PurePosixPath(*("%2E%2E" if step == ".." else step for step in steps or ["unnamed"]))
        unique = path
        while uses[str(unique)]:
            uses[str(path)] += 1
            unique = path.parent / f"{path.stem} ({uses[str(path)]}){path.suffix}"
        uses[str(unique)] = 1
        class_name = path.parent.name or PurePosixPath(name).name.partition(".")[0]
        read = partial(_read_member, f"{name}/{unique}", class_name, member, budget, depth)
        yield _Part(read, is_named_as_image(path) or path.suffix in _SIDECAR_SUFFIXES)


def _read_member(name: str, class_name: str, member: Member, budget: Budget, depth: int) -> Iterator[Entry]:
    """Yield the entries of one member. Only a `LimitError` is raised, and any other fault is an entry."""
    path = PurePosixPath(name)
    try:
        with member.open() as opened:
            if member.size > limits.MAX_FILE_BYTES:
                if not _can_stream(pipe := Pipe(opened, _STREAM_HEAD_BYTES, budget.spend)):
                    check_file_size(member.size)
                yield from _nested(_streamed_parts(name, pipe, budget, depth + 1), depth)
                return
            content = opened.read(member.size + 1)
        if len(content) != member.size:
            raise EOFError(f"{len(content):,} bytes of {member.size:,}")
        if is_array_file(path, content):
            for entry in _array_entries(name, content):
                budget.spend(held_bytes(entry), 1)
                yield entry
        elif not is_named_as_image(path) and is_container(content):
            yield from _nested(_parts(name, io.BytesIO(content), budget, depth + 1), depth)
        elif content or is_named_as_image(path) or is_named_as_container(path):
            yield FileInMemory(name, content, None, class_name, may_skip=True)
        else:
            # Unlike an empty file in a folder, this cannot be an upload that has only begun.
            yield Skipped(name, "it is empty")
    except LimitError:
        raise
    except Exception as error:  # Archive readers and decompressors raise many types on damaged files.
        yield Unreadable(name, _reason(error))


def _nested(parts: Iterator[_Part], depth: int) -> Iterator[Entry]:
    if depth >= limits.MAX_DEPTH:
        raise ToposentryError(
            f"it is past the limit of {limits.MAX_DEPTH} archives inside one another; unpack the outer ones"
        )
    for part in parts:
        yield from part.read()


def _array_entries(name: str, content: bytes) -> Iterator[Entry]:
    try:
        batch = read_array_file(content)
    except ToposentryError as error:
        yield Unreadable(name, str(error))
    else:
        rows = range(len(batch.images))
        yield from array_rows(batch, rows, name, iter(rows), in_folder=True)
