"""Scanning on a Ray cluster. Workers judge the images, and the calling process tests the whole batch."""

import logging
import math
import os
import pickle
import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from toposentry.errors import ToposentryError, first_line, import_extra
from toposentry.files import PathLike
from toposentry.images import Images, ImageStream
from toposentry.images.containers import ContainerFile
from toposentry.images.sources import in_groups
from toposentry.images.stream import as_stream
from toposentry.progress import progress_bar
from toposentry.results import Report
from toposentry.sentry.calibration import DEFAULT_ALPHA
from toposentry.sentry.file import MAX_BYTES, FittedSentry, read_sentry
from toposentry.sentry.scanning import ScoredImages, gather, judge
from toposentry.sentry.sentry import Sentry

_FILES_PER_TASK = 64, 512
_PIECES_PER_WORKER = 4
_MAX_CORES = 8
_MAX_RESTARTS = 3


def scan_on_ray(
    file: PathLike,
    images: Images | ImageStream,
    address: str = "auto",
    *,
    model: str | None = None,
    second_model: str | None = None,
    detector: str | None = None,
    alpha: float = DEFAULT_ALPHA,
    device: str = "auto",
    progress: bool = False,
) -> Report:
    """Scan files on a Ray cluster, with the same result as `Sentry.load(file, model).scan(images)`.

    This needs the extra `ray`, and a per-image detector such as the default one. The calling machine must be
    a node of the cluster, and every node needs the same release of toposentry. There is one worker for each
    core, or for each GPU if they run on CUDA. The workers get the sentry's secret key, with which an attacker
    could predict the detector's random choices, so use only a cluster that you trust. A process that is
    already connected to Ray uses that connection, and keeps it.

    Args:
        file: The saved sentry.
        images: Paths of files, folders, archives or tables, which every worker must be able to open under the
            same names. Images in memory are refused.
        address: The cluster's `host:port`, `auto` to find a running cluster, or `local` to start one on this
            machine for this scan alone.
        model: The model's folder if it has moved, or `package.module:function` if it is your own code.
        second_model: The same for the second model.
        detector: `package.module:Class`, if the sentry was fitted with your own detector.
        alpha: The false positive rate, as for `Sentry.scan`.
        device: Where the workers run the model. By default that is CUDA, if the cluster has GPUs. A sentry
            that was fitted in bfloat16 on a CPU stays on CPUs, because other devices round differently.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The report, with the images in input order.

    Raises:
        ToposentryError: If the cluster cannot be reached, or a worker dies more than three times.

    Example:
        >>> report = scan_on_ray("pets.sentry", "incoming/", "local")  # doctest: +SKIP
        >>> report.verdict  # doctest: +SKIP
        'clean'
    """
    (fitted, content), stream = _read_once(file, detector), as_stream(images)
    fitted.per_image(alpha)
    with connected(address) as ray:
        wanted = fitted.default_device() if device == "auto" else device
        workers, cores, on_gpus = plan_workers(ray, wanted)
        # Ray makes only a worker's own GPU visible to it, so any index in `cuda:N` is dropped.
        options = {
            "model": model,
            "second_model": second_model,
            "detector": detector,
            "device": "cuda" if device[:4] == "cuda" else device,
        }
        # A task holds whole batches of the model, and is small enough for the workers to finish together.
        fewest, most = _FILES_PER_TASK
        size = min(most, max(1, (stream.total or 0) // (8 * workers * fewest)) * fewest)
        # Archives and tables are cut into pieces only if there are too few of them to keep the workers busy.
        containers = sum(isinstance(source, ContainerFile) for source in stream.sources)
        groups = in_groups(stream.sources, size, math.ceil(_PIECES_PER_WORKER * workers / max(containers, 1)))
        tasks = [{"task": pickle.dumps(group)} for group in groups]
        dataset = ray.data.from_items(tasks, override_num_blocks=len(tasks)).map_batches(
            _Worker,
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(workers, len(tasks))),
            fn_constructor_args=[content, options, alpha, Path.cwd(), version("toposentry")],
            num_cpus=cores,
            num_gpus=int(on_gpus),
            max_restarts=_MAX_RESTARTS,
            max_task_retries=_MAX_RESTARTS,
        )
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = dataset.context.print_on_execution_start = False
        try:
            return gather(fitted, _collect(dataset, stream, progress), stream, alpha)
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise ToposentryError(
                f"a Ray worker died more than {_MAX_RESTARTS} times, perhaps for lack of memory; "
                "allow 2 GB a worker, and see the cluster's logs"
            ) from error
        except ray.exceptions.RayError as error:
            raise ToposentryError(
                f"the Ray job failed ({first_line(error)}); see the cluster's logs"
            ) from error


def _read_once(file: PathLike, detector: str | None) -> tuple[FittedSentry, bytes]:
    """Return the sentry and the exact bytes it was read from, even if a new fit replaces the file."""
    path = Path(file).expanduser()
    with suppress(OSError, ToposentryError):
        if path.is_file() and path.stat().st_size <= MAX_BYTES:
            with _as_file(content := path.read_bytes()) as copy:
                return read_sentry(copy, detector), content
    read_sentry(file, detector)  # This says what is wrong, under the file's own name.
    raise ToposentryError(f"cannot make a copy of {file}; check that TMPDIR has room, and try again")


@contextmanager
def _as_file(content: bytes) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as private:
        (path := Path(private, "copy.sentry")).write_bytes(content)
        yield path


def plan_workers(ray: Any, device: str) -> tuple[int, int, bool]:
    """Return the number of workers, one for each CPU or GPU, the cores of each, and whether they use GPUs."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    has_gpus = any(node.get("GPU", 0) >= 1 for node in nodes)
    unit = "GPU" if device.startswith("cuda") or (device == "auto" and has_gpus) else "CPU"
    usable = [node for node in nodes if node.get(unit, 0) >= 1]
    if not usable:
        raise ToposentryError(f"the Ray cluster has no {unit}; add a worker node")
    cores = min(int(node.get("CPU", 0)) // int(node[unit]) for node in usable)
    return sum(int(node[unit]) for node in usable), min(cores, _MAX_CORES), unit == "GPU"


def _collect(dataset: Any, stream: ImageStream, progress: bool) -> Iterator[ScoredImages]:
    """Yield the workers' scored images in input order, and add what they left out to `stream`.

    A worker's error is raised only after the job has ended. Shutting Ray down during a job would end the
    process.
    """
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
    """A Ray actor that loads the model once, and then scans one group of files for each task.

    Tasks and results are pickled. They travel only between the cluster's own processes, as all of Ray's data
    does.
    """

    def __init__(
        self, content: bytes, options: Mapping[str, Any], alpha: float, folder: Path, release: str
    ) -> None:
        self._alpha = alpha
        self._sentry: Sentry | ToposentryError
        # Relative paths, and a model's module beside them, then mean what they do to the caller.
        with suppress(OSError):
            os.chdir(folder)
        with _as_file(content) as path:
            try:
                if (own := version("toposentry")) != release:
                    raise ToposentryError(f"a Ray node has toposentry {own}; install {release} on every node")
                self._sentry = Sentry.load(path, **options)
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
        try:
            parts = list(judge(sentry.model, sentry.fitted, stream, self._alpha, progress=False))
        except ToposentryError as error:
            return error
        return parts, stream.unreadable, stream.skipped, stream.done


@contextmanager
def local_settings() -> Iterator[dict[str, str]]:
    """Yield environment variables for a cluster that talks to this machine alone and needs a token.

    Even with usage statistics off, a head node asks the cloud's metadata service where it runs. It skips that
    request if its home folder contains a cluster configuration, so `HOME` is a temporary folder with an empty
    one.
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
def connected(address: str, *, log_to_driver: bool = False) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`. A connection made here is closed afterwards."""
    options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": log_to_driver}
    if address.startswith("ray://"):
        raise ToposentryError(f"Ray Data cannot run through a client address; {_join_advice('HOST:6379')}")
    with ExitStack() as stack:
        if address == "local":
            options |= {"include_dashboard": False, "runtime_env": {"env_vars": {"HOME": str(Path.home())}}}
            # Ray reads some of these as it is imported.
            stack.enter_context(_set_environment(stack.enter_context(local_settings())))
        ray = import_extra("ray", "ray")
        import_extra("ray.data", "ray")
        logging.getLogger("ray.data").setLevel(logging.ERROR)
        if not ray.is_initialized():
            stack.callback(ray.shutdown)
            try:
                ray.init(address, **options)
            except (ConnectionError, ValueError, RuntimeError) as error:
                # Ray reached the cluster, and then looked in vain for one of its nodes on this machine.
                if "node to connect to" in str(error.__cause__):
                    raise ToposentryError(
                        f"this machine is not a node of the Ray cluster; {_join_advice(address)}"
                    ) from error
                raise ToposentryError(
                    f"cannot reach Ray at '{address}' ({first_line(error)}); give host:port, auto or local"
                ) from error
        yield ray


def _join_advice(address: str) -> str:
    return f"scan from a node, or first join with: ray start --address={address} --num-cpus=0 --num-gpus=0"


@contextmanager
def _set_environment(values: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
