"""Finding the images in a record that is a dict, such as Hugging Face and WebDataset yield."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor, uint8

from toposentry.errors import ToposentryError
from toposentry.images.encoded import Bytes
from toposentry.images.fields import NO_IMAGE, is_image_key, is_note, is_stored_image, label_key
from toposentry.images.records import is_annotation

_NOT_LOCAL = "it has no bytes, and its path is no local file; URLs are not fetched, so download it first"


@dataclass(frozen=True)
class Cell:
    """The bytes of one image file in a record, or else the reason why an image is missing there."""

    content: bytes | str


@dataclass(frozen=True)
class Record:
    """A dict, with the names of the classes that its label counts, if they are known."""

    fields: Mapping[Any, Any]
    class_names: Sequence[str] = ()

    @property
    def label(self) -> Any:
        """The true class of the record's image, or those of a batch, or None."""
        return self.fields.get(label_key(self.fields))

    def images(self) -> list[Any]:
        """Return the value of each field that may hold images, with its bytes and its gaps as `Cell`s.

        A field that is named as an image always counts. Of the others, labels, boxes, masks and text do not.
        """
        if is_stored_image(self.fields):
            return [_as_images(self.fields)]
        # A flag such as `has_image` is named as an image too.
        named = {
            key: value for key, value in self.fields.items() if is_image_key(key) and not _is_number(value)
        }
        opened = [value for value in self.fields.values() if isinstance(_first(value), Image.Image)]
        first, found = next(iter([*named.values(), *opened]), None), []
        for key, value in self.fields.items():
            found += [_as_images(value)] if key in named else _images_among(value, first)
        if not found:
            keys = ", ".join(map(str, list(self.fields)[:8]))
            raise ToposentryError(
                f"found no image in a dict with the keys [{keys}]; put it under the key 'image'"
            )
        return found


def hugging_face_records(dataset: Any) -> Iterator[Any] | None:
    """Return the records of a `datasets.Dataset` or `IterableDataset`, or None for anything else.

    Images are taken as the bytes that are stored. The library's own decoding would run on one thread, stop at
    a damaged file, and apply the EXIF orientation, which hides one of the readings.
    """
    if (library := sys.modules.get("datasets")) is None or not hasattr(library, "IterableDataset"):
        return None
    if isinstance(dataset, library.DatasetDict | library.IterableDatasetDict):
        return (split for split in dataset.values())
    if not isinstance(dataset, library.Dataset | library.IterableDataset):
        return None

    def has_image(feature: Any) -> bool:
        if isinstance(feature, Mapping):
            return any(map(has_image, feature.values()))
        return (
            has_image(feature.feature) if hasattr(feature, "feature") else isinstance(feature, library.Image)
        )

    features, rows = dataset.features or {}, dataset
    # With a transform of the user's, the images are what that transform gives.
    if has_image(features) and getattr(dataset, "format", {}).get("type") != "custom":
        rows = (row for table in dataset.with_format("arrow") for row in table.to_pylist())
    names = getattr(features.get(label_key(features)), "names", ())
    return (Record(row, names) for row in rows)


def _as_images(value: Any) -> Any:
    """Return a value that is meant as one or more images, with its bytes and its gaps as `Cell`s."""
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_as_images(item) for item in value] or Cell(NO_IMAGE)
    if is_stored_image(value):
        content, path = value["bytes"], value["path"]
        if isinstance(content, list | tuple):  # A DataLoader has collated a batch of them.
            return _as_images(content)
        if content is not None or path is None:
            return _as_images(content)
        return Path(path) if os.path.isfile(path) else Cell(_NOT_LOCAL)  # noqa: PTH113
    if isinstance(value, Bytes):
        return Cell(bytes(value))
    return Cell(NO_IMAGE) if value is None else value


def _images_among(value: Any, first: Any) -> list[Any]:
    """Return whatever may be an image in a field that is not named as one. `first` is the record's image."""
    if is_stored_image(value):
        return [_as_images(value)]
    if isinstance(value, np.ndarray) and value.dtype.kind == "O":
        value = value.tolist()
    if isinstance(value, Mapping):
        return [image for inner in value.values() for image in _images_among(inner, first)]
    if isinstance(value, list | tuple):
        found = [image for item in value for image in _images_among(item, first)]
        return [found] if found else []
    if isinstance(value, Bytes):
        return [] if is_note(bytes(value)) else [Cell(bytes(value))]
    # Text is never taken for a path here. It may be a caption, or the name of the shard that the record is
    # from.
    return [] if isinstance(value, str) or is_annotation(value, first) else [value]


def _is_number(value: Any) -> bool:
    """Return whether `value` is one number, or one number for each record of a batch."""
    return isinstance(_first(value), Real) or (
        isinstance(value, Tensor) and value.ndim < 2 and value.dtype != uint8
    )


def _first(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) and value else value
