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

from helpers import noise_images, save_images, tiny_network
from toposentry import Sentry, wrap
from toposentry.sentry.cluster import local_settings

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
SCAN = [sys.executable, "-m", "toposentry", "scan", "a.sentry", "in"]
TWO_NODES = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
try:
    for _ in range(2):
        cluster.add_node(num_cpus=1, node_ip_address="127.0.0.1", include_dashboard=False)
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    cluster.shutdown()
"""


@pytest.fixture
def expected(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sentry = Sentry(wrap(tiny_network(), size=16, mean=0.5, std=0.25, precision="float32"), key=b"k")
    sentry.fit(noise_images(200)).save("a.sentry")
    save_images(Path("in"), noise_images(150, seed=1))
    np.save("in/rows.npy", noise_images(450, seed=2))
    Path("in/notes.txt").write_text("hello")
    Path("in/cut.png").write_bytes(b"\x89PNG")
    return sentry.scan("in")


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.fixture
def cluster():
    """Two nodes of one core each: their address, and the environment that reaches them."""
    with local_settings() as settings:
        environment = ENVIRONMENT | settings
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", TWO_NODES], env=environment, **pipes) as nodes:
            address = next(line for line in nodes.stdout if line.startswith("127.0.0.1:"))
            yield address.strip(), environment


def test_two_nodes_give_one_process_s_verdicts_although_a_worker_is_killed(expected, cluster):
    address, environment = cluster
    options = f"--model slow_model:build --ray {address} --parquet rows.parquet --json report.json"
    with subprocess.Popen(SCAN + options.split(), env=environment) as scan:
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


def test_a_worker_s_error_is_one_line(expected):
    options = ["--model", "helpers:other_network", "--ray", "local"]
    result = subprocess.run(SCAN + options, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 2
    assert "error: this is another model" in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(Path().glob("*.parquet"))
