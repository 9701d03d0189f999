import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

from helpers import noise_images, save_images, tiny_network
from toposentry import Sentry, wrap
from toposentry.sentry.cluster import local_settings

ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
SCAN = [sys.executable, "-m", "toposentry", "scan", "a.sentry", "in"]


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
    with ExitStack() as stack, socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
        spare.close()
        environment = ENVIRONMENT | stack.enter_context(local_settings())
        scratch = stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True))
        start = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
        start += ["--node-ip-address=127.0.0.1", "--disable-usage-stats", "--object-store-memory=200000000"]
        head = ["--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={scratch}"]
        for options in (head, [f"--address=127.0.0.1:{port}"]):
            node = subprocess.Popen(
                start + options,
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdout=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(node)
            stack.callback(node.terminate)
            assert any("Ray runtime started" in line for line in node.stdout)
        yield f"127.0.0.1:{port}", environment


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
