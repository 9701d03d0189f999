"""The service's routes and their OpenAPI schema. uvicorn and Ray Serve both run this application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.responses import PlainTextResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from toposentry.serving.http.answers import Answer, Health
from toposentry.serving.http.gate import CHECK_PATH, HEALTH_PATH, Gate
from toposentry.serving.http.refusals import CLIENT_LEFT, STATUSES, Problem, RefusalError
from toposentry.serving.http.service import SENDER_HEADER, Service

_FILE = {"type": "string", "format": "binary"}
_FORM = {"type": "object", "properties": {"file": _FILE}, "required": ["file"]}
_REQUEST_BODY = {
    "required": True,
    "description": "The bytes of one image file, with any Content-Type, or a form with one part of any name.",
    "content": {"application/octet-stream": {"schema": _FILE}, "multipart/form-data": {"schema": _FORM}},
}
_SENDER = {
    "name": SENDER_HEADER,
    "in": "header",
    "description": "Who uploaded the image, such as an account's ID. It sharpens the alarm on probing.",
    "schema": {"type": "string"},
}


def _problems(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Problem, "description": STATUSES[status][1]} for status in statuses}


def create_app(service: Service) -> FastAPI:
    """Return the ASGI application of a service."""
    token_digest = service.settings.token_digest
    # FastAPI's pages for reading the schema load their scripts from a CDN, so they are left out.
    app = FastAPI(
        title="toposentry",
        summary="Tells whether an image was crafted to fool a vision model.",
        version=version("toposentry"),
        docs=None,
        redirect_slashes=False,
        lifespan=lambda _: service.running(),
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Gate, token_digest=token_digest, count=service.ledger.count_request)
    # The gate checks the token. This only declares it in the schema.
    security = [Security(HTTPBearer(auto_error=False))] if token_digest else []

    @app.post(
        CHECK_PATH,
        responses=_problems(*STATUSES),
        dependencies=security,
        openapi_extra={"requestBody": _REQUEST_BODY, "parameters": [_SENDER]},
    )
    async def check(request: Request) -> Answer:
        """Give a verdict on one image, with the model's own output for it and the stream alarm's state."""
        return await service.check(request)

    @app.get(HEALTH_PATH, responses=_problems(503))
    async def health() -> Health:
        """Say whether the service can give verdicts. This needs no token."""
        if not await service.is_ready():
            raise RefusalError(503, "the service cannot score images; see its log")
        return Health(status="ready")

    @app.get(
        "/metrics", response_class=PlainTextResponse, responses=_problems(401, 403), dependencies=security
    )
    async def metrics() -> Response:
        """Give the metrics, in Prometheus's text format."""
        return Response(await service.ledger.exposition(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.exception_handler(RefusalError)
    async def refuse(_: Request, refusal: RefusalError) -> Response:
        return refusal.response()

    @app.exception_handler(HTTPException)
    async def refuse_route(_: Request, error: HTTPException) -> Response:
        detail = f"use POST {CHECK_PATH}, or GET {HEALTH_PATH}, /metrics or /openapi.json"
        (response := RefusalError(error.status_code, detail).response()).headers.update(error.headers or {})
        return response

    @app.exception_handler(ClientDisconnect)
    async def count_leaving(_: Request, __: ClientDisconnect) -> Response:
        # Nobody receives this answer. It gives the request a status in the metrics.
        return Response(status_code=CLIENT_LEFT)

    return app
