import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from cli.processes import child_environment
from helpers import noise_images, save_images, tiny_network
from packing import pack, png, table
from toposentry import Sentry, ToposentryError, scan_on_ray, wrap
from toposentry.serving.cluster import local_settings

ENVIRONMENT = child_environment()
SCAN = [sys.executable, "-m", "toposentry", "scan", "a.sentry", "in"]
THREE_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
try:
    for cores, gpus in [(2, 0), (1, 1), (1, 1)]:
        cluster.add_node(num_cpus=cores, num_gpus=gpus, node_ip_address="127.0.0.1", include_dashboard=False)
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
"""
REFIT_AFTER_READING = """
from pathlib import Path

def read_and_refit(*arguments, read=cluster.read_sentry):
    fitted = read(*arguments)
    Path("a.sentry").write_bytes(Path("b.sentry").read_bytes())
    return fitted

cluster.read_sentry = read_and_refit
"""
DYING_WORKER = """
import os

class Worker:
    def __init__(self, *arguments):
        pass

    def __call__(self, batch):
        os._exit(1)

cluster._Worker, cluster._MAX_RESTARTS = Worker, 1
"""
NO_NODE_HERE = """
import ray

ray._private.services.find_node_ids = set
"""


def scan_after(code):
    """The scan command, in a process that first runs `code`."""
    program = f"from toposentry.cli import main\nfrom toposentry.serving import cluster\n{code}\nmain()"
    return [sys.executable, "-c", program, *SCAN[3:]]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sentry = Sentry(wrap(tiny_network(), size=16, mean=0.5, std=0.25, precision="float32"), key=b"k")
    sentry.fit(noise_images(200)).save("a.sentry")
    save_images(Path("in"), noise_images(150, seed=1))
    np.save("in/rows.npy", noise_images(250, seed=2))
    files = [png(image) for image in noise_images(200, seed=3)]
    Path("in/shard.tgz").write_bytes(pack("tar.gz", {f"{row}.png": files[row] for row in range(100)}))
    Path("in/table.parquet").write_bytes(table({"image": files[100:]}, row_group_size=30))
    Path("in/notes.txt").write_text("hello")
    Path("in/cut.png").write_bytes(b"\x89PNG")
    return sentry.scan("in")


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture(scope="module")
def cluster():
    """The address of a head with two smaller GPU nodes, and the environment that reaches them.

    The GPUs are only declared to Ray. Where there is none, a worker falls back on the processor.
    """
    with local_settings() as settings:
        environment = ENVIRONMENT | settings
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", THREE_NODES], env=environment, **pipes) as nodes:
            address = next(line for line in nodes.stdout if line.startswith("127.0.0.1:"))
            yield address.strip(), environment


def test_unequal_nodes_give_one_process_s_verdicts_despite_a_killed_worker_and_a_refit(expected, cluster):
    address, environment = cluster
    Sentry(Sentry.load("a.sentry", tiny_network()).model, key=b"other").fit(noise_images(200)).save(
        "b.sentry"
    )
    options = f"--model slow_model:build --ray {address} --parquet rows.parquet --json report.json"
    with subprocess.Popen(scan_after(REFIT_AFTER_READING) + options.split(), env=environment) as scan:
        try:
            wait_until(
                lambda: scan.poll() is not None or (Path("victim").exists() and Path("victim").read_text())
            )
            os.kill(int(Path("victim").read_text()), signal.SIGKILL)
            assert scan.wait(180) == 2
        finally:
            scan.kill()
    rows, report = (
        pyarrow.parquet.read_table("rows.parquet").to_pydict(),
        json.loads(Path("report.json").read_text()),
    )
    assert rows["path"] == [*(image.path for image in expected.images), "in/cut.png"]
    assert rows["verdict"] == [*(image.verdict for image in expected.images), "unreadable"]
    assert rows["score"][:-1] == pytest.approx([image.score for image in expected.images], abs=0.01)
    assert (report["verdict"], report["p_value"]) == (expected.verdict, expected.p_value)
    assert report["skipped"] == ["in/notes.txt"]
    assert len(Path("loads").read_text().split()) == 3


@pytest.mark.parametrize(
    ("code", "message"),
    [(DYING_WORKER, "worker died more than 1 times"), (NO_NODE_HERE, "ray start --address=127.0.0.1:")],
    ids=["dying worker", "no node here"],
)
def test_a_job_that_cannot_run_ends_and_names_the_fix(expected, cluster, code, message):
    address, environment = cluster
    # Ray otherwise looks for a node on this machine for a minute.
    hurry = {"RAY_gcs_server_request_timeout_seconds": "3"} if code is NO_NODE_HERE else {}
    command = [*scan_after(code), "--ray", address]
    result = subprocess.run(command, env=environment | hurry, capture_output=True, text=True, timeout=150)
    assert result.returncode == 2
    assert message in result.stderr.splitlines()[-1]


def test_a_missing_or_damaged_file_is_named_before_ray_starts(tmp_path):
    (tmp_path / "cut.sentry").write_bytes(b"\0")
    for name in ("cut.sentry", "missing.sentry"):
        with pytest.raises(ToposentryError, match=name):
            scan_on_ray(tmp_path / name, tmp_path, "local")


def test_a_worker_s_error_is_one_line(expected):
    options = ["--model", "helpers:other_network", "--ray", "local"]
    result = subprocess.run(SCAN + options, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2
    assert "error: this is another model" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(Path().glob("*.parquet"))
