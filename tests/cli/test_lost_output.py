"""Output that cannot be written whole is an error, and is never mistaken for a verdict."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from cli.processes import child_environment
from helpers import noise_images, save_images, tiny_network
from toposentry import Sentry, wrap
from toposentry.cli.app import app

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and limits on file sizes")
MODEL = "--model helpers:tiny_network"
LIMIT = 1 << 24
WITH_A_LIMIT = f"""
import resource
from toposentry.cli import main

resource.setrlimit(resource.RLIMIT_FSIZE, [{LIMIT}] * 2)
main()
"""


def run(line, stdout, stderr=subprocess.PIPE, unbuffered="1"):
    command = [sys.executable, "-c", WITH_A_LIMIT, *line.split()]
    environment = child_environment() | {"PYTHONUNBUFFERED": unbuffered}
    return subprocess.run(command, stdout=stdout, stderr=stderr, env=environment, text=True, timeout=120)


@pytest.fixture
def clean_batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = wrap(tiny_network(), size=16, mean=0.5, std=0.25, precision="float32")
    sentry = Sentry(model, "low-confidence", key=b"k").fit(noise_images(200))
    sentry.save("a.sentry")
    assert sentry.scan(save_images(Path("in"), noise_images(20, seed=1))).verdict == "clean"


@pytest.fixture
def nearly_full(tmp_path):
    """A file with room for ten bytes. As on a full disk, a longer write is cut short, and the next fails."""
    with (tmp_path / "log").open("wb", buffering=0) as file:
        file.seek(LIMIT - 11)
        file.write(b"\n")
        yield file


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture
def full_device():
    with Path("/dev/full").open("wb") as file:
        yield file


def test_a_report_that_is_cut_short_is_an_error(clean_batch, nearly_full):
    result = run(f"scan a.sentry in {MODEL} --json -", nearly_full)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1].startswith("error: cannot write to standard output")


def test_a_watch_whose_lines_are_cut_short_fails_and_loses_none(clean_batch, nearly_full):
    watch = f"watch a.sentry in {MODEL} --once --settle 0"
    assert run(watch, nearly_full).returncode == 2
    assert CliRunner().invoke(app, f"{watch} -o log".split()).exit_code == 0
    lines = map(json.loads, Path("log").read_bytes()[LIMIT - 10 :].splitlines())
    assert [(line["number"], line["path"]) for line in lines] == [
        (number + 1, f"in/{number:03}.png") for number in range(20)
    ]


def test_a_clean_batch_into_a_closed_pipe_is_not_attacked_and_its_report_is_kept(clean_batch, closed_pipe):
    assert run(f"scan a.sentry in {MODEL} --json report.json", closed_pipe, closed_pipe).returncode == 2
    assert json.loads(Path("report.json").read_text())["verdict"] == "clean"


@pytest.mark.parametrize(
    ("line", "target", "unbuffered"),
    [
        ("--help", "closed_pipe", ""),
        ("--version", "nearly_full", "1"),
        ("--version", "full_device", ""),
        ("scan --no-such-option", "closed_pipe", "1"),
        ("watch a.sentry no-such-folder", "full_device", "1"),
    ],
)
def test_any_command_that_loses_output_exits_with_2(request, line, target, unbuffered):
    stream = request.getfixturevalue(target)
    assert run(line, stream, stream, unbuffered).returncode == 2
