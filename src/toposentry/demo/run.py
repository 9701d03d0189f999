"""The demo, which fits a sentry, attacks some images and scans them. The images need no download."""

import io
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np

from toposentry.arrays import Array
from toposentry.attacks import attack
from toposentry.attacks.folder import check_unused, png_bytes
from toposentry.demo.examples import one_of_each
from toposentry.demo.setup import DemoSetup
from toposentry.files import write_atomically
from toposentry.report.html import render_html
from toposentry.report.terminal import Terminal
from toposentry.sentry import Sentry

_MARKER = "about-this-demo.txt"


def run_demo(folder: Path, *, offline: bool, terminal: Terminal) -> None:
    """Fit a sentry, scan a clean batch and a partly attacked one, and write every file to `folder`."""
    if not (folder / _MARKER).is_file():
        check_unused(folder)
    setup = _setup(offline, terminal)
    write_atomically(folder / _MARKER, b"Made by `toposentry demo`, which overwrites its files here.\n")
    size, count = setup.batch_size, setup.batch_size // 3
    batch, mixed, spare, clean = np.split(setup.images, [size, 2 * size, start := 2 * size + setup.spare])
    archive = io.BytesIO()
    np.savez(archive, images=clean, labels=setup.labels[start:])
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
    terminal.scan(
        sentry.scan(_write(folder / "clean-batch", [("untouched", image) for image in batch]), progress=True)
    )

    terminal.say()
    others = ", and others with one attack of each further kind" * bool(setup.spare)
    terminal.say(f"3. Attack {count} of {size} new images with PGD at {setup.eps}{others}, and scan them all")
    made = [("pgd", result) for result in attack(setup.model, mixed[:count], eps=setup.eps, progress=True)]
    for name, result in one_of_each(setup.model, spare) if setup.spare else ():
        if result is None:
            terminal.say(f"The attack {name} did not fool the model in its few steps, and is left out.")
        else:
            made.append((name, result))
    images = [(name, result.image) for name, result in made] + [
        ("untouched", image) for image in mixed[count:]
    ]
    report = sentry.scan(_write(folder / "mixed-batch", images), progress=True)
    terminal.scan(report)
    write_atomically(folder / "report.html", render_html(report).encode())

    verdicts = [report.images[row].verdict for row, (_, result) in enumerate(made) if result.success]
    false_alarms = sum(image.verdict != "clean" for image in report.images[len(made) :])
    paths = shlex.join(str(folder / name) for name in ("demo.sentry", "mixed-batch"))
    altered = f" and {verdicts.count('altered')} altered" * ("altered" in verdicts)
    terminal.say()
    terminal.say(
        f"{len(verdicts)} of the {len(made)} attacks fooled the model, and toposentry called "
        f"{verdicts.count('attacked')} of those attacked{altered}. It flagged {false_alarms} of the "
        f"{size - count} clean images beside them."
    )
    terminal.say(f"Open the report: {(folder / 'report.html').resolve().as_uri()}")
    terminal.say(f"Scan again yourself: toposentry scan {paths}{setup.scan_options}")


def _setup(offline: bool, terminal: Terminal) -> DemoSetup:
    if offline:
        from toposentry.demo.digits import digit_setup

        terminal.say("Training a small CNN on scikit-learn's digits")
        return digit_setup(548)
    from toposentry.demo.photographs import MODEL, photograph_setup

    terminal.say(f"Loading {MODEL} (800 MB on the first run; --offline needs no download)")
    return replace(photograph_setup(156), batch_size=9, spare=28)


def _write(folder: Path, images: list[tuple[str, Array]]) -> list[Path]:
    """Save a batch of images, each under a file name that gives its kind."""
    paths = [folder / f"{row:02}-{kind}.png" for row, (kind, _) in enumerate(images)]
    # An earlier run may have left other files, which the suggested scan of the folder would read.
    for path in folder.glob("[0-9][0-9]-*.png"):
        path.unlink()
    for path, (_, image) in zip(paths, images, strict=True):
        write_atomically(path, png_bytes(image))
    return paths
