"""Watching a folder: each file is scored once it is whole, and reported once, also across restarts."""

import hashlib
import os
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from toposentry.errors import ToposentryError
from toposentry.images import ImageStream
from toposentry.images.folders import walk
from toposentry.images.sources import survey_file
from toposentry.results import Arrival, Unreadable
from toposentry.sentry.journal import Done, Journal
from toposentry.sentry.monitor import Monitor

# Polling sees network drives and linked folders, which send no events.
_LEAST_PAUSE = 0.2
# A drive that is away for a moment looks as if its files were deleted.
_FORGOTTEN_AFTER = 3_600


@dataclass(frozen=True)
class _Waiting:
    version: str
    due: float
    has_failed: bool = False


@dataclass
class Watch:
    """A file is read once it has not changed for `settle` seconds.

    One that cannot be read may be half written, so it is reported only after `patience` seconds without a
    change. Lines go to `output`, which is the file `log` if that is known. `ignored` are our own files.
    """

    monitor: Monitor
    folder: Path
    journal: Journal
    output: BinaryIO
    log: Path | None
    ignored: Collection[Path]
    settle: float
    patience: float
    on_skip: Callable[[str], None]
    _waiting: dict[Path, _Waiting] = field(default_factory=dict)
    _missed: dict[bytes, float] = field(default_factory=dict)

    def run(self, *, once: bool) -> Iterator[Arrival]:
        """For ever, or with `once` until no file is waiting."""
        if state := self.journal.state():
            self.monitor.restore(state)
        self._write(_unwritten(left := self.journal.fact("lines"), self.log))
        yield from map(Arrival.from_json, left.splitlines())
        while True:
            start = time.monotonic()
            ready, size = self._look(), self.monitor.model.scan_size
            pause = max(_LEAST_PAUSE, 4 * (time.monotonic() - start))
            for first in range(0, len(ready), size):
                yield from self._score(ready[first : first + size])
            if once and not self._waiting:
                return
            if not ready:
                time.sleep(pause)

    def _look(self) -> list[Path]:
        """The files whose time has come, oldest first."""
        if not self.folder.is_dir():
            raise ToposentryError(f"the folder {self.folder} is gone; restore it, and start again to resume")
        found = (Path(entry.path) if isinstance(entry, Unreadable) else entry for entry in walk(self.folder))
        names, now, present, waiting = {path.name for path in self.ignored}, time.monotonic(), set(), {}
        for path in found:
            if path.name in names and path.resolve() in self.ignored:
                continue
            present.add(name := self._name(path))
            done, version = self.journal.done.get(name), _version(path)
            if version is not None and (done is None or done.version != version):
                known = self._waiting.get(path)
                waiting[path] = (
                    known if known and known.version == version else _Waiting(version, now + self.settle)
                )
        self._waiting = waiting
        self._missed = {name: self._missed.get(name, now) for name in self.journal.done.keys() - present}
        self.journal.forget([name for name, since in self._missed.items() if now - since > _FORGOTTEN_AFTER])
        ready = (path for path in waiting if waiting[path].due <= now)
        return sorted(ready, key=lambda path: int(waiting[path].version.split()[0]))

    def _score(self, paths: list[Path]) -> list[Arrival]:
        files = {path: Done(self._waiting[path].version, _digest(path)) for path in paths}
        known = {path: self.journal.done.get(self._name(path)) for path in paths}
        new = [path for path in paths if not (done := known[path]) or done.digest != files[path].digest]
        stream = ImageStream.part([survey_file(path) for path in new])
        parts = self.monitor.judge(stream)
        if len(steady := [path for path in paths if _version(path) == files[path].version]) < len(paths):
            return self._score(steady)
        failed = {Path(file.path) for file in stream.unreadable}
        failed -= {Path(image.path) for part in parts for image in part.images}
        for path in paths:
            if path in failed and not self._waiting[path].has_failed:
                self._waiting[path] = _Waiting(
                    files.pop(path).version, time.monotonic() + self.patience, True
                )
            else:
                del self._waiting[path]
        unreadable = [file for file in stream.unreadable if Path(file.path) not in self._waiting]
        arrivals = self.monitor.record(parts, unreadable)
        lines = "".join(arrival.to_json() for arrival in arrivals).encode()
        self.journal.commit(
            {self._name(path): done for path, done in files.items()}, self.monitor.state(), lines
        )
        self._write(lines)
        for name in stream.skipped:
            self.on_skip(name)
        return arrivals

    def _write(self, lines: bytes) -> None:
        self.output.write(lines)
        self.output.flush()
        if self.log is not None:
            os.fsync(self.output.fileno())
        self.journal.set_fact("lines", b"")

    def _name(self, path: Path) -> bytes:
        return os.fsencode(path.relative_to(self.folder))


def _version(path: Path) -> str | None:
    """Changes when the file does. None if it is gone."""
    for status in (os.stat, os.lstat):
        try:
            found = status(path)
        except FileNotFoundError:
            continue
        except OSError as error:
            return f"0 {error.errno}"
        return f"{found.st_mtime_ns} {found.st_ctime_ns} {found.st_size} {found.st_ino}"
    return None


def _digest(path: Path) -> bytes:
    """Tells new content from a new owner or time. Empty if it cannot be read."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return b""


def _unwritten(lines: bytes, log: Path | None) -> bytes:
    """What is left of `lines`, of which the `log` may end in a first part."""
    if log is None or not lines:
        return lines
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - len(lines)))
        end = file.read()
    starts = [0, *(place + 1 for place, byte in enumerate(end) if byte == ord("\n"))]
    return next((lines[len(end) - start :] for start in starts if lines.startswith(end[start:])), lines)
