"""The answers that carry no verdict, and the limit on how much work the service takes on."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

CLIENT_LEFT = 499
RETRY_SECONDS = 1
# Each status that `POST /v1/check` may refuse with, its name in the answer, and its meaning in the schema.
STATUSES = {
    400: ("bad-request", "The body is empty, or is not a valid multipart form with exactly one part."),
    401: ("unauthorized", "The bearer token is missing or wrong."),
    403: ("forbidden", "The service has no token, and the request came from another machine or a web page."),
    408: ("too-slow", "The body did not arrive in time."),
    413: ("too-large", "The body has too many bytes, or the image has too many pixels or frames."),
    415: ("not-an-image", "The body is not an image file in a supported format."),
    422: ("unreadable", "The image is damaged, or cannot be scored."),
    500: ("model-failed", "The model raised an exception on this image."),
    503: ("unavailable", "The service cannot take the request now. Try again after `Retry-After` seconds."),
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": str(RETRY_SECONDS)}}


class Problem(BaseModel):
    """Why a request got no verdict. Never treat its image as harmless."""

    error: str = Field(description="A fixed name for the status, such as `too-large`.")
    detail: str = Field(description="One line with the cause and the fix.")


class RefusalError(Exception):
    """A request gets no verdict. `detail` is one line that names the cause and the fix."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(detail)
        self.status, self.detail = status, detail

    def response(self) -> JSONResponse:
        """Return the answer to send, which is a `Problem`."""
        if self.status in STATUSES:
            name = STATUSES[self.status][0]
        else:
            name = HTTPStatus(self.status).phrase.lower().replace(" ", "-")
        # A decoder's message may quote bytes of the file that are not valid text.
        detail = self.detail.encode(errors="backslashreplace").decode()
        return JSONResponse(
            Problem(error=name, detail=detail).model_dump(), self.status, _HEADERS.get(self.status)
        )


class Budget:
    """An amount that all requests share, such as places in a queue or bytes of memory.

    A request that would exceed it is refused with a 503, and never waits. `detail` is the refusal's text.
    """

    def __init__(self, size: int, detail: str) -> None:
        self._left, self._detail = size, detail

    def require(self, amount: int) -> None:
        """Refuse the request unless `amount` is left."""
        if amount > self._left:
            raise RefusalError(503, self._detail)

    @contextmanager
    def share(self) -> Iterator[Callable[[int], None]]:
        """Yield a function that takes an amount. All that it took is given back at the end."""
        taken = 0

        def take(amount: int) -> None:
            nonlocal taken
            self.require(amount)
            self._left, taken = self._left - amount, taken + amount

        try:
            yield take
        finally:
            self._left += taken
