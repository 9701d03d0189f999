"""Judging images as they arrive, with an alarm for when attacks begin."""

import copy
import math
import threading
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from toposentry.arrays import Arrays, Floats, add_prefix, join, strip_prefix, take
from toposentry.errors import ToposentryError
from toposentry.images import Images, ImageStream
from toposentry.images.stream import as_stream
from toposentry.results import Arrival, Unreadable
from toposentry.sentry.calibration import DEFAULT_ALPHA, check_rate
from toposentry.sentry.copies import first_frames
from toposentry.sentry.scanning import ScoredImages, judge
from toposentry.sentry.sentry import Sentry
from toposentry.serving.alarm import DEFAULT_RUN_LENGTH, Alarm

_MAX_RECENT = 1_000


class Monitor:
    """On a clean stream, false alarms are on average at least `run_length` images apart.

    That holds for at least 95% of fits. `alpha` is for each image's own verdict, and does not affect alarms.
    """

    def __init__(
        self, sentry: Sentry, *, alpha: float = DEFAULT_ALPHA, run_length: float = DEFAULT_RUN_LENGTH
    ) -> None:
        if not isinstance(sentry, Sentry):
            raise ToposentryError(f"cannot monitor with a {type(sentry).__name__}; give a fitted Sentry")
        check_rate(alpha)
        self._alarm = Alarm(sentry.fitted.per_image(alpha)[1], run_length)
        self.model, self.fitted, self.alpha = sentry.model, sentry.fitted, float(alpha)
        self._recent: Arrays = {}
        self._count, self._lock = 0, threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {**vars(self), "_alarm": copy.deepcopy(self._alarm), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def observe(self, images: Images) -> list[Arrival]:
        """One arrival for each image or frame, in order, and then one for each unreadable file."""
        stream = as_stream(images)
        return self.record(self.judge(stream), stream.unreadable)

    def judge(self, stream: ImageStream) -> list[ScoredImages]:
        """The first half of `observe`, which changes nothing."""
        return list(judge(self.model, self.fitted, stream, self.alpha, progress=False))

    def record(self, parts: list[ScoredImages], unreadable: Iterable[Unreadable]) -> list[Arrival]:
        images = [image for part in parts for image in part.images]
        scores = [pair for part in parts for pair in part.scores.T]
        sketches = [sketch for part in parts for sketch in part.sketches]
        is_first = first_frames([image.path for image in images], [image.frame for image in images])
        arrivals = []
        with self._lock:
            for row, image in enumerate(images):
                counted = bool(is_first[row]) and self._is_new(sketches[row], image.prediction)
                level, alarm = self._alarm.count(scores[row], is_copy=not counted)
                self._count += 1
                arrivals.append(Arrival(self._count, image, counted, level, alarm))
            for file in unreadable:
                self._count += 1
                arrivals.append(Arrival(self._count, file, False, self._alarm.level, None))
        return arrivals

    def _is_new(self, sketch: Floats, prediction: str) -> bool:
        """A copy renews its original's place among the recent images, so a slow video stays one group."""
        own: Arrays = {
            "sketches": sketch[None],
            "classes": np.array([zlib.crc32(ascii(prediction).encode())]),
        }
        recent = self._recent or take(own, slice(0))
        distances = np.linalg.norm(recent["sketches"] - sketch, axis=1)
        distances[recent["classes"] != own["classes"]] = math.inf
        self._recent = join([take(recent, np.flatnonzero(distances)[1 - _MAX_RECENT :]), own])
        return bool(distances.min(initial=math.inf) > self.fitted.radius)

    def state(self) -> Arrays:
        """All that it has learnt of the stream, for `restore`."""
        with self._lock:
            return {
                "count": np.array([self._count]),
                **self._alarm.state(),
                **add_prefix("recent", self._recent),
            }

    def restore(self, state: Arrays) -> None:
        """From a monitor of another fit, only the numbering carries on."""
        with self._lock:
            try:
                count = int(state["count"][0])
                if self._alarm.restore(state):
                    self._recent = strip_prefix("recent", state)
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise ToposentryError(
                    "this is not a monitor's state; give what Monitor.state returned"
                ) from error
            self._count = count
