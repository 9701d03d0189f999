"""Scores the frames of concurrent requests together, on the one thread that runs the model."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

from toposentry.errors import first_line
from toposentry.images import Frame, ImageStream
from toposentry.images.readings import Resizer
from toposentry.models.second import SecondModelError
from toposentry.results import printable
from toposentry.sentry.scanning import judge
from toposentry.sentry.traces import sender_code
from toposentry.serving.history import ScoredFrame, scored_frames
from toposentry.serving.http.answers import Answer
from toposentry.serving.http.ledger import Recorder, log
from toposentry.serving.http.refusals import RefusalError
from toposentry.serving.http.sentry_file import Loaded

# After a batch, the model waits for its callers' next requests for at most this share of the batch's time.
_PATIENCE = 0.1
# A batch takes at most this many frames of one file, so that it stays short for the requests that come next.
_FRAMES_PER_BATCH = 8


@dataclass(eq=False)
class _Job:
    """One upload, with the sentry that it was decoded for and the frames that are scored so far."""

    loaded: Loaded
    frames: list[Frame]
    sender: int
    answer: asyncio.Future[Answer | RefusalError]
    scored: list[ScoredFrame] = field(default_factory=list)

    def finish(self, outcome: Answer | RefusalError) -> None:
        # The future is cancelled if the client has left.
        if not self.answer.done():
            self.answer.set_result(outcome)


class Batcher:
    """Gathers waiting uploads into batches. A request that finds the model idle is scored at once."""

    def __init__(self, alpha: float, ledger: Recorder) -> None:
        self._alpha, self._ledger = alpha, ledger
        self._jobs, self._arrived = list[_Job](), asyncio.Event()
        self._thread = ThreadPoolExecutor(1, "model")
        self._has_failed = False

    async def answer(self, loaded: Loaded, frames: list[Frame], sender: str | None) -> Answer:
        """Wait until every frame of one upload is scored, and return the answer."""
        code = sender_code(loaded.sentry.fitted.key, sender)
        self._jobs.append(job := _Job(loaded, frames, code, asyncio.get_running_loop().create_future()))
        self._arrived.set()
        try:
            outcome = await job.answer
        finally:
            self._jobs.remove(job)
        if isinstance(outcome, RefusalError):
            raise RefusalError(outcome.status, outcome.detail)
        return outcome

    async def works(self, loaded: Loaded) -> bool:
        """Return whether the model can score images. After it has failed on one, a test image decides."""
        if self._has_failed:
            await self._score(loaded, [Frame("", loaded.sentry.model.preprocess.probe_images()[0])])
        return not self._has_failed

    async def run(self) -> None:
        """Score batches until this task is cancelled."""
        with self._thread:
            while True:
                await self._wait_for(1)
                start, batch = time.perf_counter(), self._next_batch()
                full_size = batch[0][0].loaded.sentry.model.inference_batch_size
                callers = await self._run_batch(batch)
                del batch  # The images must not stay in memory while the service is idle.
                # Callers that send one request after another are about to return. Without a short wait, the
                # first of them would get a batch to itself, which costs several times as much per image.
                with suppress(TimeoutError):
                    async with asyncio.timeout(_PATIENCE * (time.perf_counter() - start)):
                        await self._wait_for(min(callers, full_size))

    def _waiting(self) -> list[_Job]:
        return [job for job in self._jobs if not job.answer.done()]

    async def _wait_for(self, count: int) -> None:
        while len(self._waiting()) < count:
            self._arrived.clear()
            await self._arrived.wait()

    def _next_batch(self) -> list[tuple[_Job, Frame]]:
        """Choose the frames to score next. Uploads take turns, so that a long animation holds up no other."""
        waiting = self._waiting()
        loaded = waiting[0].loaded
        jobs = [job for job in waiting if job.loaded is loaded]
        turns = (
            (job, job.frames[index])
            for turn in range(_FRAMES_PER_BATCH)
            for job in jobs
            if (index := len(job.scored) + turn) < len(job.frames)
        )
        return list(islice(turns, loaded.sentry.model.inference_batch_size))

    async def _run_batch(self, batch: list[tuple[_Job, Frame]]) -> int:
        """Score a batch, and answer the uploads that it completes. Return how many requests were waiting."""
        loaded = batch[0][0].loaded
        outcomes = await self._score(loaded, [frame for _, frame in batch])
        callers = len(self._waiting())
        for (job, _), outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, RefusalError):
                job.finish(outcome)
            else:
                job.scored.append(replace(outcome, sender=job.sender))
        complete = [job for job in self._waiting() if len(job.scored) == len(job.frames)]
        try:
            states = await self._ledger.record(loaded.fit, [job.scored for job in complete], len(batch))
            for job, state in zip(complete, states, strict=True):
                job.finish(Answer.of([one.result for one in job.scored], state, loaded.fit.name, self._alpha))
        except Exception as error:  # On Ray the ledger is another process, which may be restarting.
            log.error("The stream alarm failed: %s", printable(cause := first_line(error)))
            for job in complete:
                job.finish(RefusalError(503, f"the stream alarm failed ({cause}); try again shortly"))
        return callers

    async def _score(self, loaded: Loaded, frames: list[Frame]) -> list[ScoredFrame | RefusalError]:
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, self._score_apart, loaded, frames
        )

    def _score_apart(self, loaded: Loaded, frames: list[Frame]) -> list[ScoredFrame | RefusalError]:
        """Score frames together. If the model raises an exception, find the frames that cause it."""
        try:
            outcomes = _score_together(loaded, frames, self._alpha)
        except (Exception, SystemExit) as error:  # The user's model may raise anything.
            if len(frames) > 1:
                return [outcome for frame in frames for outcome in self._score_apart(loaded, [frame])]
            self._has_failed, cause = True, f"{type(error).__name__}: {first_line(error)}"
            log.error("The model failed on an image: %s", printable(cause))
            cause = "see the log" if isinstance(error, SecondModelError) else cause
            return [
                RefusalError(500, f"the model failed on this image ({cause}); keep the image from your model")
            ]
        self._has_failed = False
        return outcomes


def _score_together(loaded: Loaded, frames: list[Frame], alpha: float) -> list[ScoredFrame | RefusalError]:
    """Return each frame's result, or why it has none."""
    # A frame that cannot be scored has no row, so rows are matched to frames by name.
    stream = _DecodedStream.of([replace(frame, path=str(index)) for index, frame in enumerate(frames)])
    parts = judge(
        loaded.sentry.model,
        loaded.sentry.fitted,
        stream,
        alpha,
        progress=False,
        with_outputs=True,
        with_traces=True,
    )
    outcomes: dict[int, ScoredFrame | RefusalError] = {}
    for scored in scored_frames(parts):
        index = int(scored.result.path)
        outcomes[index] = replace(scored, result=replace(scored.result, path=frames[index].path))
    for file in stream.unreadable:
        outcomes[int(file.path)] = RefusalError(422, f"cannot score the upload: {file.reason}")
    return [outcomes[index] for index in range(len(frames))]


class _DecodedStream(ImageStream):
    """A stream of frames that are already at the model's input size."""

    _decoded: Sequence[Frame]

    @classmethod
    def of(cls, frames: Sequence[Frame]) -> _DecodedStream:
        (stream := cls.part([]))._decoded = frames
        return stream

    def resized_frames(
        self, resizer: Resizer, detail: Resizer | None = None, *, ahead: int = 32
    ) -> Iterator[Frame]:
        return iter(self._decoded)
