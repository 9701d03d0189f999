"""The images of an experiment: a folder, an array file, or a standard data set by name."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from toposentry.arrays import Array
from toposentry.errors import ToposentryError, first_line
from toposentry.images import ImageStream
from toposentry.images.array_files import SUFFIXES, read_array_file
from toposentry.images.convert import to_levels
from toposentry.images.folders import walk
from toposentry.results import Unreadable
from toposentry.sentry.measuring import content_digest

_TEST_SPLIT = {"train": False, "download": True}
# The name, torchvision's class, and its options. ImageNet's licence allows no download.
STANDARD: dict[str, tuple[str, dict[str, Any]]] = {
    "cifar10": ("CIFAR10", _TEST_SPLIT),
    "cifar100": ("CIFAR100", _TEST_SPLIT),
    "mnist": ("MNIST", _TEST_SPLIT),
    "fashion-mnist": ("FashionMNIST", _TEST_SPLIT),
    "imagenet": ("ImageNet", {"split": "val"}),
}


@dataclass(frozen=True)
class Dataset:
    """`item(row)` gives a path or an image for each row below `size`. `classes` are the names, if known."""

    name: str
    size: int
    item: Callable[[int], Any]
    classes: list[str] | None

    def shuffled(self, resize: Callable[[Tensor], Tensor], seed: int) -> Iterator[Array]:
        """Each distinct image once, as uint8 H x W x C after `resize`, so that no two splits share one."""
        order = np.random.default_rng(seed).permutation(self.size)
        stream, seen = ImageStream(self.item(row) for row in order.tolist()), set()
        for frame in stream.frames(lambda pixels: to_levels(resize(pixels))):
            _refuse(stream.unreadable)
            if frame.frame == 0 and (digest := content_digest(frame.pixels)) not in seen:
                seen.add(digest)
                yield frame.pixels.permute(1, 2, 0).contiguous().numpy()
        _refuse(stream.unreadable)


def open_dataset(name: str, downloads: Path) -> Dataset:
    """A path that exists wins over a standard name. Standard data sets are kept in `downloads`."""
    path = Path(name).expanduser()
    if path.is_dir():
        found = list(walk(path))
        _refuse([file for file in found if isinstance(file, Unreadable)])
        if any(isinstance(file, Path) and file.suffix.lower() in SUFFIXES for file in found):
            raise ToposentryError(f"the folder {name} holds array files; give one, or a folder of images")
        return Dataset(path.resolve().name, len(found), found.__getitem__, None)
    if path.is_file() and path.suffix.lower() in SUFFIXES:
        try:
            batch = read_array_file(path)
        except ToposentryError as error:
            raise ToposentryError(f"{name}: {error}") from error
        return Dataset(
            path.stem, len(batch.images), lambda row: batch.images[row : row + 1], _spelt(batch.classes)
        )
    if name.lower() not in STANDARD:
        raise ToposentryError(
            f"'{name}' is no data set; give a folder of images, an .npy or .npz file, "
            f"or one of {', '.join(STANDARD)}"
        )
    return _standard(name.lower(), downloads)


def _standard(name: str, downloads: Path) -> Dataset:
    from torchvision import datasets

    kind, options = STANDARD[name]
    try:
        data = getattr(datasets, kind)(downloads, **options)
    except (OSError, RuntimeError) as error:
        raise ToposentryError(
            f"torchvision cannot get {name} ({first_line(error)}); put its files in {downloads}, or give a "
            "path"
        ) from error
    # ImageNet lists each class's synonyms.
    classes = [names if isinstance(names, str) else names[0] for names in data.classes]
    return Dataset(name, len(data), lambda row: data[row][0], _spelt(classes))


def _spelt(classes: list[str] | None) -> list[str] | None:
    return classes and [name.replace("_", " ") for name in classes]


def _refuse(unreadable: Sequence[Unreadable]) -> None:
    for file in unreadable:
        raise ToposentryError(f"cannot read {file.path}: {file.reason}; repair or remove it")
