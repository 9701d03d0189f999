"""Finds what has changed under a folder, quickly enough to be asked several times a second."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from toposentry.errors import ToposentryError

_MIN_CHECKED_PER_CALL = 5_000
_MAX_CALLS_PER_ROTATION = 10


class Version(NamedTuple):
    """A file's modification time, status change time, size and inode. They change when the file does."""

    modified: int
    changed: int
    size: int
    inode: int

    def __str__(self) -> str:
        return " ".join(map(str, self))


class Listing:
    """Tracks the files under `folder` by their relative names. It follows links, as a scan does.

    Listing a folder is cheap, and shows every file that was added, removed or swapped for another. Finding a
    file that was rewritten in place takes one system call per file. In a large folder, each call to `changes`
    therefore checks only some of the files for that, in rotation.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._prefix = folder, os.fsencode(folder) + os.fsencode(os.sep)
        self.inodes: dict[bytes, int] = {}
        self._versions: dict[bytes, Version] = {}
        self._unchecked: list[bytes] = []

    def changes(self, urgent: Iterable[bytes]) -> dict[bytes, Version | None]:
        """Return the new version of each file that changed since the last call, or None for one that is gone.

        The files named in `urgent` are checked in this call, whether or not it is their turn.
        """
        if not self._folder.is_dir():
            raise ToposentryError(f"the folder {self._folder} is gone; restore it, and start again to resume")
        before, self.inodes = self.inodes, self._walk()
        self._unchecked = self._unchecked or list(self.inodes)
        count = max(_MIN_CHECKED_PER_CALL, len(self.inodes) // _MAX_CALLS_PER_ROTATION + 1)
        names = {
            *urgent,
            *self._unchecked[-count:],
            *(name for name, _ in before.items() ^ self.inodes.items()),
        }
        del self._unchecked[-count:]
        changes: dict[bytes, Version | None] = {}
        for name in names:
            version = self.version(name) if name in self.inodes else None
            if version is None:
                self._versions.pop(name, None)
                changes[name] = None
            elif version != self._versions.get(name):
                changes[name] = self._versions[name] = version
        return changes

    def version(self, name: bytes) -> Version | None:
        """Return a file's version, or None if it is gone. A broken link or a forbidden file has one."""
        for status in (os.stat, os.lstat):
            try:
                found = status(self._prefix + name)
            except FileNotFoundError:
                continue
            except OSError as error:
                return Version(0, error.errno or 0, 0, 0)
            return Version(found.st_mtime_ns, found.st_ctime_ns, found.st_size, found.st_ino)
        return None

    def _walk(self) -> dict[bytes, int]:
        """Return the inode of every file, by name.

        A folder that cannot be listed is returned as if it were a file, so that it is reported as unreadable.
        """
        inodes, separator = {}, os.fsencode(os.sep)
        folders = [(b"", frozenset[tuple[int, int]]())]
        while folders:
            folder, ancestors = folders.pop()
            try:
                # pathlib would make this walk ten times slower.
                status = os.stat(self._prefix + folder)  # noqa: PTH116
                if (identity := (status.st_dev, status.st_ino)) in ancestors:
                    continue
                with os.scandir(self._prefix + folder) as entries:
                    for entry in entries:
                        # Unlike the entry's own method, isdir does not raise on a link that leads to itself.
                        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                            folders.append((folder + entry.name + separator, ancestors | {identity}))
                        else:
                            inodes[folder + entry.name] = entry.inode()
            except OSError:
                inodes[folder.rstrip(separator) or b"."] = 0
        return inodes
