"""Saves attacked images as a folder of lossless PNG files with a manifest."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import torch

from toposentry.arrays import Array
from toposentry.attacks.evasion import Evasion
from toposentry.attacks.kinds import AttackRun
from toposentry.attacks.preparing import prepare
from toposentry.attacks.run import attack_stream
from toposentry.attacks.settings import AttackSettings
from toposentry.errors import ToposentryError
from toposentry.files import check_writable, write_atomically
from toposentry.images import ImageStream
from toposentry.images.convert import encode
from toposentry.models import Model
from toposentry.results import Unreadable

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class ManifestRow:
    """The outcome for one image. `path` is relative to the folder, or None if the image was not written."""

    path: str | None
    source: str
    original_prediction: str
    prediction: str
    success: bool
    similarity: float


@dataclass(frozen=True)
class Manifest:
    """The content of `manifest.json`: the attack's settings, and the outcome for every image.

    `evasion` is "with the key" or "without the key" if the attack also aimed at a sentry, and otherwise None.
    """

    model: str
    settings: AttackSettings
    evasion: str | None
    images: tuple[ManifestRow, ...]
    unreadable: tuple[Unreadable, ...]


def check_unused(folder: Path) -> None:
    """Refuse a non-empty folder, as its files could be overwritten or be mistaken for attacked images."""
    check_writable(folder / MANIFEST)
    if folder.exists() and any(folder.iterdir()):
        raise ToposentryError(f"the folder {folder} is not empty; choose a new or empty one")


def png_bytes(image: Array) -> bytes:
    """Encode a uint8 (H, W, C) image as a PNG file."""
    return encode(torch.from_numpy(image).permute(2, 0, 1), "PNG", compress_level=1)


def save_attacks(
    model: Model,
    stream: ImageStream,
    settings: AttackSettings,
    folder: Path,
    run: AttackRun | None = None,
    *,
    only_successful: bool = False,
    progress: bool = False,
) -> Manifest:
    """Attack the images of `stream`, and write each to `folder` as soon as it is made.

    Args:
        model: The model to fool.
        stream: The clean images.
        settings: The attack and its budget.
        folder: A new or empty folder. Its PNG files are numbered in input order.
        run: What `prepare` gave. Only an attack that learns nothing in advance can do without it.
        only_successful: Whether to write only the images that fool the model.
        progress: Whether to show a progress bar on standard error.

    Returns:
        The manifest, which is written last, as `manifest.json`.
    """
    check_unused(folder)
    rows, run = [], run or prepare(model, settings, tuple)
    for number, result in enumerate(attack_stream(model, stream, settings, run, progress=progress)):
        name = None
        if result.success or not only_successful:
            name = f"{number:06}-{Path(result.source).stem[:50]}.png"
            write_atomically(folder / name, png_bytes(result.image))
        predictions = result.original_prediction, result.prediction
        rows.append(ManifestRow(name, result.source, *predictions, result.success, result.similarity))
    evaded = f"{'without' if run.key is None else 'with'} the key" if isinstance(run, Evasion) else None
    manifest = Manifest(model.recipe.source.name, settings, evaded, tuple(rows), tuple(stream.unreadable))
    write_atomically(folder / MANIFEST, json.dumps(asdict(manifest), indent=2).encode() + b"\n")
    return manifest
