"""Decodes uploads on threads, while the model works on earlier ones."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from anyio import CapacityLimiter, Lock, to_thread
from PIL import Image

from toposentry.errors import ToposentryError, first_line
from toposentry.images import EncodedImage, Frame, ImageStream
from toposentry.images.files import MAX_FRAMES, open_image
from toposentry.images.frames import MAX_PIXELS
from toposentry.sentry import Sentry
from toposentry.sentry.measuring import frames_for
from toposentry.serving.http.bodies import HOW_TO_SEND
from toposentry.serving.http.refusals import Budget, RefusalError

UPLOAD_NAME = "upload"
# A file with more pixels than this, or with several frames, is large.
LARGE_PIXELS = 25_000_000
_THREADS = min(8, max(4, os.process_cpu_count() or 1))


class Decoder:
    """Turns uploads into frames at the model's input size.

    A few kilobytes can hold an image that takes seconds and a gigabyte to decode. Large files therefore take
    turns, on a thread of their own, and may fill only a quarter of the `queue`. Other files pass them.
    """

    def __init__(self, queue: int) -> None:
        self._threads, self._large_thread, self._turn = CapacityLimiter(_THREADS), CapacityLimiter(1), Lock()
        self._large = Budget(
            max(1, queue // 4), "too many large or animated images are waiting; try again shortly"
        )

    @asynccontextmanager
    async def frames(self, content: bytes, sentry: Sentry) -> AsyncIterator[list[Frame]]:
        """Yield the file's frames. A large file keeps its turn until the caller is done with them."""
        if frames := await to_thread.run_sync(_decode, content, sentry, False, limiter=self._threads):
            yield frames
            return
        with self._large.share() as take:
            take(1)
            async with self._turn:
                yield await to_thread.run_sync(_decode, content, sentry, True, limiter=self._large_thread)


def _decode(content: bytes, sentry: Sentry, allow_large: bool) -> list[Frame]:
    """Return the file's frames, or none if it is large and that is not allowed."""
    status, is_large = _read_header(content)
    if is_large and not allow_large:
        return []
    stream = ImageStream.part(ImageStream([EncodedImage(UPLOAD_NAME, content)]).sources)
    if frames := list(frames_for(sentry.model, sentry.fitted.detector, stream)):
        return frames
    reason = stream.unreadable[0].reason
    if status == 415:
        # The advice after the semicolon is for a scan of files.
        reason = f"{reason.partition('; ')[0]}; {HOW_TO_SEND}. JSON is not read, and URLs are not fetched"
    raise RefusalError(status, f"cannot read the upload: {reason}")


def _read_header(content: bytes) -> tuple[int, bool]:
    """Return the status to answer with if the file cannot be decoded, and whether it is large."""
    try:
        image = open_image(content)
    except Image.DecompressionBombError:
        return 413, False
    except ToposentryError:
        return 422, False
    except Exception:  # Pillow's readers raise many types on a file that is no image.
        return 415, False
    try:
        with image:
            count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
            area = image.width * image.height
    except Exception as error:
        raise RefusalError(422, f"cannot read the upload: {first_line(error)}") from None
    if count > MAX_FRAMES or area > MAX_PIXELS:
        return 413, False
    # Later frames may be larger than the header says, so every file of several frames counts as large.
    return 413 if count * area > MAX_PIXELS else 422, area > LARGE_PIXELS or count > 1
