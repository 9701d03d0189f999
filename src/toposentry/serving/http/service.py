"""Takes one request from its first byte to its answer, and keeps the sentry up to date meanwhile."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from fastapi import Request
from starlette.requests import ClientDisconnect

from toposentry.errors import ToposentryError
from toposentry.serving.http.answers import Answer
from toposentry.serving.http.batching import Batcher
from toposentry.serving.http.bodies import read_upload
from toposentry.serving.http.decoding import Decoder
from toposentry.serving.http.ledger import Recorder
from toposentry.serving.http.refusals import Budget
from toposentry.serving.http.sentry_file import SentryFile
from toposentry.serving.http.settings import Settings

POLL_SECONDS, SAVE_SECONDS = 0.5, 60
SENDER_HEADER = "Toposentry-Sender"


class Service:
    """Judges uploads with the sentry in a file. Creating one loads the sentry and its model.

    A request takes its place in the queue only when its body has arrived, so stalled uploads keep nobody out.
    All the bodies in memory, whole or not, are together limited to what a full queue could hold.
    """

    def __init__(self, settings: Settings, ledger: Recorder) -> None:
        self.settings, self.ledger, self._file = settings, ledger, SentryFile(settings)
        self._decoder, self._batcher = Decoder(settings.queue), Batcher(settings.alpha, ledger)
        busy = "the queue is full; try again shortly"
        self._places, self._bytes = (
            Budget(settings.queue, busy),
            Budget(settings.queue * settings.max_bytes, busy),
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Score batches, and watch the sentry's file, for as long as this context lasts."""
        self.ledger.note_sentry(self._file.loaded.fit.name)
        work = self._batcher.run(), self._follow_file(), self._keep_saving()
        self._tasks = list(map(asyncio.create_task, work))
        try:
            yield
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
            await self.ledger.save()

    async def is_ready(self) -> bool:
        """Return whether requests can get a verdict."""
        return not any(task.done() for task in self._tasks) and await self._batcher.works(self._file.loaded)

    async def check(self, request: Request) -> Answer:
        """Return a request's answer. Raise `RefusalError`, or `ClientDisconnect` if the client left."""
        self._places.require(1)
        with self._bytes.share() as take_bytes, self._places.share() as take_place:
            content = await read_upload(request, self.settings, take_bytes)
            take_place(1)
            return await self._judge_unless_left(request, content)

    async def _judge_unless_left(self, request: Request, content: bytes) -> Answer:
        """Judge an upload, and give that up if its client leaves.

        A decoding thread cannot be stopped. The request keeps its place until that thread ends, even when Ray
        cancels it, so that clients who leave cannot pile up work.
        """
        loaded, scope = self._file.loaded, anyio.CancelScope()

        async def judge() -> Answer | None:
            with scope:
                async with self._decoder.frames(content, loaded.sentry) as frames:
                    return await self._batcher.answer(
                        loaded, frames, request.headers.get(SENDER_HEADER) or None
                    )
            return None

        # Once the body has been read, the only message left to receive is that the client has gone.
        judging, leaving = asyncio.create_task(judge()), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([judging, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            if not judging.done():
                scope.cancel()
                await asyncio.wait([judging])
        if (answer := judging.result()) is None:
            raise ClientDisconnect
        return answer

    async def _keep_saving(self) -> None:
        while True:
            await asyncio.sleep(SAVE_SECONDS)
            # Cancelling cannot stop a write, which might then finish after the last one and replace it.
            await asyncio.shield(self.ledger.save())

    async def _follow_file(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            # A file on a network drive may be slow even to look at.
            if await asyncio.to_thread(self._file.has_changed):
                refusal = None
                try:
                    await asyncio.to_thread(self._file.reload)
                except ToposentryError as error:
                    refusal = str(error)
                self.ledger.note_sentry(self._file.loaded.fit.name, refusal)
