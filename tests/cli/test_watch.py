import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from helpers import noise_images, save_images, tiny_network
from toposentry import Monitor, Sentry, wrap
from toposentry.cli.app import app
from toposentry.sentry import watching
from toposentry.sentry.journal import open_journal

WATCH = "watch a.sentry in --model helpers:tiny_network -o log --settle 0.1"


def lines():
    text = Path("log").read_text() if Path("log").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def once(options=""):
    return CliRunner().invoke(app, f"{WATCH} --once --patience 0 {options}".split())


def start():
    command = [sys.executable, "-m", "toposentry", *WATCH.split()]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])})


def wait_for(count):
    deadline = time.monotonic() + 120
    while len(lines()) < count:
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(autouse=True)
def fitted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    model = wrap(tiny_network(), size=224, mean=0.5, std=0.25, precision="float32")
    (sentry := Sentry(model, "low-confidence").fit(noise_images(200))).save("a.sentry")
    return sentry


def test_after_kill_9_no_image_is_lost_or_counted_twice(fitted):
    paths = save_images(Path("in"), noise_images(400, seed=1))
    process = start()
    wait_for(1)
    process.kill()
    process.wait()
    assert len(lines()) < 400
    process = start()
    try:
        wait_for(400)
        content = save_images(Path(), noise_images(1, seed=2))[0].read_bytes()
        Path("in/late.png").write_bytes(content[:300])
        time.sleep(1)
        assert len(lines()) == 400
        Path("in/late.png").write_bytes(content)
        wait_for(401)
    finally:
        process.send_signal(signal.SIGTERM)
    assert process.wait() == 130
    expected = Monitor(fitted).observe([*paths, "in/late.png"])
    assert [(line["number"], line["path"]) for line in lines()] == [
        (one.number, one.result.path) for one in expected
    ]
    assert [line["level"] for line in lines()] == pytest.approx([one.level for one in expected])


@pytest.mark.parametrize("written", [0, 10, 500, None])
def test_a_crash_while_writing_loses_and_repeats_nothing(monkeypatch, written):
    def crash(self, content):
        self.output.write(content[:written])
        if content:
            raise MemoryError

    save_images(Path("in"), noise_images(2, seed=1))
    once()
    save_images(Path("in"), noise_images(4, seed=2), "b")
    with monkeypatch.context() as patch:
        patch.setattr(watching.Watch, "_write", crash)
        assert once().exit_code == 2
    once()
    assert [line["number"] for line in lines()] == [1, 2, 3, 4, 5, 6]


def test_odd_files_are_reported_once_and_changed_ones_again():
    first, _ = save_images(Path("in/sub"), noise_images(2, seed=1))
    np.save("in/rows.npy", noise_images(2, seed=2))
    Path("in/notes.txt").write_text("hello")
    Path("in/loop").symlink_to(".")
    Path(os.fsdecode(b"in/\x1b[31m\xff.jpg")).write_bytes(b"")
    Path("in/bad.npy").write_bytes(Path("in/rows.npy").read_bytes().replace(b"}", b" ", 1))
    Path("in/._rows.npy").write_bytes(b"\0\5\x16\7")
    result = once("--state in/state")
    assert result.exit_code == 2
    assert "notes.txt" in result.stderr
    assert "\x1b" not in result.stderr
    assert [line["verdict"] == "unreadable" for line in lines()] == [False] * 4 + [True] * 2
    first.touch()
    first.parent.rename("away")
    assert once("--state in/state").exit_code == 0
    Path("away").rename(first.parent)
    assert once("--state in/state").exit_code == 0
    times = first.stat().st_atime_ns, first.stat().st_mtime_ns
    save_images(first.parent, noise_images(1, seed=3))
    os.utime(first, ns=times)
    once("--state in/state")
    assert [line["path"] for line in lines()[6:]] == [str(first)]


def test_lines_left_by_a_crash_still_set_the_status(monkeypatch):
    Path("in/empty.png").touch()
    with monkeypatch.context() as patch:
        patch.setattr(watching.Watch, "_write", lambda _, content: content and 1 / 0)
        once()
    result = once()
    assert (result.exit_code, "empty.png" in result.stderr, len(lines())) == (2, True, 1)


def test_an_alarm_is_said_and_sets_the_status():
    save_images(Path("in"), noise_images(30, seed=1) // 2)
    save_images(Path("in"), noise_images(30, seed=2) // 2 + 128, "b")
    result = once("--run-length 100")
    assert (result.exit_code, "ALARM: altered" in result.stderr) == (3, True)


def test_a_state_that_is_foreign_or_in_use_is_refused_and_kept():
    Path("notes").write_text("my notes " * 20)
    assert once("--state notes").exit_code == 2
    assert Path("notes").read_text() == "my notes " * 20
    with open_journal(Path("state")):
        assert "another watch" in once("--state state").stderr
