"""Runs the service on Ray Serve. Each replica is the whole application, and they share one `Ledger`."""

import logging
import os
import re
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from toposentry.errors import ToposentryError, check_choice, first_line, import_extra
from toposentry.results import printable
from toposentry.serving.cluster import connected, plan_workers
from toposentry.serving.history import ScoredFrame
from toposentry.serving.http.answers import StreamState
from toposentry.serving.http.app import create_app
from toposentry.serving.http.ledger import Recorder, log, log_to_stderr
from toposentry.serving.http.ledger_actor import LedgerActor
from toposentry.serving.http.listening import url
from toposentry.serving.http.refusals import RETRY_SECONDS, RefusalError
from toposentry.serving.http.saved_traces import load_alarm
from toposentry.serving.http.sentry_file import Fit, check_file
from toposentry.serving.http.server import SHUTDOWN_SECONDS
from toposentry.serving.http.service import Service
from toposentry.serving.http.settings import Settings

_APPLICATION, _LEDGER = "toposentry", "ledger"


def build(arguments: Mapping[str, Any]) -> Any:
    """Return the service as a Ray Serve application, with one deployment named `Replica`.

    Name this function as the `import_path` in a Ray Serve config. The token is read from the environment in
    which it runs, and only its hash goes to the replicas.

    Args:
        arguments: `file`, and any of `model`, `second_model`, `detector`, `device`, `alpha`,
            `run_length`, `max_mb`, `queue`, `timeout` and `state`. They mean what the options of `toposentry
            serve` do.
    """
    for name in arguments:
        check_choice("argument", name, [field.name for field in fields(Settings) if field.init])
    if "file" not in arguments:
        raise ToposentryError("no sentry was named; give the argument 'file', as a path that every node has")
    return _application(Settings(**arguments), None)


def _application(settings: Settings, folder: Path | None, **options: Any) -> Any:
    ray, serve = import_extra("ray", "ray"), import_extra("ray.serve", "ray")
    ledger = serve.config.DeploymentActorConfig(
        name=_LEDGER,
        actor_class=ray.remote(LedgerActor),
        init_args=(settings.run_length, settings.state_path),
        actor_options={"num_cpus": 0},
    )
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="Replica",
        deployment_actors=[ledger],
        # Ray passes on more requests than the queue holds, so that the service's own limit applies first.
        max_ongoing_requests=4 * settings.queue,
        max_queued_requests=settings.queue,
        backpressure_config={"retry_after_s": RETRY_SECONDS},
        graceful_shutdown_timeout_s=SHUTDOWN_SECONDS,
        **options,
    )
    return deployment.bind(settings, folder)


class _Replica:
    def __init__(self, settings: Settings, folder: Path | None) -> None:
        log_to_stderr()
        # Relative paths, and a model's module beside them, then mean what they do to the caller.
        with suppress(OSError):
            os.chdir(folder or ".")
        self._service = Service(settings, _RemoteLedger())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._service)

    async def check_health(self) -> None:
        """Make Ray replace this replica if its model has stopped working."""
        if not await self._service.is_ready():
            raise ToposentryError("this replica cannot score images; see its log")


class _RemoteLedger(Recorder):
    """Passes calls on to the actor that all replicas share, and finds the new one if Ray replaces it."""

    def __init__(self) -> None:
        self._actor: Any = None

    def _call(self, method: str, *arguments: object) -> Any:
        if self._actor is None:
            self._actor = import_extra("ray.serve", "ray").get_deployment_actor(_LEDGER)
        return self._actor.call.remote(method, *arguments)

    async def _ask(self, method: str, *arguments: object) -> Any:
        try:
            return await self._call(method, *arguments)
        except (ValueError, import_extra("ray", "ray").exceptions.RayActorError) as error:
            self._actor = None
            raise RefusalError(503, "the actor that keeps the alarm is restarting") from error

    def _tell(self, method: str, *arguments: object) -> None:
        # While Ray is replacing the actor, there is none to find, and no metrics to add to.
        with suppress(ValueError):
            self._call(method, *arguments)

    async def record(
        self, fit: Fit, uploads: Sequence[Sequence[ScoredFrame]], batch_size: int
    ) -> list[StreamState]:
        return list(await self._ask("record", fit, uploads, batch_size))

    async def save(self) -> None:
        # An actor that is restarting has nothing new to save.
        with suppress(RefusalError):
            await self._ask("save")

    async def exposition(self) -> bytes:
        return bytes(await self._ask("exposition"))

    def count_request(self, status: int, seconds: float) -> None:
        self._tell("count_request", status, seconds)

    def note_sentry(self, name: str, refusal: str | None = None) -> None:
        self._tell("note_sentry", name, refusal)


def serve_on_ray(settings: Settings, host: str, port: int, address: str, replicas: int | None) -> None:
    """Serve on a Ray cluster until SIGTERM or SIGINT. Then finish the requests in hand, and undeploy.

    Args:
        settings: The service's settings. Every node must be able to open its file.
        host: Where Ray's proxies listen.
        port: Their port.
        address: The cluster's `host:port`, `auto` to find one, or `local` to start one on this machine.
        replicas: The number of replicas, or None for one on each core or GPU.
    """
    log_to_stderr()
    # Ray makes only a replica's own GPU visible to it, so any index in `cuda:N` is dropped.
    settings = replace(settings, device="cuda") if settings.device.startswith("cuda") else settings
    usual_device, on_sigterm = check_file(settings), signal.getsignal(signal.SIGTERM)
    load_alarm(settings.state_path)  # The actor would fail on a foreign file without saying why.
    with connected(address, log_to_driver=True) as ray:
        signal.signal(signal.SIGTERM, on_sigterm)  # Ray's own handler would exit at once.
        most, cores, on_gpus = plan_workers(
            ray, usual_device if settings.device == "auto" else settings.device
        )
        if (replicas := replicas or most) > most:
            unit = "GPU" if on_gpus else "core"
            raise ToposentryError(
                f"each replica needs a {unit}, and the cluster has {most}; give fewer --replicas"
            )
        resources = {"num_cpus": cores, "num_gpus": int(on_gpus)}
        application = _application(
            settings,
            Path.cwd(),
            num_replicas=replicas,
            ray_actor_options=resources,
            max_constructor_retry_count=2,
        )
        serve, quiet = import_extra("ray.serve", "ray"), {"log_level": "WARNING", "enable_access_log": False}
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
            serve.run(application, name=_APPLICATION, logging_config=quiet)
            log.info(
                "Serving %s with %d replica(s) on %s", printable(settings.file), replicas, url(host, port)
            )
            threading.Event().wait()
        except (RuntimeError, ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
            # Ray keeps a replica's error in the deployment's status, as the text of its traceback.
            status = serve.status().applications.get(_APPLICATION)
            messages = [one.message for one in status.deployments.values()] if status else []
            causes = re.findall(r"ToposentryError: (.*)", "\n".join(messages))
            raise ToposentryError(
                causes[-1]
                if causes
                else f"Ray Serve did not start ({first_line(error)}); see the cluster's logs"
            ) from error
        finally:
            serve.delete(_APPLICATION)
