"""Finding what has changed under a folder, quickly enough to ask several times a second."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from toposentry.errors import ToposentryError

_MIN_CHECKED = 5_000
_MAX_TURNS = 10


class Version(NamedTuple):
    """What the file system says of a file. It changes when the file does."""

    modified: int
    changed: int
    size: int
    inode: int

    def __str__(self) -> str:
        return " ".join(map(str, self))


class Listing:
    """The files under `folder`, by their names relative to it. Links are followed, as in a scan.

    Reading a folder's names is cheap, and shows every file that was added, removed or swapped for another.
    Finding one that was rewritten in place takes a system call a file, so a large folder's files take turns.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._prefix = folder, os.fsencode(folder) + os.fsencode(os.sep)
        self.inodes: dict[bytes, int] = {}
        self._versions: dict[bytes, Version] = {}
        self._turns: list[bytes] = []

    def changes(self, urgent: Iterable[bytes]) -> dict[bytes, Version | None]:
        """The files that differ since the last call, with None if gone. The `urgent` wait for no turn."""
        if not self._folder.is_dir():
            raise ToposentryError(f"the folder {self._folder} is gone; restore it, and start again to resume")
        before, self.inodes = self.inodes, self._walk()
        self._turns = self._turns or list(self.inodes)
        count = max(_MIN_CHECKED, len(self.inodes) // _MAX_TURNS + 1)
        names = {*urgent, *self._turns[-count:], *(name for name, _ in before.items() ^ self.inodes.items())}
        del self._turns[-count:]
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
        """None if the file is gone. A broken link, or a file that cannot be examined, is still there."""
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
        """A folder that cannot be listed is given as a file, so that it is reported as unreadable."""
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
