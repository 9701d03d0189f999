"""The `serve` command, which judges uploads over HTTP."""

import signal
from contextlib import suppress
from typing import Annotated

from toposentry.cli import options
from toposentry.cli.options import option
from toposentry.cli.scanning import FittedDetector, FittedModel, RunLength, signal_handler
from toposentry.errors import ToposentryError, check_positive


def serve(
    file: options.SentryFile,
    model: FittedModel = None,
    second_model: options.FittedSecondModel = None,
    detector: FittedDetector = None,
    host: Annotated[
        str,
        option(
            "Where to listen. Any host but loopback needs a token in TOPOSENTRY_TOKEN.",
            "HOST",
            None,
            "--host",
        ),
    ] = "127.0.0.1",
    port: Annotated[int, option("The port. With 0, a free one is chosen and printed.", "N")] = 8000,
    alpha: options.Alpha = 0.05,
    run_length: RunLength = 10_000,
    state: Annotated[
        str | None,
        option("The file that lets the probing alarm survive a restart. Default: beside the sentry.", "FILE"),
    ] = None,
    max_mb: Annotated[float, option("The largest body, in MiB.", "N", "Limits")] = 32,
    queue: Annotated[int, option("How many requests may wait. Further ones get a 503.", "N", "Limits")] = 64,
    timeout: Annotated[
        float, option("How long a client may take to send its body.", "SECONDS", "Limits")
    ] = 30,
    device: options.Device = "auto",
    ray: Annotated[
        str | None,
        option("Run on Ray Serve: host:port, auto, or local to start a cluster.", "ADDRESS", "Ray"),
    ] = None,
    replicas: Annotated[
        int | None, option("The number of replicas. Default: one for each core or GPU.", "N", "Ray")
    ] = None,
) -> int:
    """Judge uploads over HTTP, and raise an alarm when attacks begin.

    POST an image to /v1/check. A replaced FILE is loaded without a restart. SIGTERM finishes the requests in
    hand, and exits with 0.

    Example: `toposentry serve photos.sentry --port 8000`
    """
    if replicas is not None:
        check_positive("--replicas", replicas)
        if not ray:
            raise ToposentryError(
                "replicas run on Ray Serve; add --ray local, or --ray and a cluster's address"
            )
    with signal_handler(signal.SIGTERM, signal.default_int_handler), suppress(KeyboardInterrupt):
        from toposentry.serving.http.listening import bind
        from toposentry.serving.http.settings import Settings

        settings = Settings(
            file, model, detector, device, alpha, run_length, max_mb, queue, timeout, second_model, state
        )
        settings.check_host(host)
        if not ray:
            with bind(host, port) as bound:
                from toposentry.serving.http.server import serve_here

                serve_here(settings, bound)
            return 0
        # On a running cluster, Ray Serve may already hold the port for other applications.
        if ray == "local" or not port:
            with bind(host, port) as bound:
                port = bound.getsockname()[1]
        from toposentry.serving.http.replicas import serve_on_ray

        serve_on_ray(settings, host, port, ray, replicas)
    return 0
