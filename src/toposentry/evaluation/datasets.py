"""Opens the images of an experiment: a folder, an archive, a table, an array file or a standard data set."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from toposentry.arrays import Array, Integers
from toposentry.errors import ToposentryError, first_line
from toposentry.images import Images, ImageStream
from toposentry.images.array_files import is_array_file, read_array_file
from toposentry.images.containers import find_container
from toposentry.images.convert import to_levels
from toposentry.images.folders import walk
from toposentry.images.random_access import Address, addresses, fetch
from toposentry.results import Unreadable
from toposentry.sentry.measuring import content_digest

# These are the data sets that can be given by name, each with its class in torchvision.
_STANDARD = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "imagenet": "ImageNet",
}


@dataclass(frozen=True)
class Dataset:
    """A collection of images that can be read in any order.

    Attributes:
        name: The name to show in titles and errors.
        size: The number of images.
        item: Returns the image at a row, its path, or its address in an archive or a table.
        classes: The class names, if they are known.
        labels: The index of each row's true class, if it is known.
    """

    name: str
    size: int
    item: Callable[[int], Any]
    classes: list[str] | None
    labels: Sequence[int | None] = ()

    def require_labels(self) -> Integers:
        """Return the true class of each row, or raise an error if the data set has no labels."""
        if len(self.labels) == 0 or self.labels[0] is None:
            raise ToposentryError(
                f"{self.name} has no labels; give an .npz file with the key 'labels', or a labelled table"
            )
        return np.array(self.labels, np.int64)

    def shuffled(self, resize: Callable[[Tensor], Tensor], seed: int) -> Iterator[tuple[int, Array]]:
        """Yield, in random order, the row and the resized uint8 (H, W, C) pixels of each distinct image.

        Copies of an image are dropped, so that a detector is never tested on an image that it was fitted on.
        """
        order, seen = np.random.default_rng(seed).permutation(self.size).tolist(), set()
        for row, pixels in self.read(order, lambda pixels: to_levels(resize(pixels))):
            if (digest := content_digest(pixels)) not in seen:
                seen.add(digest)
                yield row, pixels.permute(1, 2, 0).contiguous().numpy()

    def read(self, rows: Sequence[int], prepare: Callable[[Tensor], Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Yield each of the `rows` that is an image, with its first frame after `prepare`."""
        stream = ImageStream(fetch(self.item(row) for row in rows))
        for frame in stream.frames(prepare):
            _refuse_unreadable(stream.unreadable)
            if frame.frame == 0:
                yield rows[stream.done - 1], frame.pixels
        _refuse_unreadable(stream.unreadable)


def open_dataset(name: str, downloads: Path, *, training: bool = False) -> Dataset:
    """Open the path `name` or, if no such path exists, the standard data set of that name.

    A standard data set is kept in the folder `downloads`. It gives its test split, unless `training` is set.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        found = list(walk(path))
        _refuse_unreadable([file for file in found if isinstance(file, Unreadable)])
        if any(isinstance(file, Path) and is_array_file(file) for file in found):
            raise ToposentryError(f"the folder {name} holds array files; give one, or a folder of images")
        return _from_files(path.resolve().name, [file for file in found if isinstance(file, Path)])
    if path.is_file() and is_array_file(path):
        try:
            batch = read_array_file(path)
        except ToposentryError as error:
            raise ToposentryError(f"{name}: {error}") from error
        images, classes = batch.images, _readable(batch.classes)
        return Dataset(path.stem, len(images), lambda row: images[row : row + 1], classes, batch.labels)
    if path.is_file():
        return _from_files(path.name, [path])
    if name.lower() not in _STANDARD:
        raise ToposentryError(
            f"'{name}' is no data set; give a folder of images, an archive, a Parquet, .npy or .npz file, "
            f"or one of {', '.join(_STANDARD)}"
        )
    return _standard(name.lower(), downloads, training)


def as_dataset(images: Images | Dataset, downloads: Path) -> Dataset:
    """Make a data set from anything that `Sentry.fit` takes, or from a name such as `cifar10`.

    Files are read when they are needed. Images from any other source are read at once.
    """
    if isinstance(images, Dataset):
        return images
    sources = [images] if isinstance(images, str | os.PathLike) else images
    listed = sources if isinstance(sources, list | tuple) else []
    if not listed or not all(isinstance(source, str | os.PathLike) for source in listed):
        stream = ImageStream(images)
        held = [frame.pixels[None] for frame in stream.frames(to_levels) if frame.frame == 0]
        _refuse_unreadable(stream.unreadable)
        return Dataset("the given images", len(held), held.__getitem__, None)
    parts = [open_dataset(os.fspath(source), downloads) for source in listed]
    if len(parts) == 1:
        return parts[0]
    readers = [partial(part.item, row) for part in parts for row in range(part.size)]
    return Dataset("the given images", len(readers), lambda row: readers[row](), parts[0].classes)


def _from_files(name: str, paths: list[Path]) -> Dataset:
    """Make a data set from image files, and from the images in any archives and tables among them."""
    found = list[Path | Address | Unreadable]()
    for path in paths:
        found += addresses(container) if (container := find_container(path)) else [path]
    _refuse_unreadable([item for item in found if isinstance(item, Unreadable)])
    labelled = [item for item in found if isinstance(item, Address) and item.class_index is not None]
    if not labelled or len(labelled) < len(found):
        return Dataset(name, len(found), found.__getitem__, None)
    names = {item.class_index: item.class_name for item in labelled}
    classes = [names.get(index) or "" for index in range(len(names))]
    labels = [item.class_index for item in labelled]
    return Dataset(name, len(found), found.__getitem__, _readable(classes) if all(classes) else None, labels)


def _standard(name: str, downloads: Path, training: bool) -> Dataset:
    from torchvision import datasets

    # ImageNet's licence allows no download.
    split = {"split": "train" if training else "val"}
    options = split if name == "imagenet" else {"train": training, "download": True}
    try:
        data = getattr(datasets, _STANDARD[name])(downloads, **options)
    except (OSError, RuntimeError) as error:
        advice = f"put its files in {downloads}, or give a path"
        raise ToposentryError(f"torchvision cannot get {name} ({first_line(error)}); {advice}") from error
    # ImageNet lists several synonyms for each class, of which the first is kept.
    classes = _readable([names if isinstance(names, str) else names[0] for names in data.classes])
    return Dataset(name, len(data), lambda row: data[row][0], classes, np.asarray(data.targets).tolist())


def _readable(classes: list[str] | None) -> list[str] | None:
    return classes and [name.replace("_", " ") for name in classes]


def _refuse_unreadable(unreadable: Sequence[Unreadable]) -> None:
    for file in unreadable:
        raise ToposentryError(f"cannot read {file.path}: {file.reason}; repair or remove it")
