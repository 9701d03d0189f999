"""What a stream remembers between images. It needs no model, so it can live in a process of its own."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from toposentry.arrays import Arrays, Floats, add_prefix, join, strip_prefix, take
from toposentry.errors import ToposentryError
from toposentry.results import Arrival, ImageResult, Unreadable
from toposentry.sentry.calibration import Calibration
from toposentry.sentry.copies import first_frames
from toposentry.sentry.scanning import ScoredImages
from toposentry.sentry.traces import Trace
from toposentry.serving.alarm import Alarm
from toposentry.serving.probing import ProbingAlarm

_MAX_RECENT = 1_000


@dataclass(frozen=True)
class ScoredFrame:
    """One image or frame of a `ScoredImages`: its result, its two scores, its thumbnail and its trace.

    `sender` is the `sender_code` of whoever sent it.
    """

    result: ImageResult
    scores: Floats
    sketch: Floats
    trace: Trace
    sender: int


def scored_frames(parts: Iterable[ScoredImages], sender: int = 0) -> list[ScoredFrame]:
    """Split scored batches into their images and frames, in order."""
    return [
        ScoredFrame(*row, sender)
        for part in parts
        for row in zip(part.images, part.scores.T, part.sketches, part.traces, strict=True)
    ]


class StreamHistory:
    """The number of arrivals, the alarm's evidence and the recent images, for one fit of a sentry.

    Args:
        calibration: The scores of the fit's clean images.
        radius: The distance within which two thumbnails are near copies.
        run_length: The least average number of clean images between false alarms.
        probing: The alarm on probing. It does not depend on the fit, so several histories can share one.
    """

    def __init__(
        self, calibration: Calibration, radius: float, run_length: float, probing: ProbingAlarm
    ) -> None:
        self._probing = probing
        self._alarm, self._radius = Alarm(calibration, run_length), radius
        self._recent: Arrays = {}
        self._count = 0

    @property
    def level(self) -> float:
        """The evidence so far, as a share of what raises an alarm."""
        return self._alarm.level

    def record(self, frames: Sequence[ScoredFrame], unreadable: Iterable[Unreadable] = ()) -> list[Arrival]:
        """Add `frames` to the evidence. Return an arrival for each, and then for each unreadable file."""
        is_first = first_frames([one.result.path for one in frames], [one.result.frame for one in frames])
        arrivals = []
        for frame, begins_file in zip(frames, is_first, strict=True):
            counted = bool(begins_file) and self._is_new(frame.sketch, frame.result.prediction)
            level, alarm = self._alarm.count(frame.scores, is_copy=not counted)
            if self._probing.count(frame.trace, frame.sender, can_ring=alarm is None) >= 1:
                alarm = alarm or "probing"
            self._count += 1
            arrivals.append(Arrival(self._count, frame.result, counted, level, alarm))
        for file in unreadable:
            self._count += 1
            arrivals.append(Arrival(self._count, file, False, self.level, None))
        return arrivals

    def _is_new(self, sketch: Floats, prediction: str) -> bool:
        """Remember an image. Return False if it is a near copy of a recent one with the same prediction.

        Images are compared by their sketches, which are normalised 8 x 8 thumbnails. Copies are remembered
        too, so a slowly changing video remains one group. An exact copy replaces its original.
        """
        class_hash = zlib.crc32(ascii(prediction).encode())
        own: Arrays = {"sketches": sketch[None], "classes": np.array([class_hash])}
        recent = self._recent or take(own, slice(0))
        distances = np.linalg.norm(recent["sketches"] - sketch, axis=1)
        distances[recent["classes"] != own["classes"]] = math.inf
        self._recent = join([take(recent, np.flatnonzero(distances)[1 - _MAX_RECENT :]), own])
        return bool(distances.min(initial=math.inf) > self._radius)

    def state(self) -> Arrays:
        """Return the history as named arrays, for `restore`."""
        images = add_prefix("recent", self._recent) | add_prefix("traces", self._probing.state())
        return {"count": np.array([self._count]), **self._alarm.state(), **images}

    def restore(self, state: Arrays) -> None:
        """Continue from a saved `state`. One from another fit gives no evidence from scores."""
        try:
            count = int(state["count"][0])
            self._probing.restore(strip_prefix("traces", state))
            if self._alarm.restore(state):
                self._recent = strip_prefix("recent", state)
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ToposentryError(
                "this is not a monitor's state; give what Monitor.state returned"
            ) from error
        self._count = count
