import _thread
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from cli.processes import child_environment
from helpers import noise_images, save_images, tiny_network
from packing import pack, png, table
from toposentry import Monitor, Sentry, wrap
from toposentry.cli.app import app
from toposentry.serving.watch.journal import Done, open_journal

WATCH = "watch a.sentry in --model helpers:tiny_network -o log --settle 0.1"


def lines():
    text = Path("log").read_text() if Path("log").exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def once(options=""):
    return CliRunner().invoke(app, f"{WATCH} --once --patience 0 {options}".split())


def start(options="", **streams):
    command = [sys.executable, "-m", "toposentry", *f"{WATCH} {options}".split()]
    return subprocess.Popen(command, env=child_environment(), **streams)


def wait_until(condition, meanwhile=lambda: None, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        meanwhile()
        time.sleep(0.005)


def wait_for(count):
    wait_until(lambda: len(lines()) >= count, seconds=120)


def lines_of(name):
    return [line for line in lines() if line["path"] == f"in/{name}"]


def watch_during(scenario, options=""):
    """Watch in this process, which saves starting one, until `scenario` has ended on another thread."""
    has_stopped = threading.Event()

    def play():
        try:
            scenario()
        finally:
            if not has_stopped.is_set():
                _thread.interrupt_main()

    with ThreadPoolExecutor(1) as pool:
        played = pool.submit(play)
        result = CliRunner().invoke(app, f"{WATCH} {options}".split())
        has_stopped.set()
    played.result()
    assert result.exit_code == 130


def pictures(count):
    return [path.read_bytes() for path in save_images(Path("spare"), noise_images(count, seed=5))]


def keep_unsettled(name):
    """Return once the watch has seen this file, which meanwhile grows by bytes that decoders ignore."""
    marker = f"after-{name}"
    shutil.copy("spare/000.png", Path("in", marker))
    with Path("in", name).open("ab", buffering=0) as file:
        wait_until(lambda: lines_of(marker), lambda: file.write(b"x"))


def fail_to_write(patch, after):
    """The log takes only the first bytes of the next lines."""

    def cut(descriptor, sync=os.fsync):
        if os.path.samestat(os.fstat(descriptor), Path("log").stat()) and Path("log").stat().st_size > size:
            if after is not None:
                os.ftruncate(descriptor, size + after)
            raise OSError(28, "No space left on device")
        sync(descriptor)

    Path("log").touch()
    size = Path("log").stat().st_size
    patch.setattr(os, "fsync", cut)


@pytest.fixture(scope="module")
def fitted():
    model = wrap(tiny_network(), size=224, mean=0.5, std=0.25, precision="float32")
    return Sentry(model, "low-confidence").fit(noise_images(200))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, fitted):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    fitted.save("a.sentry")


def test_after_kill_9_no_image_is_lost_or_counted_twice(fitted):
    paths = save_images(Path("in"), noise_images(200, seed=1))
    process = start()
    wait_for(1)
    process.kill()
    process.wait()
    assert len(lines()) < 200
    process = start()
    try:
        wait_for(200)
        content = save_images(Path(), noise_images(1, seed=2))[0].read_bytes()
        Path("in/late.png").write_bytes(content[:300])
        # Files are read oldest first, so once this one has its line, the half-written one has been tried.
        paths += save_images(Path("in"), noise_images(1, seed=3), "later")
        wait_for(201)
        assert not lines_of("late.png")
        Path("in/late.png").write_bytes(content)
        wait_for(202)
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
    save_images(Path("in"), noise_images(2, seed=1))
    once()
    save_images(Path("in"), noise_images(4, seed=2), "b")
    with monkeypatch.context() as patch:
        fail_to_write(patch, written)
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
    assert sum("score" in line for line in lines()) == 4
    assert sum(line["verdict"] == "unreadable" for line in lines()) == 2
    assert [line["verdict"] for line in lines_of("notes.txt") + lines_of("._rows.npy")] == ["skipped"] * 2
    first.touch()
    first.parent.rename("away")
    assert once("--state in/state").exit_code == 0
    Path("away").rename(first.parent)
    assert once("--state in/state").exit_code == 0
    times = first.stat().st_atime_ns, first.stat().st_mtime_ns
    save_images(first.parent, noise_images(1, seed=3))
    os.utime(first, ns=times)
    once("--state in/state")
    assert [line["path"] for line in lines()[8:]] == [str(first)]


def test_lines_left_by_a_crash_still_set_the_status(monkeypatch):
    Path("in/empty.png").touch()
    with monkeypatch.context() as patch:
        fail_to_write(patch, 0)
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


def test_a_skipped_file_gets_a_line_and_leaves_the_status_clean():
    Path("in/notes.txt").write_text("hello")
    assert once().exit_code == 0
    assert [(line["number"], line["path"], line["verdict"]) for line in lines()] == [
        (1, "in/notes.txt", "skipped")
    ]


def test_a_file_that_is_rewritten_without_end_has_its_contents_scored(fitted):
    contents = pictures(2)

    def rewrite():
        # Writing in place, without emptying the file first, never shows it half written.
        with Path("in/live.png").open("r+b") as file:
            file.write(contents[int(time.monotonic() / 0.3) % 2].ljust(2_000, b"x"))

    Path("in/live.png").write_bytes(contents[0].ljust(2_000, b"x"))
    watch_during(lambda: wait_until(lambda: len(lines()) >= 2, rewrite), "--settle 60")
    assert {line["path"] for line in lines()} == {"in/live.png"}
    assert sorted(line["score"] for line in lines()[:2]) == pytest.approx(
        sorted(image.score for image in fitted.scan("spare").images), abs=1e-4
    )


@pytest.mark.parametrize("size", [0, 40 << 20], ids=["small", "too large for a snapshot"])
def test_once_ends_with_a_line_for_a_file_that_never_stops_growing(size):
    Path("in/live.png").write_bytes(pictures(1)[0].ljust(size, b"x"))
    with ThreadPoolExecutor(1) as pool, Path("in/live.png").open("ab", buffering=0) as file:
        growing = pool.submit(wait_until, lines, lambda: file.write(b"x"))
        result = once("--settle 0.5")
        growing.result()
    (line,) = lines()
    if size:
        assert (result.exit_code, line["reason"]) == (2, "it kept changing before it was read")
    else:
        assert "score" in line


def test_a_file_removed_before_it_settles_is_scored_or_named(fitted):
    Path("in/gone.png").write_bytes(pictures(2)[1])
    Path("in/large.png").touch()
    os.truncate("in/large.png", 40 << 20)

    def scenario():
        with ThreadPoolExecutor(1) as pool:
            large = pool.submit(keep_unsettled, "large.png")
            large.add_done_callback(lambda _: Path("in/large.png").unlink())
            keep_unsettled("gone.png")
            Path("in/gone.png").unlink()
        wait_until(lambda: lines_of("gone.png") and lines_of("large.png"))

    watch_during(scenario, "--settle 0.5")
    assert [line["score"] for line in lines_of("gone.png")] == pytest.approx(
        [fitted.check("spare/001.png").score], abs=1e-4
    )
    assert [line["reason"] for line in lines_of("large.png")] == ["it was removed before it was read"]


def test_a_file_that_comes_and_goes_while_the_model_runs_is_scored(monkeypatch):
    first, second = pictures(2)
    Path("in/first.png").write_bytes(first)
    was_read, open_file = threading.Event(), Path.open

    def noting(path, mode="r", *arguments, **options):
        file = open_file(path, mode, *arguments, **options)
        if (str(path), mode) == ("in/brief.png", "rb"):
            was_read.set()
        return file

    def slow(monitor, stream, judge=Monitor.judge):
        if not was_read.is_set():
            Path("brief.png").write_bytes(second)
            Path("brief.png").rename("in/brief.png")
            was_read.wait(10)
            Path("in/brief.png").unlink()
        return judge(monitor, stream)

    monkeypatch.setattr(Path, "open", noting)
    monkeypatch.setattr(Monitor, "judge", slow)
    once()
    assert [(line["path"], "score" in line) for line in lines()] == [
        ("in/first.png", True),
        ("in/brief.png", True),
    ]


def test_an_upload_that_is_renamed_when_whole_gets_one_line():
    Path("in/a.part").write_bytes(pictures(1)[0])

    def scenario():
        keep_unsettled("a.part")
        Path("in/a.part").rename("in/a.png")
        wait_until(lambda: lines_of("a.png"))

    watch_during(scenario, "--settle 0.8")
    assert [line["path"] for line in lines()[1:]] == ["in/a.png"]


@pytest.mark.parametrize("through_the_shell", [False, True], ids=["-o", ">>"])
def test_a_rotated_log_is_followed_and_sighup_is_survived(through_the_shell):
    with Path("log").open("ab") as log:
        options = "--patience 0" + " -o -" * through_the_shell
        process = start(options, stdout=log if through_the_shell else None, stderr=subprocess.PIPE, text=True)
    try:
        for number in (1, 2, 3):
            # An unreadable file is named on standard error once its line is safely in the log.
            Path(f"in/{number}.png").touch()
            assert any(f"{number}.png" in line for line in process.stderr)
            assert [line["number"] for line in lines()] == [number]
            Path("log").rename("log.1")
            if number == 1:
                process.send_signal(signal.SIGHUP)
                Path("log").touch()
            else:
                Path("log.1").unlink()
    finally:
        process.send_signal(signal.SIGTERM)
    assert process.wait() == 130


def test_a_file_that_makes_scoring_raise_costs_only_its_own_line(monkeypatch):
    def judge_but_for_one(monitor, stream, judge=Monitor.judge):
        parts = judge(monitor, stream)
        if any(image.path.endswith("001.png") for part in parts for image in part.images):
            raise TypeError("an odd file")
        return parts

    save_images(Path("in"), noise_images(3, seed=1))
    monkeypatch.setattr(Monitor, "judge", judge_but_for_one)
    assert once().exit_code == 2
    assert [(line["path"], line.get("reason") if "score" not in line else None) for line in lines()] == [
        ("in/000.png", None),
        ("in/002.png", None),
        ("in/001.png", "scoring it failed (TypeError: an odd file)"),
    ]


def test_a_model_that_fails_on_every_image_leaves_the_files_for_the_next_run(monkeypatch):
    save_images(Path("in"), noise_images(2, seed=1))
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "judge", lambda *_: 1 / 0)
        assert (once().exit_code, lines()) == (2, [])
    once()
    assert ["score" in line for line in lines()] == [True, True]


def test_a_file_that_kills_the_process_is_named_after_a_few_restarts(monkeypatch):
    def die_on_one(monitor, stream, judge=Monitor.judge):
        parts = judge(monitor, stream)
        if any(image.path.endswith("001.png") for part in parts for image in part.images):
            shutil.copy("state", "state at the crash")
            raise KeyboardInterrupt
        return parts

    save_images(Path("in"), noise_images(3, seed=1))
    monkeypatch.setattr(Monitor, "judge", die_on_one)
    for _ in range(4):
        assert once("--state state").exit_code == 130
        Path("state at the crash").replace("state")
    assert once("--state state").exit_code == 2
    assert [(line["path"], "score" in line) for line in lines()] == [
        ("in/000.png", True),
        ("in/001.png", False),
        ("in/002.png", True),
    ]


def test_a_new_file_does_not_wait_for_every_finished_one_to_be_examined(monkeypatch):
    contents, calls = pictures(3), []
    Path("in/0").write_bytes(contents[0])
    for number in range(1, 30_000):
        os.link("in/0", f"in/{number}")
    found = Path("in/0").stat()
    done = Done(f"{found.st_mtime_ns} {found.st_ctime_ns} {found.st_size} {found.st_ino}", b"")
    with open_journal(Path("state")) as journal:
        journal.commit({b"%d" % number: done for number in range(30_000)}, {}, b"")
    monkeypatch.setattr(os, "stat", lambda *a, stat=os.stat, **k: calls.append(None) or stat(*a, **k))
    Path("in/first.png").write_bytes(contents[1])

    def scenario():
        wait_for(1)
        Path("new.png").write_bytes(contents[2])
        calls.clear()
        Path("new.png").rename("in/new.png")
        while len(lines()) < 2:
            assert len(calls) < 30_000
            time.sleep(0.02)
        # A finished file that is rewritten in place is still found.
        Path("in/first.png").write_bytes(contents[0])
        wait_until(lambda: len(lines_of("first.png")) == 2)

    watch_during(scenario, "--state state --settle 0")


@pytest.mark.parametrize("snapshots", [True, False])
def test_each_member_of_an_archive_gets_one_line_even_if_it_arrives_in_halves(monkeypatch, snapshots):
    if not snapshots:
        monkeypatch.setattr("toposentry.serving.watch.inbox.MAX_SNAPSHOT_BYTES", 0)
    images = [png(image) for image in noise_images(6, seed=5)]
    shard = pack("tar", {"0.png": images[0], "0.cls": b"1", "1.png": images[1], "2.png": b"\0"})

    def scenario():
        Path("in/a.tar").write_bytes(shard[:3_000])
        # Files are read oldest first, so once this one has its line, the half-written one has been tried.
        Path("in/b.png").write_bytes(images[2])
        wait_for(1)
        with Path("in/a.tar").open("ab") as file:
            file.write(shard[3_000:])
        wait_for(5)

    watch_during(scenario)
    Path("in/c.parquet").write_bytes(table({"image": images[3:5]}))
    for _ in range(2):
        once()
    members = [f"a.tar/{name}" for name in ("0.png", "1.png", "2.png", "0.cls")]
    expected = ["b.png", *members, "c.parquet[0]", "c.parquet[1]"]
    assert [line["path"] for line in lines()] == [f"in/{name}" for name in expected]
    assert [line["verdict"] for line in lines()[3:5]] == ["unreadable", "skipped"]
