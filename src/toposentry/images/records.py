"""Separating the images in a list, a pair or a Dataset's record from the labels beside them.

A label here is any ground truth that comes with an image, such as its class, boxes or mask. Only labels are
skipped. Whatever may be an image is kept, and is later scored or refused, so that no image goes unscanned.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from toposentry.errors import ToposentryError
from toposentry.images.encoded import EncodedImage, is_file_object
from toposentry.images.fields import is_image_key, is_stored_image
from toposentry.images.tensors import ArrayOrTensor, as_batch, is_float

_PATH = str, os.PathLike
# Boxes and key points have up to this many columns.
_MAX_COORDINATES = 4


def is_labelled(parts: Sequence[Any]) -> bool:
    """Return whether a list or tuple holds images followed by their labels, and not just more images."""
    if len(parts) < 2:
        return False
    leaf = _first_leaf(parts)
    if isinstance(parts, list) and all(isinstance(part, Mapping) for part in parts):
        return False
    # In a flat list of paths, or after a folder, a word that names no file is a mistyped path.
    is_flat_list = isinstance(parts, list) and parts[0] is leaf
    allow_words = not (isinstance(leaf, _PATH) and (is_flat_list or Path(leaf).is_dir()))
    return all(are_labels(part, _batch_length(parts[0]), allow_words=allow_words) for part in parts[1:])


def are_labels(part: Any, count: int | None, *, allow_words: bool = True) -> bool:
    """Return whether `part` holds the labels of `count` images, or of one image if `count` is None.

    A string counts as a label only if `allow_words` is true. An array that could be either labels or an image
    raises an error.
    """
    if isinstance(part, np.ndarray) and part.dtype.kind in "OU":
        part = part.tolist()
    if isinstance(part, str):
        return allow_words and not _looks_like_path(part) and not os.path.lexists(part)
    if isinstance(part, list | tuple):
        is_flat = not any(isinstance(one, list | tuple) for one in part)
        return is_flat and all(are_labels(one, None, allow_words=allow_words) for one in part)
    if isinstance(part, Mapping):
        return not (is_stored_image(part) or any(map(is_image_key, part))) and is_annotation(part, None)
    if not isinstance(part, ArrayOrTensor):
        return isinstance(part, Real | np.bool_)
    if part.ndim < 2:
        # A long vector of bytes may be an encoded or flattened image.
        return not _is_uint8(part) or part.ndim == 0 or len(part) == count or bool((part <= 1).all())
    if part.ndim > 2 or len(part) != count:
        return False
    if not _may_be_pixels(part) or bool((abs(part.sum(1) * 1.0 - 1) < 1e-2).all()):
        return True
    if _is_uint8(part) and part.max() > 1:
        return False
    if bool(((part >= 0) & (part <= 1)).all()):
        raise ToposentryError(
            f"an array of shape {tuple(part.shape)} beside {count} images may be their labels or one more "
            "image; leave labels out, and give an image as H x W x 1"
        )
    return True


def require_clear_count(images: Any, labels: Any) -> None:
    """Refuse a 3D tensor that reads as one colour image, if its labels suggest several grey images."""
    is_vector = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) == 1
    if isinstance(images, Tensor) and images.ndim == 3 and is_vector and len(images) == len(labels) in (3, 4):
        raise ToposentryError(
            f"a tensor of shape {tuple(images.shape)} with {len(labels)} labels may be one colour image or "
            f"{len(labels)} grey ones; give N x C x H x W"
        )


def records(loader: Dataset[Any] | DataLoader[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each image or batch of a Dataset or DataLoader, together with its labels or None."""
    items: Any = loader
    if not isinstance(loader, Iterable) and isinstance(loader, Sized):
        items = (loader[index] for index in range(len(loader)))
    for item in items:
        is_record = isinstance(item, list | tuple) and len(item) > 0
        if isinstance(loader, DataLoader) and loader.batch_sampler is not None:
            if loader.collate_fn is default_collate or _is_stacked(item, loader.batch_size):
                item = _with_channels(item)
            elif is_record and getattr(item[0], "ndim", 0) != 4:
                # Another `collate_fn` may return a plain list of images or of records.
                is_record = False
        if not is_record:
            yield item, None
            continue
        first, *rest = item
        yield first, rest[0] if rest and is_annotation(rest[0], first) else None
        yield from ((part, None) for part in rest if not is_annotation(part, first))


def _is_stacked(item: Any, batch_size: int | None) -> bool:
    """Return whether a user's `collate_fn` gave one stack of grey images, with or without labels."""
    first = item[0] if isinstance(item, list | tuple) and item else item
    if not isinstance(first, ArrayOrTensor) or first.ndim != 3 or len(first) > (batch_size or len(first)):
        return False
    return first is item or is_labelled(_with_channels(item))


def _with_channels(item: Any) -> Any:
    """Add a channel axis to stacked grey images, because three or four would pass for a colour image."""
    if isinstance(item, list | tuple):
        return [_with_channels(part) for part in item]
    if isinstance(item, Mapping):
        return {key: _with_channels(part) if is_image_key(key) else part for key, part in item.items()}
    if isinstance(item, ArrayOrTensor) and item.ndim == 3:
        return item[:, None] if isinstance(item, Tensor) else item[..., None]
    return item


def is_annotation(part: Any, first: Any) -> bool:
    """Return whether `part` is a label, name, box or mask, in a record that begins with `first`."""
    image = _first_leaf(first)
    if isinstance(part, np.ndarray) and part.dtype.kind in "OU":
        part = part.tolist()
    if isinstance(part, Mapping):
        is_another_record = isinstance(image, Mapping) and any(map(is_image_key, part))
        if is_another_record or is_stored_image(part):
            return False
        part = list(part.values())
    if isinstance(part, bytes):
        return part.strip().isdigit()  # WebDataset gives a class in this form.
    if isinstance(part, list | tuple):
        return all(is_annotation(one, first) for one in part)
    if isinstance(part, _PATH):
        if _looks_like_path(part):
            return not isinstance(image, _PATH) and not os.path.lexists(part)
        # A class often has a folder of the same name.
        return not Path(part).is_file()
    if isinstance(part, ArrayOrTensor):
        if part.ndim == 2 and len(part) in (_batch_length(first), _batch_length(image)):
            return not (_is_uint8(part) and part.max() > 1)
        sides = part.shape if (shape := _image_shape(part)) is None else shape[1:]
        if part.ndim < 2 or sorted(sides)[-2] <= _MAX_COORDINATES:
            return True
        if not _may_be_pixels(part):
            # Integers wider than uint8 are class indices, unless they have a colour image's shape and range.
            return not (shape and shape[0] > 1 and part.max() > 1)
    elif not isinstance(part, Image.Image):
        return not (isinstance(part, Iterable | Dataset | EncodedImage) or is_file_object(part))
    # A single channel with the height and width of a colour image is that image's mask.
    own, images = _image_shape(part), _image_shape(image)
    return bool(own and images and own[0] == 1 < images[0] and own[1:] == images[1:])


def _image_shape(image: Any) -> tuple[int, ...] | None:
    """Return the channels, height and width of `image`, or None if it cannot be an image."""
    if isinstance(image, Image.Image):
        return len(image.getbands()), image.height, image.width
    try:
        return tuple(as_batch(image).shape[1:]) if isinstance(image, ArrayOrTensor) else None
    except ToposentryError:
        return None


def _batch_length(images: Any) -> int | None:
    """Return the number of images in a list or a batch, and None for a single image."""
    return len(images) if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else None


def _first_leaf(part: Any) -> Any:
    """Return the first item of nested lists and tuples."""
    while isinstance(part, list | tuple) and part:
        part = part[0]
    return part


def _looks_like_path(text: str | os.PathLike[str]) -> bool:
    if not isinstance(text, str):
        return True
    suffixes = ".npy", ".npz", *Image.registered_extensions()
    return Path(text).name != text or text == "~" or text.lower().endswith(suffixes)


def _is_uint8(values: Any) -> bool:
    return bool(values.dtype == (torch.uint8 if isinstance(values, Tensor) else np.uint8))


def _may_be_pixels(values: Any) -> bool:
    return is_float(values) or _is_uint8(values)
