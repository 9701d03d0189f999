"""Runs the service in this process, on uvicorn."""

import socket

import uvicorn

from toposentry.results import printable
from toposentry.serving.http.app import create_app
from toposentry.serving.http.ledger import Ledger, log, log_to_stderr
from toposentry.serving.http.listening import url
from toposentry.serving.http.service import Service
from toposentry.serving.http.settings import Settings

# How long the requests in hand may take after SIGTERM. It ends the wait for a client that never reads.
SHUTDOWN_SECONDS = 300


def make_server(settings: Settings) -> uvicorn.Server:
    """Load the sentry and its model, and return a server that is ready to run."""
    config = uvicorn.Config(
        create_app(Service(settings, Ledger(settings.run_length, settings.state_path))),
        lifespan="on",
        # With httptools, a client that offers to upgrade to HTTP/2, as Java's does, would lose its body.
        http="h11",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        # Proxies and connection pools usually keep an idle connection for a minute, and should close it
        # first.
        timeout_keep_alive=75,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    return uvicorn.Server(config)


def serve_here(settings: Settings, bound: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT. Then finish the requests in hand, and raise that signal again."""
    log_to_stderr()
    server = make_server(settings)
    bound.listen()
    log.info("Serving %s on %s", printable(settings.file), url(*bound.getsockname()[:2]))
    server.run([bound])
