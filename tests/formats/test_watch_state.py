"""`1/watch.sqlite` is the state of a watch as release 0.1.0 left it. Never write it again.

That watch had judged six images with `1/default.sentry`, and could not write the last line for a full disk.
"""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from formats import frozen
from toposentry.cli.app import app
from toposentry.serving.watch.journal import open_journal

FOLDER = Path(__file__).parent / "1"


def add_image(name, row):
    """PPM files are written by hand, so that their bytes are the same with every release of Pillow."""
    pixels = frozen.images("default")[1][row].permute(1, 2, 0).numpy()
    Path("in", name).write_bytes(b"P6 8 8 255\n" + pixels.tobytes())


def watch(output="log"):
    options = f"in --model formats.frozen:network --state state -o {output} --once --settle 0 --patience 0"
    return CliRunner().invoke(app, ["watch", str(FOLDER / "default.sentry"), *options.split()])


def evidence():
    with open_journal(Path("state")) as journal:
        return {name: values.sum() for name, values in journal.state().items() if "evidence" in name}


def test_a_released_state_keeps_its_files_numbers_evidence_and_unwritten_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copyfile(FOLDER / "watch.sqlite", "state")
    Path("in").mkdir()
    for row in range(6):
        add_image(f"{row}.ppm", row)
    Path("in/empty.png").touch()
    before = evidence()
    assert "6 files done" in watch().stderr
    assert evidence() == pytest.approx(before)
    add_image("copy.ppm", 0)
    watch()
    unwritten, empty, copy = map(json.loads, Path("log").read_text().splitlines())
    assert [(line["number"], line["path"]) for line in (unwritten, empty, copy)] == [
        (6, "in/5.ppm"),
        (7, "in/empty.png"),
        (8, "in/copy.ppm"),
    ]
    assert empty["level"] > 0
    assert not copy["counted"]
