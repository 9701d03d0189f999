import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from helpers import RESNET, noise_images, save_images
from toposentry import Sentry
from toposentry.cli.app import app
from toposentry.demo import digits as digits_module
from toposentry.demo.photographs import MODEL, random_crops

DIGITS = "--model toposentry.demo.digits:trained_model"
TINY = "--model helpers:tiny_network --size 16 --mean 0.5,0.5,0.5 --std 0.25,0.25,0.25"


def run(line):
    return CliRunner().invoke(app, line.split())


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, digits, sentry, clean, attacked):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(digits_module, "trained_model", lambda: digits.model)
    sentry.save("a.sentry")
    save_images(tmp_path / "clean", clean[:60])
    save_images(tmp_path / "attacked", attacked[:12])


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "toposentry", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Example" in result.stdout
    assert "typer" in result.stderr
    assert "torch" not in result.stderr
    assert "numpy" not in result.stderr


def test_exit_status_is_the_verdict(clean):
    np.save("faded.npy", clean[:30] // 8 + 200)
    statuses = [
        run(f"scan a.sentry {images} {DIGITS}").exit_code for images in ("clean", "attacked", "faded.npy")
    ]
    assert statuses == [0, 1, 3]


def test_fail_on_image_acts_on_one_image(sentry, attacked):
    """The flagged image is a mild one, since a plain attack would convict the batch by itself."""
    save_images(
        Path("mild"), [min(attacked, key=lambda image: abs(sentry.check(image).attacked_p_value - 0.02))]
    )
    line = f"scan a.sentry clean mild {DIGITS}"
    assert (run(line).exit_code, run(f"{line} --fail-on image").exit_code) == (0, 1)


def test_unreadable_files_exit_with_two_unless_attacked(clean):
    np.save("faded.npy", clean[:30] // 8 + 200)
    Path("bad.png").touch()
    results = [
        run(f"scan a.sentry {images} bad.png {DIGITS}") for images in ("clean", "attacked", "faded.npy")
    ]
    assert [result.exit_code for result in results] == [2, 1, 2]
    assert all("bad.png" in result.stdout for result in results)


def test_a_report_on_standard_output_stands_alone(monkeypatch, digits):
    monkeypatch.setattr(digits_module, "trained_model", lambda: print("Loaded") or digits.model)
    result = run(f"scan a.sentry attacked {DIGITS} --json - --csv out/a.csv --html out/a.html")
    assert [image["path"] for image in json.loads(result.stdout)["images"]][:1] == ["attacked/000.png"]
    assert "ATTACKED" in result.stderr
    assert all("attacked/011.png" in Path("out", name).read_text() for name in ("a.csv", "a.html"))


def test_a_plain_module_needs_its_options_only_at_fit():
    np.savez("noise.npz", images=noise_images(100), labels=np.arange(100) % 4)
    fitted = run(f"fit noise.npz {TINY} -o b.sentry")
    assert "accuracy" in fitted.stdout
    assert "Smallest alpha supported: 0.05." in fitted.stdout
    assert run("scan b.sentry noise.npz --model helpers:tiny_network").exit_code == 0


def test_attack_writes_what_scan_then_names():
    assert run(f"attack clean {DIGITS} --attack bim --eps 24/255 --only-successful -o new").exit_code == 0
    rows = json.loads(Path("new/manifest.json").read_text())["images"]
    report = json.loads(run(f"scan a.sentry new {DIGITS} --json -").stdout)
    assert report["verdict"] == "attacked"
    assert [image["prediction"] for image in report["images"]] == [
        r["prediction"] for r in rows if r["success"]
    ]


def test_an_evading_attack_says_what_it_knew():
    result = run(f"attack clean/000.png {DIGITS} --evade a.sentry --without-key --eps 0.3 --steps 5 -o new")
    assert result.exit_code == 0, result.stderr
    assert json.loads(Path("new/manifest.json").read_text())["evasion"] == "without the key"


def test_a_batch_detector_from_fit_to_report(digits, attacked):
    np.save("fit.npy", digits.images[:200])
    np.save("examples.npy", attacked)
    save_images(Path("faded"), digits.images[200:230] // 8 + 200)
    fitted = run(f"fit fit.npy {DIGITS} --detector sammd --attacked examples.npy -o b.sentry")
    assert "pixels of the reference images" in fitted.stdout
    assert "to train against" in fitted.stdout
    result = run(f"scan b.sentry faded {DIGITS} --json - --csv a.csv --html a.html")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["verdict"], report["detector"]) == (3, "altered", "sammd")
    assert {(image["verdict"], image["p_value"], image["score"]) for image in report["images"]} == {
        (None,) * 3
    }
    assert "faded/011.png" in Path("a.csv").read_text()
    # The page sets a file's folder apart from its name.
    assert "faded/011.png" in re.sub("<[^>]*>", "", Path("a.html").read_text())
    for line in ("attacked/000.png", "clean --fail-on image"):
        refused = run(f"scan b.sentry {line} {DIGITS}")
        assert refused.exit_code == 2
        assert "default detector" in refused.stderr


def test_a_downloaded_classifier_from_fit_to_scan():
    crops, _ = random_crops(36)
    np.save("fit.npy", crops[:32])
    np.save("spare.npy", crops[32:])
    assert run(f"fit fit.npy --model {RESNET} -o b.sentry").exit_code == 0
    assert run(f"attack spare.npy --model {RESNET} -o new").exit_code == 0
    assert run("scan b.sentry new --alpha 0.2 --fail-on image").exit_code == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"fit absent {DIGITS} -o new", "does not exist"),
        (f"fit empty {DIGITS} -o new", "is empty"),
        (f"fit attacked {DIGITS} -o new", "too few clean images"),
        (f"fit clean {DIGITS} -o clean", "also given"),
        (f"fit clean {DIGITS} -o empty", "is a folder"),
        (f"fit clean {DIGITS} --detector psychic -o new", "unknown detector"),
        (f"fit clean {DIGITS} --detector tpsammd -o new", "default detector"),
        (f"fit clean {DIGITS} --detector mmd --max-dim 1 -o new", "max_dim cannot be set"),
        (f"fit clean {DIGITS} --detector mksammd --sigma 0 -o new", "sigma is 0"),
        (f"fit clean {DIGITS} --attacked attacked -o new", "clean images alone"),
        ("reproduce power --cache new", "needs images"),
        ("reproduce power --data absent --cache new", "no data set"),
        ("reproduce power --data clean --batch-size 5,ten --cache new", "--batch-size"),
        (f"reproduce power --data clean {DIGITS} --cache new", "smaller --holdout"),
        (f"fit clean --model {MODEL} --outputs logits -o new", "--labels"),
        (f"fit normalised.npy {TINY} -o new", "already normalised"),
        ("fit clean --model empty -o new", "not an open_clip, timm or transformers"),
        ("fit clean --model absent:make -o new", "ModuleNotFoundError"),
        ("fit clean --model helpers:tiny_network -o new", "--size"),
        (f"fit clean {TINY} --mean half -o new", "--mean"),
        ("scan absent.sentry clean --json new", "not a file"),
        ("scan cut.sentry clean --json new", "truncated"),
        ("scan clean/000.png attacked --json new", "not a .sentry file"),
        ("scan a.sentry clean --json new", "--model"),
        ("scan a.sentry clean --model helpers:other_network --json new", "another model"),
        (f"scan a.sentry clean {DIGITS} --alpha 0.001 --json new", "too few clean images"),
        (f"scan a.sentry clean {DIGITS} --json a.sentry", "also given"),
        (f"scan a.sentry clean {DIGITS} --json - --csv -", "also given"),
        (f"attack clean {DIGITS} --eps 4 -o new", "4/255"),
        (f"attack clean {DIGITS} --attack magic -o new", "unknown attack"),
        (f"attack clean {DIGITS} -o attacked", "not empty"),
        (f"attack clean {DIGITS} --without-key -o new", "--evade FILE"),
        (f"attack clean {DIGITS} --evade cut.sentry -o new", "truncated"),
        ("demo --offline -o clean", "not empty"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(line, cause):
    Path("empty").mkdir()
    Path("cut.sentry").write_bytes(Path("a.sentry").read_bytes()[:-9])
    np.save("normalised.npy", noise_images(30) / 64 - 2)
    before = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    result = run(line)
    assert (result.exit_code, result.stdout) == (2, "")
    (message,) = result.stderr.splitlines()
    assert message.startswith("error: ")
    assert cause in message
    assert {path: path.stat().st_mtime_ns for path in Path().rglob("*")} == before


def test_a_crash_is_not_mistaken_for_an_attack(monkeypatch):
    monkeypatch.setattr(Sentry, "scan", lambda *_, **__: 1 / 0)
    result = run(f"scan a.sentry clean {DIGITS}")
    assert result.exit_code == 2
    assert "ZeroDivisionError" in result.stderr
