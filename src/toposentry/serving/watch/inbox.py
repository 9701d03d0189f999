"""Tracks the files of a watched folder that have not been reported yet, and when each is ready to read."""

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
# A file that is renamed during a poll may show under its new name only at the next poll.
_RENAME_SECONDS = 0.5


@dataclass(eq=False)
class Upload:
    """One content of one file. A file that is overwritten gives a second upload.

    Attributes:
        name: The file's name, relative to the watched folder.
        path: The file's path.
        version: What the file system said of the file when this content was seen.
        snapshot: The file's bytes, or None if they could not be read or there was no room for them.
        since: When the file began to change, by `time.monotonic`.
        due: When the upload is ready to be read, by the same clock.
        has_failed: Whether one attempt to read it has already failed.
        fate: Why the file on disk no longer has this content, or None if it still does.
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
        """Return whether `later` continues this content, as when a file is written bit by bit."""
        if self.snapshot is not None and later.snapshot is not None:
            # Some programs first give a file its full length, in zeros.
            return later.snapshot.startswith(self.snapshot.rstrip(b"\0"))
        first, second = self.version, later.version
        return first.inode == second.inode and (first.modified == second.modified or first.size < second.size)


class Inbox:
    """Follows a folder. One thread calls `poll`, while another takes the uploads that are ready.

    A file is ready once it has not changed for `settle` seconds. The user's service may read it sooner, so a
    snapshot of its bytes is kept in memory from the first poll that finds it. The snapshot is scored even if
    the file is removed or replaced meanwhile.

    A file that is still changing after a further `patience` seconds is taken as it is. With `once`, such a
    file is then never taken again, so that the run can end. `done` lists the files that have been reported.
    They are ignored until they change. Files that `is_own` marks as the watch's own, such as its log, are
    always ignored.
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
        self._held_bytes = 0
        self._lock = threading.Lock()

    @property
    def is_empty(self) -> bool:
        """Whether no upload is waiting, ready or not."""
        with self._lock:
            return not (self._current or self._past)

    def poll(self) -> None:
        """Record every file that has been added, changed or removed since the last call."""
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
            waiting = chain(self._past, self._current.values())
            self._held_bytes = sum(len(upload.snapshot or b"") for upload in waiting)
            for name, version in changes:
                self._update(name, version, room)
            self._drop_renamed()

    def take(self, count: int) -> list[Upload]:
        """Return up to `count` uploads that are ready, oldest first. Each stays here until `finish`."""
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
                    ready[name].due = now + _RENAME_SECONDS  # The next poll will find what became of it.
                if not version or self._current.get(name) is not ready[name]:
                    del ready[name]
            return list(ready.values())

    def postpone(self, upload: Upload) -> bool:
        """Retry an unreadable upload later, as it may be half written. Return False if it gets no retry."""
        with self._lock:
            if upload.fate or upload.has_failed:
                return False
            upload.has_failed, upload.due = True, time.monotonic() + self._patience
            return True

    def finish(self, uploads: Iterable[Upload]) -> None:
        """Remove `uploads` that have been reported, and release their snapshots."""
        with self._lock:
            for upload in uploads:
                self._held_bytes -= len(upload.snapshot or b"")
                if self._current.get(upload.name) is upload:
                    del self._current[upload.name]
                elif upload in self._past:
                    self._past.remove(upload)

    def _update(self, name: bytes, version: Version | None, room: int) -> None:
        """Record that a file now has `version`, or is gone if that is None.

        Its bytes are kept if all snapshots together then fit in `room` bytes.
        """
        now, old = time.monotonic(), self._current.get(name)
        if version is None:
            if old:
                old.fate, old.due = "was removed", now + _RENAME_SECONDS
                self._past.append(self._current.pop(name))
            return
        if name in self._given_up or self._is_own(path := self._folder / os.fsdecode(name)):
            return
        held = self._held_bytes - len(old.snapshot or b"") if old else self._held_bytes
        snapshot = _read(path) if version.size <= min(MAX_SNAPSHOT_BYTES, room - held) else None
        self._held_bytes = held + len(snapshot or b"")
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
        """Forget uploads that were only renamed, so that each is reported once, under its last name."""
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
