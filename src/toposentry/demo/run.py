"""The main job from end to end, on images that need no download."""

import io
import shlex
from pathlib import Path

import numpy as np

from toposentry.arrays import Array
from toposentry.attacks import attack
from toposentry.attacks.folder import check_unused, png_bytes
from toposentry.demo.setup import DemoSetup
from toposentry.files import write_atomically
from toposentry.report.html import render_html
from toposentry.report.terminal import Terminal
from toposentry.sentry import Sentry

_BATCH = 24
_ATTACKED = 8
_MARKER = "about-this-demo.txt"


def run_demo(folder: Path, *, offline: bool, terminal: Terminal) -> None:
    """Fit, attack, and scan a clean and a mixed batch."""
    if not (folder / _MARKER).is_file():
        check_unused(folder)
    scene = _scene(offline, terminal)
    write_atomically(folder / _MARKER, b"Made by `toposentry demo`, which overwrites its files here.\n")
    batch, mixed, clean = np.split(scene.images, [_BATCH, 2 * _BATCH])
    archive = io.BytesIO()
    np.savez(archive, images=clean, labels=scene.labels[2 * _BATCH :])
    write_atomically(folder / "clean.npz", archive.getvalue())

    terminal.say("1. Fit on clean images")
    # A fixed key makes the demo repeat. `toposentry fit` draws a secret one.
    sentry = Sentry(scene.model, key=b"demo").fit(folder / "clean.npz", progress=True)
    sentry.save(folder / "demo.sentry")
    assert sentry.summary is not None
    terminal.fit(sentry.summary, scene.model.recipe, folder / "demo.sentry")

    terminal.say()
    terminal.say("2. Scan a clean batch")
    terminal.scan(sentry.scan(_write(folder / "clean-batch", list(batch), 0), progress=True))

    terminal.say()
    terminal.say(f"3. Attack {_ATTACKED} of {_BATCH} new images with PGD at {scene.eps}, and scan them all")
    attacked = attack(scene.model, mixed[:_ATTACKED], eps=scene.eps, progress=True)
    images = [result.image for result in attacked] + list(mixed[_ATTACKED:])
    report = sentry.scan(_write(folder / "mixed-batch", images, _ATTACKED), progress=True)
    terminal.scan(report)
    write_atomically(folder / "report.html", render_html(report).encode())

    fooled = [row for row, result in enumerate(attacked) if result.success]
    named = sum(report.images[row].verdict == "attacked" for row in fooled)
    false_alarms = sum(image.verdict != "clean" for image in report.images[_ATTACKED:])
    paths = shlex.join(str(folder / name) for name in ("demo.sentry", "mixed-batch"))
    terminal.say()
    terminal.say(
        f"{len(fooled)} of the {_ATTACKED} attacks fooled the model, and toposentry called {named} of those "
        f"attacked. It flagged {false_alarms} of the {_BATCH - _ATTACKED} clean images beside them."
    )
    terminal.say(f"Open the report: {(folder / 'report.html').resolve().as_uri()}")
    terminal.say(f"Scan again yourself: toposentry scan {paths}{scene.scan_options}")


def _scene(offline: bool, terminal: Terminal) -> DemoSetup:
    if offline:
        from toposentry.demo.digits import digit_setup

        terminal.say("Training a small CNN on scikit-learn's digits")
        return digit_setup(500 + 2 * _BATCH)
    from toposentry.demo.photographs import MODEL, photograph_setup

    terminal.say(f"Loading {MODEL} (600 MB on the first run; --offline needs no download)")
    return photograph_setup(200 + 2 * _BATCH)


def _write(folder: Path, images: list[Array], attacked: int) -> list[Path]:
    """Save a batch whose first images are the attacked ones, with the truth in the file names."""
    paths = [
        folder / f"{row:02}-{'pgd' if row < attacked else 'untouched'}.png" for row in range(len(images))
    ]
    for path, image in zip(paths, images, strict=True):
        write_atomically(path, png_bytes(image))
    return paths
