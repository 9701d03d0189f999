"""The middleware that every request passes first: who may call, and how to answer before a body has ended."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toposentry.serving.http.refusals import CLIENT_LEFT, RefusalError
from toposentry.serving.http.settings import TOKEN_VARIABLE, digest, is_loopback

CHECK_PATH, HEALTH_PATH = "/v1/check", "/healthz"
_DRAIN_SECONDS = 5


class Gate:
    """Refuses callers who may not use the service, and reports each answer of `/v1/check` for the metrics.

    Args:
        app: The application behind the gate.
        token_digest: The hash of the token, or None to admit only programs on this machine.
        count: A function that takes an answer's status and the seconds that it took.
    """

    def __init__(self, app: ASGIApp, token_digest: bytes | None, count: Callable[[int, float], None]) -> None:
        self._app, self._token_digest, self._count = app, token_digest, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, start, app = Request(scope), time.perf_counter(), self._app
        # Ray Serve may mount the application under a prefix.
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_uncounted = (request.method, path) == ("POST", CHECK_PATH)

        async def count_and_send(message: Message) -> None:
            nonlocal is_uncounted
            if is_uncounted:
                is_uncounted = False
                self._count(message["status"], time.perf_counter() - start)
            await send(message)

        # A load balancer's probe has no token, and learns only whether the service is ready.
        if path != HEALTH_PATH and (refusal := self._refusal(request)):
            app = refusal.response()
        exchange = _Exchange(request, receive, count_and_send)
        try:
            return await app(scope, exchange.receive, exchange.send)
        except asyncio.CancelledError:  # Ray cancels a request when its client leaves.
            if is_uncounted:
                self._count(CLIENT_LEFT, time.perf_counter() - start)
            raise

    def _refusal(self, request: Request) -> RefusalError | None:
        if self._token_digest is not None:
            scheme, _, token = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(digest(token.strip().encode("latin-1")), self._token_digest)
            if is_right and scheme.lower() == "bearer":
                return None
            return RefusalError(
                401, "the token is missing or wrong; send the header 'Authorization: Bearer TOKEN'"
            )
        # Any web page can make a browser post to 127.0.0.1, and then the browser names it in Origin. A page
        # whose domain has been pointed at 127.0.0.1 (DNS rebinding) shows in Host.
        urls = f"//{request.headers.get('host', '')}", request.headers.get("origin", "//localhost")
        if request.client and is_loopback(request.client.host) and all(map(_names_loopback, urls)):
            return None
        return RefusalError(
            403,
            "without a token, only programs on this machine may call, at 127.0.0.1 or localhost; "
            f"for other callers, start the service with {TOKEN_VARIABLE} set",
        )


def _names_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


class _Exchange:
    """One request and its answer. An answer that comes before the end of the body closes the connection.

    Closing a socket that has unread bytes resets it, and a client that is still sending would lose the
    answer. So the rest of the body is read and discarded first, for a few seconds at most.
    """

    def __init__(self, request: Request, receive: Receive, send: Send) -> None:
        self._receive, self._send, self._status = receive, send, 0
        headers = request.headers
        self._has_more = "transfer-encoding" in headers or headers.get("content-length", "0") != "0"

    async def receive(self) -> Message:
        message = await self._receive()
        self._has_more = message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if self._has_more and message["type"] == "http.response.start":
            self._status = message["status"]
            message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        elif self._has_more and self._status != 408 and not message.get("more_body"):
            await self._send({**message, "more_body": True})
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRAIN_SECONDS):
                    while self._has_more:
                        await self.receive()
            message = {"type": "http.response.body", "body": b""}
        await self._send(message)
