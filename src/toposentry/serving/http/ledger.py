"""The one place that keeps the stream alarm, the metrics and the log, however many replicas there are."""

import asyncio
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, generate_latest

from toposentry.errors import ToposentryError
from toposentry.results import AlarmKind, printable, suspicion
from toposentry.serving.history import ScoredFrame, StreamHistory
from toposentry.serving.http.answers import StreamState
from toposentry.serving.http.refusals import CLIENT_LEFT, STATUSES
from toposentry.serving.http.saved_traces import load_alarm, save_alarm
from toposentry.serving.http.sentry_file import Fit

log = logging.getLogger("toposentry.serve")
# While replicas change over to a new sentry, results of the old one still arrive.
_FITS_KEPT = 2
_REVIEW = "Review the uploads that were flagged lately."
# If the frames of one upload raise several alarms, the first of these is reported.
_ALARM_ADVICE: dict[AlarmKind, str] = {
    "probing": "Find out who sent that upload, and stop answering them.",
    "attacked": _REVIEW,
    "altered": _REVIEW,
}


def log_to_stderr() -> None:
    """Write the service's log to standard error, with the time on each line."""
    (handler := logging.StreamHandler()).setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s %(message)s")
    )
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
    # The parser's warnings quote the bytes of a malformed upload.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)


class Recorder(Protocol):
    """What the service needs of a `Ledger`, which may be in another process."""

    async def record(
        self, fit: Fit, uploads: Sequence[Sequence[ScoredFrame]], batch_size: int
    ) -> list[StreamState]:
        """Add the frames of each finished upload to the alarm, and return its state after each upload."""

    async def save(self) -> None:
        """Write the alarm on probing to the state file, if it has changed."""

    async def exposition(self) -> bytes:
        """Return the metrics in Prometheus's text format."""

    def count_request(self, status: int, seconds: float) -> None:
        """Count one answer of `/v1/check`."""

    def note_sentry(self, name: str, refusal: str | None = None) -> None:
        """Note which sentry is in use after the file was read, and why the file was refused, if it was."""


class Ledger(Recorder):
    """Keeps the stream alarm and the metrics. No label of a metric comes from a request or from the model."""

    def __init__(self, run_length: float, state: Path) -> None:
        self._state, self._probing, self._saving = state, load_alarm(state), asyncio.Lock()
        self._saved_number, self._could_save = 0, True
        self._run_length, self._number, self._name = run_length, 0, ""
        self._histories: dict[str, StreamHistory] = {}
        registry = self._registry = CollectorRegistry()

        def counter(name: str, text: str, label: str, values: Sequence[object]) -> Counter:
            made = Counter(f"toposentry_{name}", text, [label], registry=registry)
            # A series that began at its first event would hide that event from Prometheus's `increase`.
            for value in values:
                made.labels(value)
            return made

        flagged = "attacked", "altered"
        self._requests = counter("requests", "Answers of /v1/check.", "status", (200, *STATUSES, CLIENT_LEFT))
        self._images = counter("images", "Uploads that got a verdict.", "verdict", ("clean", *flagged))
        self._alarms = counter("alarms", "Alarms of the stream.", "verdict", (*flagged, "probing"))
        self._reloads = counter("reloads", "Changes of the sentry's file.", "outcome", ("loaded", "refused"))
        self._seconds = Histogram(
            "toposentry_request_seconds", "Time from a request's start to its verdict.", registry=registry
        )
        self._batches = Histogram(
            "toposentry_batch_size",
            "Frames scored together.",
            buckets=[2**n for n in range(8)],
            registry=registry,
        )
        self._level = Gauge(
            "toposentry_alarm_level", "The alarm's evidence. It rings at 1.", registry=registry
        )
        self._is_stale = Gauge(
            "toposentry_sentry_stale",
            "1 if the file was refused and an older sentry serves.",
            registry=registry,
        )
        self._sentry = Info(
            "toposentry_sentry", "The start of the serving file's SHA-256.", registry=registry
        )

    async def record(
        self, fit: Fit, uploads: Sequence[Sequence[ScoredFrame]], batch_size: int
    ) -> list[StreamState]:
        if fit.name not in self._histories:
            self._histories = dict(list(self._histories.items())[1 - _FITS_KEPT :])
            self._histories[fit.name] = StreamHistory(
                fit.calibration, fit.radius, self._run_length, self._probing
            )
        history = self._histories[fit.name]
        states = [self._enter(history, frames) for frames in uploads]
        self._batches.observe(batch_size)
        self._level.set(history.level)
        # A ledger that Ray has restarted learns the sentry's name here.
        if not self._name:
            self.note_sentry(fit.name)
        return states

    def _enter(self, history: StreamHistory, frames: Sequence[ScoredFrame]) -> StreamState:
        arrivals = history.record(frames)
        self._number += 1
        self._images.labels(min((frame.result for frame in frames), key=suspicion).verdict).inc()
        raised = {arrival.alarm for arrival in arrivals}
        if alarm := next((kind for kind in _ALARM_ADVICE if kind in raised), None):
            self._alarms.labels(alarm).inc()
            log.warning("ALARM: %s, at upload %d. %s", alarm, self._number, _ALARM_ADVICE[alarm])
        level = max(arrival.level for arrival in arrivals)
        return StreamState(number=self._number, counted=arrivals[0].counted, level=level, alarm=alarm)

    async def save(self) -> None:
        async with self._saving:
            if (number := self._number) == self._saved_number:
                return
            try:
                await asyncio.to_thread(save_alarm, self._state, self._probing.state())
                self._saved_number, self._could_save = number, True
            except ToposentryError as error:
                # A sentry is often mounted read-only, and the service must still give verdicts.
                if self._could_save:
                    log.error(
                        "A restart will clear the alarm on probing: %s with --state", printable(str(error))
                    )
                self._could_save = False

    async def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def count_request(self, status: int, seconds: float) -> None:
        self._requests.labels(status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def note_sentry(self, name: str, refusal: str | None = None) -> None:
        self._is_stale.set(refusal is not None)
        if refusal is not None:
            self._reloads.labels("refused").inc()
            log.error("Refused the changed file, so sentry %s serves on: %s", name, printable(refusal))
        elif self._name and name != self._name:
            self._reloads.labels("loaded").inc()
            log.info("Loaded the changed file. Sentry %s now serves.", name)
        self._name = name
        self._sentry.info({"sha256": name})
