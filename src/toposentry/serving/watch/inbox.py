"""The files of a watched folder that still need a line, and when each is ready to be read."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Literal

from toposentry.serving.watch.journal import Done
from toposentry.serving.watch.listing import Listing, Version

MAX_SNAPSHOT_BYTES = 32 << 20
_MAX_HELD_BYTES = 256 << 20
# A file that is renamed during a look may show under its new name only at the next one.
_RENAME_SECONDS = 0.5


@dataclass(eq=False)
class Upload:
    """One content of one file, to be read once the clock passes `due`. It has been changing `since` then.

    `snapshot` holds its bytes, if there was room. A `fate` says why the file itself can no longer be read.
    """

    name: bytes
    path: Path
    version: Version
    snapshot: bytes | None
    since: float
    due: float
    has_failed: bool = False
    fate: Literal["was removed", "was replaced", "kept changing"] | None = None

    def is_start_of(self, later: Upload) -> bool:
        """Whether `later` holds all of this content, as when a file is written bit by bit."""
        if self.snapshot is not None and later.snapshot is not None:
            # Some programs first give a file its full length, in zeros.
            return later.snapshot.startswith(self.snapshot.rstrip(b"\0"))
        first, second = self.version, later.version
        return first.inode == second.inode and (first.modified == second.modified or first.size < second.size)


class Inbox:
    """Follows a folder. One thread calls `look`, while another takes the uploads that are ready.

    A file is ready once it has not changed for `settle` seconds. The service may read it sooner, so its bytes
    are kept from the moment it is seen, and are scored even if it is removed or replaced meanwhile. A file
    that is still changing after a further `patience` seconds is taken as it is. With `once`, that is the last
    time that it is taken, so that the run can end.
    """

    def __init__(
        self,
        folder: Path,
        done: Mapping[bytes, Done],
        is_own: Callable[[Path], bool],
        *,
        settle: float,
        patience: float,
        once: bool,
    ) -> None:
        self.listing = Listing(folder)
        self._folder, self._done, self._is_own = folder, done, is_own
        self._settle, self._patience, self._once = settle, patience, once
        self._current: dict[bytes, Upload] = {}
        self._past: list[Upload] = []
        self._given_up: set[bytes] = set()
        self._held = 0
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        with self._lock:
            return not (self._current or self._past)

    def look(self) -> None:
        """Take note of every file that has come, changed or gone."""
        # The files that are there at the start must leave room for the snapshots of those that arrive.
        room = _MAX_HELD_BYTES if self.listing.inodes else _MAX_HELD_BYTES // 2
        with self._lock:
            now = time.monotonic()
            unsettled = [name for name, upload in self._current.items() if upload.due > now]
        changes = [
            (name, version)
            for name, version in self.listing.changes(unsettled).items()
            if (done := self._done.get(name)) is None or done.version != str(version)
        ]
        changes.sort(key=lambda change: (change[1].modified if change[1] else 0, change[0]))
        with self._lock:
            self._held = sum(len(one.snapshot or b"") for one in chain(self._past, self._current.values()))
            for name, version in changes:
                self._update(name, version, room)
            self._drop_renamed()

    def take(self, count: int) -> list[Upload]:
        """Up to `count` uploads that are ready, oldest first. Each stays here until `finish`."""
        with self._lock:
            now, ready = time.monotonic(), dict[bytes, Upload]()
            for upload in chain(self._past, self._current.values()):
                if upload.due <= now and len(ready) < count:
                    ready.setdefault(upload.name, upload)
            # File times are coarse, so only the bytes can show that a file has not changed.
            for name in [name for name, upload in ready.items() if upload.fate is None]:
                if version := self.listing.version(name):
                    self._update(name, version, 2 * _MAX_HELD_BYTES)
                else:
                    ready[name].due = now + _RENAME_SECONDS  # The next look will find what became of it.
                if not version or self._current.get(name) is not ready[name]:
                    del ready[name]
            return list(ready.values())

    def postpone(self, upload: Upload) -> bool:
        """Give an unreadable file one more chance, as it may be half written. False if it has none left."""
        with self._lock:
            if upload.fate or upload.has_failed:
                return False
            upload.has_failed, upload.due = True, time.monotonic() + self._patience
            return True

    def finish(self, uploads: Iterable[Upload]) -> None:
        with self._lock:
            for upload in uploads:
                self._held -= len(upload.snapshot or b"")
                if self._current.get(upload.name) is upload:
                    del self._current[upload.name]
                elif upload in self._past:
                    self._past.remove(upload)

    def _update(self, name: bytes, version: Version | None, room: int) -> None:
        now, old = time.monotonic(), self._current.get(name)
        if version is None:
            if old:
                old.fate, old.due = "was removed", now + _RENAME_SECONDS
                self._past.append(self._current.pop(name))
            return
        if name in self._given_up or self._is_own(path := self._folder / os.fsdecode(name)):
            return
        held = self._held - len(old.snapshot or b"") if old else self._held
        snapshot = _read(path) if version.size <= min(MAX_SNAPSHOT_BYTES, room - held) else None
        self._held = held + len(snapshot or b"")
        new = Upload(name, path, version, snapshot, now, now + self._settle)
        if old:
            is_comparable = old.snapshot is not None and snapshot is not None
            if old.snapshot == snapshot if is_comparable else old.version == version:
                old.version, old.snapshot = version, old.snapshot if snapshot is None else snapshot
                return
            del self._current[name]
            had_settled = old.due <= now and not old.has_failed
            if not had_settled:
                new.since = old.since
            if (had_settled or old.snapshot is not None) and not old.is_start_of(new):
                old.fate, old.due = "was replaced", now
                self._past.append(old)
        if now - new.since > self._settle + self._patience:
            self._past.append(replace(new, fate="kept changing", due=now))
            new.since = now
            if self._once:
                self._given_up.add(name)
                return
        self._current[name] = new

    def _drop_renamed(self) -> None:
        """Uploads are often written under one name and then given another, which alone needs a line."""
        if not any(old.fate == "was removed" for old in self._past):
            return
        by_inode = {upload.version.inode: upload for upload in self._current.values()}

        def is_renamed(old: Upload) -> bool:
            new = by_inode.get(old.version.inode)
            return old.fate == "was removed" and new is not None and old.is_start_of(new)

        self._past = [old for old in self._past if not is_renamed(old)]


def _read(path: Path) -> bytes | None:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                content = file.read(MAX_SNAPSHOT_BYTES + 1)
            return content if len(content) <= MAX_SNAPSHOT_BYTES else None
    return None
