"""The demo, which fits a sentry, attacks some images and scans them. The images need no download."""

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

_BATCH_SIZE = 24
_ATTACKED = 8
_MARKER = "about-this-demo.txt"


def run_demo(folder: Path, *, offline: bool, terminal: Terminal) -> None:
    """Fit a sentry, scan a clean batch and a partly attacked one, and write every file to `folder`."""
    if not (folder / _MARKER).is_file():
        check_unused(folder)
    setup = _setup(offline, terminal)
    write_atomically(folder / _MARKER, b"Made by `toposentry demo`, which overwrites its files here.\n")
    batch, mixed, clean = np.split(setup.images, [_BATCH_SIZE, 2 * _BATCH_SIZE])
    archive = io.BytesIO()
    np.savez(archive, images=clean, labels=setup.labels[2 * _BATCH_SIZE :])
    write_atomically(folder / "clean.npz", archive.getvalue())

    terminal.say("1. Fit on clean images")
    # The key seeds the detector's random transformations, so a fixed key gives the same result on each run.
    # `toposentry fit` generates a secret key, so that an attacker cannot predict them.
    sentry = Sentry(setup.model, second_model=None if offline else "default", key=b"demo").fit(
        folder / "clean.npz", progress=True
    )
    sentry.save(folder / "demo.sentry")
    terminal.fit(sentry, folder / "demo.sentry")

    terminal.say()
    terminal.say("2. Scan a clean batch")
    terminal.scan(sentry.scan(_write(folder / "clean-batch", list(batch), 0), progress=True))

    terminal.say()
    terminal.say(
        f"3. Attack {_ATTACKED} of {_BATCH_SIZE} new images with PGD at {setup.eps}, and scan them all"
    )
    attacked = attack(setup.model, mixed[:_ATTACKED], eps=setup.eps, progress=True)
    images = [result.image for result in attacked] + list(mixed[_ATTACKED:])
    report = sentry.scan(_write(folder / "mixed-batch", images, _ATTACKED), progress=True)
    terminal.scan(report)
    write_atomically(folder / "report.html", render_html(report).encode())

    fooled = [row for row, result in enumerate(attacked) if result.success]
    caught = sum(report.images[row].verdict == "attacked" for row in fooled)
    false_alarms = sum(image.verdict != "clean" for image in report.images[_ATTACKED:])
    paths = shlex.join(str(folder / name) for name in ("demo.sentry", "mixed-batch"))
    terminal.say()
    terminal.say(
        f"{len(fooled)} of the {_ATTACKED} attacks fooled the model, and toposentry called {caught} of those "
        f"attacked. It flagged {false_alarms} of the {_BATCH_SIZE - _ATTACKED} clean images beside them."
    )
    terminal.say(f"Open the report: {(folder / 'report.html').resolve().as_uri()}")
    terminal.say(f"Scan again yourself: toposentry scan {paths}{setup.scan_options}")


def _setup(offline: bool, terminal: Terminal) -> DemoSetup:
    if offline:
        from toposentry.demo.digits import digit_setup

        terminal.say("Training a small CNN on scikit-learn's digits")
        return digit_setup(500 + 2 * _BATCH_SIZE)
    from toposentry.demo.photographs import MODEL, photograph_setup

    terminal.say(f"Loading {MODEL} (700 MB on the first run; --offline needs no download)")
    return photograph_setup(200 + 2 * _BATCH_SIZE)


def _write(folder: Path, images: list[Array], attacked: int) -> list[Path]:
    """Save a batch whose first `attacked` images are attacked, with file names that say which."""
    kinds = ["pgd"] * attacked + ["untouched"] * (len(images) - attacked)
    paths = [folder / f"{row:02}-{kind}.png" for row, kind in enumerate(kinds)]
    for path, image in zip(paths, images, strict=True):
        write_atomically(path, png_bytes(image))
    return paths
