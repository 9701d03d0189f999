"""The data sets of the benchmarks, each cut into the images that settings were chosen on and the rest.

DATA is a folder with `cifar10-test.npz`, `cifar10-train-10k.npz`, `cifar100-test-5k.npz`, `mnist-train.npz`
and `mnist-test.npz` (keys `images`, `labels` and `classes`), `imagenet-val-3k.zip`, `imagenet-labels.txt`,
`imagenette-val.zip` and `imagenette-labels.txt`. Fashion-MNIST comes from Debian's package
`dataset-fashion-mnist`.
"""

import gzip
import io
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image

from tiny import sized
from toposentry.evaluation.datasets import Dataset

FASHION = Path("/usr/share/datasets/fashion-mnist")
# LeNet trains on these, and the training set's other 5,000 are for tuning.
TRAINED_ON = sized(55_000, 600)
CIFAR_TUNING = sized(5_400, 250)
CLOSE_CLASSES = [
    "baby",
    "boy",
    "girl",
    "man",
    "woman",
    "maple_tree",
    "oak_tree",
    "palm_tree",
    "pine_tree",
    "willow_tree",
]
REPORTED = {
    "imagenet": sized(slice(500, 2_950), slice(250, 600)),
    "imagenette": sized(slice(1_300, None), slice(250, 600)),
}


def _labelled(data: Path, name: str, part: str) -> tuple[np.ndarray, np.ndarray]:
    if name == "fashion-mnist":
        images, labels = (
            np.frombuffer(gzip.decompress(file.read_bytes()), np.uint8).copy()
            for file in sorted(FASHION.glob("train-*" if part == "train" else "t10k-*"))
        )
        return images[16:].reshape(-1, 28, 28, 1), labels[8:]
    archive = np.load(next(data.glob(f"{name}-{part}*.npz")))
    return archive["images"], archive["labels"]


def training_set(data: Path, name: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = _labelled(data, name, "train")
    return images[:TRAINED_ON], labels[:TRAINED_ON]


def _close_classes(data: Path) -> Dataset:
    """Return CIFAR-100's five kinds of people and five of trees. There are too few images to tune on."""
    archive = np.load(next(data.glob("cifar100-test*.npz")))
    kept = [archive["classes"].tolist().index(name) for name in CLOSE_CLASSES]
    rows = np.flatnonzero(np.isin(archive["labels"], kept))
    images, labels = archive["images"][rows], [kept.index(label) for label in archive["labels"][rows]]
    classes = [name.replace("_", " ") for name in CLOSE_CLASSES]
    return Dataset("close-classes", len(images), lambda row: images[row : row + 1], classes, labels)


def dataset(data: Path, name: str, *, tuning: bool = False) -> Dataset:
    if name == "close-classes":
        return _close_classes(data)
    if name in REPORTED:
        return _photographs(data, name, tuning)
    classes = None
    if name == "cifar10":
        part, rows = "test", slice(CIFAR_TUNING) if tuning else slice(CIFAR_TUNING, None)
        classes = np.load(data / "cifar10-test.npz")["classes"].tolist()
    else:
        part, rows = ("train", slice(TRAINED_ON, None)) if tuning else ("test", slice(None))
    images, labels = (values[rows] for values in _labelled(data, name, part))
    return Dataset(name, len(images), lambda row: images[row : row + 1], classes, labels.tolist())


def _photographs(data: Path, name: str, tuning: bool) -> Dataset:
    archive = zipfile.ZipFile(next(data.glob(f"{name}-val*.zip")))
    names = sorted(file for file in archive.namelist() if not file.endswith("/"))
    rows = np.random.default_rng(0).permutation(len(names))
    rows = np.delete(rows, REPORTED[name]) if tuning else rows[REPORTED[name]]
    classes = (data / f"{name}-labels.txt").read_text(encoding="utf-8").splitlines()
    # Each class has a folder, and the folders sort in the order of the classes.
    labels = np.unique([Path(file).parent.name for file in names], return_inverse=True)[1][rows].tolist()
    return Dataset(
        name, len(rows), lambda row: Image.open(io.BytesIO(archive.read(names[rows[row]]))), classes, labels
    )
