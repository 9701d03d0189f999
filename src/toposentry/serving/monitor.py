"""Judges images as they arrive, and raises an alarm when attacks begin."""

import copy
import threading
from collections.abc import Iterable
from typing import Any

from toposentry.arrays import Arrays
from toposentry.errors import ToposentryError
from toposentry.images import Images, ImageStream
from toposentry.images.stream import as_stream
from toposentry.results import Arrival, Unreadable
from toposentry.sentry.calibration import DEFAULT_ALPHA, check_rate
from toposentry.sentry.scanning import ScoredImages, judge
from toposentry.sentry.sentry import Sentry
from toposentry.sentry.traces import sender_code
from toposentry.serving.alarm import DEFAULT_RUN_LENGTH
from toposentry.serving.history import StreamHistory, scored_frames
from toposentry.serving.probing import ProbingAlarm


class Monitor:
    """Judges a stream of images one by one, and raises an alarm when attacks begin.

    Each image gets its own verdict, so some clean images are flagged by chance. The alarm instead adds up
    evidence across images. On a clean stream, false alarms are on average at least `run_length` images apart.
    That bound is estimated from the clean images that the sentry was fitted on, and is true for at least 95%
    of such sets.

    The alarm `probing` is separate. It rings when many near copies of one picture, among the last 100,000
    images, differ as an attacker's queries do and not as a camera's frames. Several threads can share one
    monitor.

    Args:
        sentry: A fitted sentry whose detector scores single images, as the default one does.
        alpha: The false positive rate of each image's own verdict. It does not affect the alarm.
        run_length: The least average number of clean images between false alarms. A higher value makes a true
            alarm come later.

    Example:
        >>> from toposentry import attack
        >>> from toposentry.demo.digits import digit_setup
        >>> digits = digit_setup(260)
        >>> monitor = Monitor(Sentry(digits.model, key=b"example").fit(digits.images[:200]))
        >>> any(arrival.alarm for arrival in monitor.observe(digits.images[200:230]))
        False
        >>> attacked = attack(digits.model, digits.images[230:], eps="32/255")
        >>> "attacked" in [arrival.alarm for arrival in monitor.observe([one.image for one in attacked])]
        True
    """

    def __init__(
        self, sentry: Sentry, *, alpha: float = DEFAULT_ALPHA, run_length: float = DEFAULT_RUN_LENGTH
    ) -> None:
        if not isinstance(sentry, Sentry):
            raise ToposentryError(f"cannot monitor with a {type(sentry).__name__}; give a fitted Sentry")
        check_rate(alpha)
        calibration = sentry.fitted.per_image(alpha)[1]
        self._history = StreamHistory(calibration, sentry.fitted.radius, run_length, ProbingAlarm())
        self.model, self.fitted, self.alpha = sentry.model, sentry.fitted, float(alpha)
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        with self._lock:
            return {**vars(self), "_history": copy.deepcopy(self._history), "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def observe(self, images: Images, sender: str | int | None = None) -> list[Arrival]:
        """Judge the next images of the stream, and add their scores to the alarm's evidence.

        Args:
            images: One image or several, in any form that `Sentry.scan` takes.
            sender: Who sent them, such as an account's ID. One sender's queries then raise `probing` even
                among other people's copies of the same picture. Only a keyed hash of it is kept.

        Returns:
            An arrival for each image or frame, in order, and then one for each unreadable file.
        """
        stream = as_stream(images)
        return self.record(self.judge(stream), stream.unreadable, sender)

    def judge(self, stream: ImageStream) -> list[ScoredImages]:
        """Score images without changing the monitor. This is the first half of `observe`.

        Args:
            stream: The images.

        Returns:
            The scored images in batches, to pass to `record`.
        """
        return list(judge(self.model, self.fitted, stream, self.alpha, progress=False, with_traces=True))

    def record(
        self, parts: list[ScoredImages], unreadable: Iterable[Unreadable], sender: str | int | None = None
    ) -> list[Arrival]:
        """Number scored images, and add them to the alarm's evidence. This is the second half of `observe`.

        Args:
            parts: The result of `judge`.
            unreadable: The files that could not be read. They get a number, and add no evidence.
            sender: Who sent the images, as for `observe`.

        Returns:
            An arrival for each image or frame, in order, and then one for each unreadable file.
        """
        frames = scored_frames(parts, sender_code(self.fitted.key, sender))
        with self._lock:
            return self._history.record(frames, unreadable)

    def state(self) -> Arrays:
        """Return named arrays from which `restore` can continue the stream, also in another process.

        The arrays contain the number of arrivals, the alarm's evidence, 8 x 8 thumbnails of the last
        1,000 images, and the keyed summaries of the last 100,000 by which probing is found. Those take up
        to 41 MB.
        """
        with self._lock:
            return self._history.state()

    def restore(self, state: Arrays) -> None:
        """Continue a stream from a saved state.

        Args:
            state: The result of `state`. If it was saved with another sentry, or before this one was fitted
                again, the numbering continues. The evidence depends on the fit and its key, so it starts
                from zero.
        """
        with self._lock:
            self._history.restore(state)
