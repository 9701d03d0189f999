"""Scanning on Ray Data: workers judge the images, and the caller tests the batch."""

import logging
import os
import pickle
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from toposentry.errors import ToposentryError, first_line, import_extra
from toposentry.files import PathLike
from toposentry.images import Images, ImageStream
from toposentry.images.sources import in_groups
from toposentry.images.stream import as_stream
from toposentry.progress import progress_bar
from toposentry.results import Report
from toposentry.sentry.calibration import DEFAULT_ALPHA
from toposentry.sentry.file import read_sentry
from toposentry.sentry.scanning import Judged, gather, judge
from toposentry.sentry.sentry import Sentry

_FILES_A_TASK = 64, 512


def scan_on_ray(
    file: PathLike,
    images: Images | ImageStream,
    address: str = "auto",
    *,
    model: str | None = None,
    alpha: float = DEFAULT_ALPHA,
    device: str = "auto",
    progress: bool = False,
) -> Report:
    """`Sentry.load(file, model).scan(images)` on the cluster at `address`, or on one started for `local`.

    Every worker must see the images under the same paths. A process that is connected to Ray stays so.
    """
    fitted, stream = read_sentry(file), as_stream(images)
    fitted.per_image(alpha)
    content = Path(file).expanduser().read_bytes()
    with _connected(address) as ray:
        resources = ray.cluster_resources()
        wanted = fitted.fingerprint.default_device() if device == "auto" else device
        on_gpus = wanted.startswith("cuda") or (wanted == "auto" and resources.get("GPU", 0) >= 1)
        if not (workers := int(resources.get("GPU" if on_gpus else "CPU", 0))):
            raise ToposentryError(f"the Ray cluster has no {'GPU' if on_gpus else 'CPU'}; add a worker node")
        # Whole batches of the model, and enough tasks for the workers to end together.
        fewest, most = _FILES_A_TASK
        size = min(most, max(1, (stream.total or 0) // (8 * workers * fewest)) * fewest)
        tasks = [{"task": pickle.dumps(group)} for group in in_groups(stream.sources, size)]
        cores = max(1, int(resources.get("CPU", 0)) // workers)
        dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Worker,
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(tasks))),
            fn_constructor_args=[content, model, alpha, device, Path.cwd()],
            num_cpus=min(cores, 8),
            num_gpus=int(on_gpus),
        )
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        try:
            return gather(fitted, _collect(dataset, stream, progress), stream, alpha)
        except ray.exceptions.RayError as error:
            raise ToposentryError(
                f"the Ray job failed ({first_line(error)}); see the cluster's logs"
            ) from error


def _collect(dataset: Any, stream: ImageStream, progress: bool) -> Iterator[Judged]:
    """An error waits for the job's end, as Ray ends the process if it is shut down while the job runs."""
    errors = []
    with (
        progress_bar("Scanning", stream.total, shown=progress) as show,
        closing(iter(dataset.iter_rows())) as rows,
    ):
        for row in rows:
            if isinstance(outcome := pickle.loads(row["outcome"]), ToposentryError):
                errors.append(outcome)
                continue
            parts, unreadable, skipped, done = outcome
            stream.unreadable += unreadable
            stream.skipped += skipped
            stream.done += done
            yield from parts
            show(stream.done)
    if errors:
        raise errors[0]
    stream.require_images()


class _Worker:
    """Loads the model once. Tasks and outcomes are pickled between our own processes, as all of Ray's are."""

    def __init__(self, content: bytes, model: str | None, alpha: float, device: str, folder: Path) -> None:
        self._alpha = alpha
        self._sentry: Sentry | ToposentryError
        # Relative paths, and a model's module beside them, then mean what they do to the caller.
        with suppress(OSError):
            os.chdir(folder)
        with tempfile.TemporaryDirectory() as private:
            (path := Path(private, "copy.sentry")).write_bytes(content)
            try:
                self._sentry = Sentry.load(path, model, device=device)
            except ToposentryError as error:  # The caller raises it, without Ray's tracebacks.
                self._sentry = error
            except Exception as error:
                self._sentry = ToposentryError(f"a worker cannot load the model ({first_line(error)})")

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        outcomes = [pickle.dumps(self._scan(ImageStream.part(pickle.loads(task)))) for task in batch["task"]]
        return {"outcome": np.array(outcomes, object)}

    def _scan(self, stream: ImageStream) -> object:
        if isinstance(sentry := self._sentry, ToposentryError):
            return sentry
        parts = list(judge(sentry.model, sentry.fitted, stream, self._alpha, progress=False))
        return parts, stream.unreadable, stream.skipped, stream.done


@contextmanager
def local_settings() -> Iterator[dict[str, str]]:
    """The environment in which to start a cluster that talks to this machine alone, and needs a token.

    Even without usage statistics, a head node asks the cloud's metadata service where it runs, unless its
    home holds a cluster configuration.
    """
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        if address == "local":
            options |= {"include_dashboard": False, "runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
            # Ray reads some of these as it is imported.
            stack.enter_context(_environment(stack.enter_context(local_settings())))
        ray = import_extra("ray", "ray")
        import_extra("ray.data", "ray")
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            try:
                ray.init(address, **options)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise ToposentryError(
                    f"cannot reach Ray at '{address}' ({first_line(error)}); give host:port, auto or local"
                ) from error
        yield ray


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
