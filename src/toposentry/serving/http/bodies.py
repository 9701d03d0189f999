"""Reads the one file that a request holds, in memory and within the limits on size and time."""

import asyncio
from collections.abc import Callable

from anyio import to_thread
from fastapi import Request
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from toposentry.serving.http.refusals import RefusalError
from toposentry.serving.http.settings import Settings

HOW_TO_SEND = "send the bytes of one image file, as curl does with --data-binary @photo.jpg"


async def read_upload(request: Request, settings: Settings, take_bytes: Callable[[int], None]) -> bytes:
    """Return the request's body or, if that is a multipart form, its only part.

    `take_bytes` is called with the size of each piece that arrives, and may refuse it.
    """
    content = await _read_body(request, settings, take_bytes)
    kind, options = parse_options_header(request.headers.get("content-type"))
    if content and kind.lower().startswith(b"multipart/"):
        content = await to_thread.run_sync(_only_part, content, options.get(b"boundary", b""))
    if not content:
        raise RefusalError(400, f"the upload is empty; {HOW_TO_SEND}")
    return content


async def _read_body(request: Request, settings: Settings, take_bytes: Callable[[int], None]) -> bytes:
    def check_size(size: int) -> None:
        if size > settings.max_bytes:
            raise RefusalError(
                413,
                f"the body is over the limit of {settings.max_mb:g} MiB; shrink the image, or raise --max-mb",
            )

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(settings.timeout):
            async for piece in request.stream():
                check_size(len(body) + len(piece))
                take_bytes(len(piece))
                body += piece
    except TimeoutError:
        raise RefusalError(
            408,
            f"the body took over {settings.timeout:g} seconds to arrive; send it faster, or raise --timeout",
        ) from None
    return bytes(body)


def _only_part(body: bytes, boundary: bytes) -> bytes:
    """Return the content of a multipart body's one part. Starlette's parser would write it to disk.

    Any second part is refused, even a plain field, since the caller might take the verdict to cover it.
    """
    parts, has_ended = list[bytearray](), False

    def begin_part() -> None:
        if parts:
            raise RefusalError(
                400, "the form has several parts; send one image per request, and no other field"
            )
        parts.append(bytearray())

    def add(data: bytes, start: int, end: int) -> None:
        parts[0] += data[start:end]

    def finish() -> None:
        nonlocal has_ended
        has_ended = True

    if not boundary:
        raise RefusalError(
            400, "the multipart Content-Type has no boundary; let your HTTP client set that header"
        )
    try:
        MultipartParser(boundary, {"on_part_begin": begin_part, "on_part_data": add, "on_end": finish}).write(
            body
        )
    except FormParserError:
        has_ended = False
    if not has_ended:
        raise RefusalError(400, f"the multipart body is malformed or cut short; {HOW_TO_SEND}")
    return b"".join(parts)
