"""Files as a release wrote them, which every later one must open. Never write a version's files again.

python tests/formats/frozen.py    # adds the folder of a new format version
"""

import json
from pathlib import Path

import torch
from torch import nn

from toposentry import Model, Sentry, load_model, wrap
from toposentry.demo.photographs import MODEL, random_crops
from toposentry.detectors import BATCH_DETECTORS, DETECTORS
from toposentry.sentry.file import FORMAT_VERSION


def scrambled(*shape):
    """Levels from integer arithmetic alone, so the same in every release of every library."""
    places = torch.arange(torch.Size(shape).numel())
    return (places**2 % 65_521 * (places % 8_191) % 251).view(shape)


def network():
    layers = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 8), nn.Tanh(), nn.Linear(8, 4)
    )
    for weight in layers.parameters():
        weight.data = (scrambled(2, *weight.shape)[1] - 125) / 512
    return layers


def images(name):
    """The clean ones, and those to scan."""
    pixels = torch.from_numpy(random_crops(136)[0]) if name == "clip" else scrambled(136, 3, 8, 8).byte()
    return pixels[:130], pixels[130:]


def model(name):
    if name == "clip":
        return load_model(MODEL, labels=["cat", "rocket", "coin"], device="cpu")
    wrapped = wrap(network(), size=8, mean=0.5, std=0.25, precision="float32")
    if name not in ("tpsammd", "mksammd"):
        return wrapped
    return Model(wrapped.network, wrapped.recipe, (scrambled(5, 8)[1:] - 125) / 64)


def figures(report):
    return (
        [report.statistic] if report.detector in BATCH_DETECTORS else [image.score for image in report.images]
    )


if __name__ == "__main__":
    (folder := Path(__file__).parent / str(FORMAT_VERSION)).mkdir()
    expected = {}
    for name in (*DETECTORS, "clip"):
        clean, incoming = images(name)
        sentry = Sentry(model(name), "default" if name == "clip" else name, key=b"public").fit(clean)
        sentry.save(folder / f"{name}.sentry")
        expected[name] = figures(sentry.scan(incoming))
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
