"""The loop that watches a folder. It reports each file once, and again if its content changes.

That is true across restarts too, because progress is saved in a database, the journal. An upload is one
content of one file, and the inbox is the queue of uploads that have not been reported yet.
"""

import json
import os
import threading
import time
from collections.abc import Collection, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from toposentry.results import Arrival, Skipped, Unreadable
from toposentry.serving.monitor import Monitor
from toposentry.serving.watch.inbox import Inbox, Upload
from toposentry.serving.watch.journal import Done, Journal
from toposentry.serving.watch.log import Log
from toposentry.serving.watch.uploads import Scored, digest, score

# The folder is polled, because network drives and linked folders send no file system events.
_MIN_PAUSE, _MAX_PAUSE = 0.1, 1.0
# A missing file is forgotten only after this many seconds, because its drive may be away for a moment.
_FORGOTTEN_AFTER = 3_600
_MAX_CRASHES = 3


@dataclass
class Watch:
    """Scores the files that arrive in `folder`, and writes a line for each image to `log`.

    `ignored` lists the watch's own files, such as its log. A file is read once it has not changed for
    `settle` seconds, or if it is still changing after a further `patience` seconds.
    """

    monitor: Monitor
    folder: Path
    journal: Journal
    log: Log
    ignored: Collection[Path]
    settle: float
    patience: float
    _crashes: dict[str, int] = field(default_factory=dict)
    _missing_since: dict[bytes, float] = field(default_factory=dict)

    def run(self, *, once: bool) -> Generator[Arrival]:
        """Yield each result once it is logged. Run for ever, or with `once` until no file is waiting."""
        if state := self.journal.state():
            self.monitor.restore(state)
        self._crashes = json.loads(self.journal.fact("reading") or b"{}")
        self.log.resume(left := self.journal.fact("lines"))
        self.journal.set_fact("lines", b"")
        yield from map(Arrival.from_json, left.splitlines())
        names = {path.name for path in self.ignored}

        def is_own(path: Path) -> bool:
            return path.name in names and path.resolve() in self.ignored

        inbox = Inbox(
            self.folder, self.journal.done, is_own, settle=self.settle, patience=self.patience, once=once
        )
        with _polling(inbox) as polling:
            last_cleanup = -float("inf")
            while not (once and inbox.is_empty):
                uploads = inbox.take(self.monitor.model.inference_batch_size)
                # Files that were being read during a crash are retried one by one, to find its cause.
                is_suspect = any(os.fsdecode(upload.name) in self._crashes for upload in uploads)
                if uploads:
                    yield from self._report(inbox, uploads[:1] if is_suspect else uploads)
                if wait([polling], timeout=0 if uploads else _MIN_PAUSE).done:
                    polling.result()
                if time.monotonic() - last_cleanup > _FORGOTTEN_AFTER / 60:
                    self._forget(inbox, last_cleanup := time.monotonic())

    def _report(self, inbox: Inbox, uploads: list[Upload]) -> list[Arrival]:
        """Score `uploads`, save the progress, write their lines to the log, and return their arrivals."""
        files = {upload: Done(str(upload.version), digest(upload)) for upload in uploads}
        scored = self._score([upload for upload in uploads if self._is_new(upload, files[upload])])
        in_place = (upload for upload in uploads if upload.snapshot is None and upload.fate is None)
        if any(str(inbox.listing.version(upload.name)) != files[upload].version for upload in in_place):
            return []  # One changed as it was read. The inbox will notice, and hand out the others again.
        failed = {file.path for file in scored.left_out if not isinstance(file, Skipped)}
        failed -= (judged := {image.path for part in scored.parts for image in part.images})
        postponed = {str(one.path) for one in uploads if str(one.path) in failed and inbox.postpone(one)}
        inside = tuple(path + mark for path in postponed for mark in "/[")
        if any(path.startswith(inside) for path in (*judged, *(file.path for file in scored.left_out))):
            # A half-written archive gets no lines yet, or its first members would be reported twice. The
            # inbox will hand out the other files again.
            return []
        files = {upload: done for upload, done in files.items() if str(upload.path) not in postponed}
        left_out = [file for file in scored.left_out if file.path not in postponed]
        arrivals = self.monitor.record(scored.parts, left_out)
        lines = "".join(arrival.to_json() for arrival in arrivals).encode()
        # A file that went before it was read gets an empty record, so that it is read if it comes back.
        blank = {one.name: Done("", b"") for one in files if one.fate and one.snapshot is None}
        finished = {one.name: done for one, done in files.items()} | blank
        # The journal holds the lines until the log has all of them, so a failed write loses none.
        self.journal.commit(finished, self.monitor.state(), lines)
        self.log.append(lines)
        self.journal.set_fact("lines", b"")
        inbox.finish(files)
        for upload in files:
            self._crashes.pop(os.fsdecode(upload.name), None)
        return arrivals

    def _is_new(self, upload: Upload, found: Done) -> bool:
        done = self.journal.done.get(upload.name)
        return done is None or done.digest != found.digest or bool(upload.fate and not found.digest)

    def _score(self, uploads: list[Upload]) -> Scored:
        """Score `uploads`, unless they have crashed the process too often.

        The journal names the files while they are read, because one may crash a decoder or use up all the
        memory.
        """
        crashes = {name: self._crashes.get(name, 0) for name in (os.fsdecode(one.name) for one in uploads)}
        if any(count >= _MAX_CRASHES for count in crashes.values()):
            reason = f"the watch crashed or was killed {_MAX_CRASHES} times while reading it"
            return Scored([], [Unreadable(str(upload.path), reason) for upload in uploads])
        if not uploads:
            return Scored()
        blamed = {name: count + (len(uploads) == 1) for name, count in crashes.items()}
        self.journal.set_fact("reading", json.dumps(blamed).encode())
        try:
            return score(self.monitor, uploads)
        finally:
            self.journal.set_fact("reading", b"")

    def _forget(self, inbox: Inbox, now: float) -> None:
        """Remove files from the journal once they have been missing for an hour."""
        missing = self.journal.done.keys() - inbox.listing.inodes.keys()
        self._missing_since = since = {name: self._missing_since.get(name, now) for name in missing}
        self.journal.forget([name for name in missing if now - since[name] > _FORGOTTEN_AFTER])


@contextmanager
def _polling(inbox: Inbox) -> Iterator[Future[None]]:
    """Poll the folder on a thread, so that files which come and go while the model runs are seen too."""

    def keep_polling() -> None:
        pause = _MIN_PAUSE
        while not stop.wait(pause):
            start = time.monotonic()
            inbox.poll()
            pause = min(max(_MIN_PAUSE, 4 * (time.monotonic() - start)), _MAX_PAUSE)

    inbox.poll()
    stop = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        try:
            yield pool.submit(keep_polling)
        finally:
            stop.set()
