"""The images of an experiment: a folder, an array file, or a standard data set by name."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from toposentry.arrays import Array, Integers
from toposentry.errors import ToposentryError, first_line
from toposentry.images import Images, ImageStream
from toposentry.images.array_files import is_array_file, read_array_file
from toposentry.images.convert import to_levels
from toposentry.images.folders import walk
from toposentry.results import Unreadable
from toposentry.sentry.measuring import content_digest

# The name, and torchvision's class.
STANDARD = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "imagenet": "ImageNet",
}


@dataclass(frozen=True)
class Dataset:
    """`item(row)` gives a path or an image for each row below `size`.

    `classes` are the names, and `labels` each row's class, if known.
    """

    name: str
    size: int
    item: Callable[[int], Any]
    classes: list[str] | None
    labels: Sequence[int | None] = ()

    def require_labels(self) -> Integers:
        if len(self.labels) == 0 or self.labels[0] is None:
            raise ToposentryError(f"{self.name} has no labels; give an .npz file with the key 'labels'")
        return np.array(self.labels, np.int64)

    def shuffled(self, resize: Callable[[Tensor], Tensor], seed: int) -> Iterator[tuple[int, Array]]:
        """The row and the uint8 H x W x C pixels, after `resize`, of each distinct image.

        Each comes once, so that no two splits share one.
        """
        order, seen = np.random.default_rng(seed).permutation(self.size).tolist(), set()
        for row, pixels in self.read(order, lambda pixels: to_levels(resize(pixels))):
            if (digest := content_digest(pixels)) not in seen:
                seen.add(digest)
                yield row, pixels.permute(1, 2, 0).contiguous().numpy()

    def read(self, rows: Sequence[int], prepare: Callable[[Tensor], Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Each of the `rows` that is an image, with its first frame."""
        stream = ImageStream(self.item(row) for row in rows)
        for frame in stream.frames(prepare):
            _refuse(stream.unreadable)
            if frame.frame == 0:
                yield rows[stream.done - 1], frame.pixels
        _refuse(stream.unreadable)


def open_dataset(name: str, downloads: Path, *, training: bool = False) -> Dataset:
    """A path that exists wins over a standard name, whose test or `training` split is kept in `downloads`."""
    path = Path(name).expanduser()
    if path.is_dir():
        found = list(walk(path))
        _refuse([file for file in found if isinstance(file, Unreadable)])
        if any(isinstance(file, Path) and is_array_file(file) for file in found):
            raise ToposentryError(f"the folder {name} holds array files; give one, or a folder of images")
        return Dataset(path.resolve().name, len(found), found.__getitem__, None)
    if path.is_file() and is_array_file(path):
        try:
            batch = read_array_file(path)
        except ToposentryError as error:
            raise ToposentryError(f"{name}: {error}") from error
        return Dataset(
            path.stem,
            len(batch.images),
            lambda row: batch.images[row : row + 1],
            _spelt(batch.classes),
            batch.labels,
        )
    if path.is_file():
        return Dataset(path.name, 1, lambda _: path, None)
    if name.lower() not in STANDARD:
        raise ToposentryError(
            f"'{name}' is no data set; give a folder of images, an .npy or .npz file, "
            f"or one of {', '.join(STANDARD)}"
        )
    return _standard(name.lower(), downloads, training)


def as_dataset(images: Images | Dataset, downloads: Path) -> Dataset:
    """Anything that `fit` takes, or a standard name. Files are read when needed, and the rest at once."""
    if isinstance(images, Dataset):
        return images
    sources = [images] if isinstance(images, str | os.PathLike) else images
    if not (
        isinstance(sources, list | tuple)
        and sources
        and all(isinstance(one, str | os.PathLike) for one in sources)
    ):
        stream = ImageStream(images)
        held = [frame.pixels[None] for frame in stream.frames(to_levels) if frame.frame == 0]
        _refuse(stream.unreadable)
        return Dataset("the given images", len(held), held.__getitem__, None)
    parts = [open_dataset(os.fspath(source), downloads) for source in sources]
    if len(parts) == 1:
        return parts[0]
    rows = [(part, row) for part in parts for row in range(part.size)]
    return Dataset(
        "the given images", len(rows), lambda row: rows[row][0].item(rows[row][1]), parts[0].classes
    )


def _standard(name: str, downloads: Path, training: bool) -> Dataset:
    from torchvision import datasets

    # ImageNet's licence allows no download.
    split = {"split": "train" if training else "val"}
    options = split if name == "imagenet" else {"train": training, "download": True}
    try:
        data = getattr(datasets, STANDARD[name])(downloads, **options)
    except (OSError, RuntimeError) as error:
        raise ToposentryError(
            f"torchvision cannot get {name} ({first_line(error)}); put its files in {downloads}, or give a "
            "path"
        ) from error
    # ImageNet lists each class's synonyms.
    classes = [names if isinstance(names, str) else names[0] for names in data.classes]
    return Dataset(
        name, len(data), lambda row: data[row][0], _spelt(classes), np.asarray(data.targets).tolist()
    )


def _spelt(classes: list[str] | None) -> list[str] | None:
    return classes and [name.replace("_", " ") for name in classes]


def _refuse(unreadable: Sequence[Unreadable]) -> None:
    for file in unreadable:
        raise ToposentryError(f"cannot read {file.path}: {file.reason}; repair or remove it")
