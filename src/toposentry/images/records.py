"""Telling the images in a list, a pair or a Dataset's record from the labels beside them.

A part is passed over only if it is a label. Whatever may be an image is kept, and is then scored or refused.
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
from toposentry.images.tensors import as_batch

_ARRAY = np.ndarray | Tensor
_PATH = str, os.PathLike
# Boxes and key points have up to this many columns.
_MAX_COORDINATES = 4


def is_labelled(parts: Sequence[Any]) -> bool:
    """Whether a list or tuple is images followed by their labels, rather than several lots of images."""
    if len(parts) < 2:
        return False
    lead = _leading(parts)
    # In a flat list of paths, or after a folder, a word that names no file is a mistyped path.
    is_flat_list = isinstance(parts, list) and parts[0] is lead
    has_words = not (isinstance(lead, _PATH) and (is_flat_list or Path(lead).is_dir()))
    return all(are_labels(part, _count(parts[0]), has_words=has_words) for part in parts[1:])


def are_labels(part: Any, count: int | None, *, has_words: bool = True) -> bool:
    """Whether `part` is the labels of `count` images, or with None the label of a single image."""
    if isinstance(part, np.ndarray) and part.dtype.kind in "OU":
        part = part.tolist()
    if isinstance(part, str):
        return has_words and not _looks_like_path(part) and not os.path.lexists(part)
    if isinstance(part, list | tuple):
        return all(
            not isinstance(one, list | tuple) and are_labels(one, None, has_words=has_words) for one in part
        )
    if isinstance(part, Mapping):
        return _is_note(part, None)
    if not isinstance(part, _ARRAY):
        return isinstance(part, Real | np.bool_)
    if part.ndim < 2:
        # A long vector of bytes may be an encoded or flattened image.
        return not _is_bytes(part) or part.ndim == 0 or len(part) == count or bool((part <= 1).all())
    if part.ndim > 2 or len(part) != count:
        return False
    if not _may_be_pixels(part) or bool((abs(part.sum(1) * 1.0 - 1) < 1e-2).all()):
        return True
    if _is_bytes(part) and part.max() > 1:
        return False
    if bool(((part >= 0) & (part <= 1)).all()):
        raise ToposentryError(
            f"an array of shape {tuple(part.shape)} beside {count} images may be their labels or one more "
            "image; leave labels out, and give an image as H x W x 1"
        )
    return True


def require_clear_count(images: Any, labels: Any) -> None:
    """Refuse a pair whose labels suggest several grey images, where the tensor reads as one colour image."""
    is_vector = isinstance(labels, list | tuple) or getattr(labels, "ndim", 0) == 1
    if isinstance(images, Tensor) and images.ndim == 3 and is_vector and len(images) == len(labels) in (3, 4):
        raise ToposentryError(
            f"a tensor of shape {tuple(images.shape)} with {len(labels)} labels may be one colour image or "
            f"{len(labels)} grey ones; give N x C x H x W"
        )


def records(loader: Dataset[Any] | DataLoader[Any]) -> Iterator[tuple[Any, Any]]:
    """Each lot of images in a Dataset or DataLoader, with its labels or None."""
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
        are_notes = [_is_note(part, first) for part in rest]
        yield first, rest[0] if rest and are_notes[0] else None
        yield from ((part, None) for part, is_note in zip(rest, are_notes, strict=True) if not is_note)


def _is_stacked(item: Any, batch_size: int | None) -> bool:
    """Whether a user's `collate_fn` returned the batch as one stack of grey images, perhaps with labels."""
    first = item[0] if isinstance(item, list | tuple) and item else item
    if not isinstance(first, _ARRAY) or first.ndim != 3 or len(first) > (batch_size or len(first)):
        return False
    return first is item or is_labelled(_with_channels(item))


def _with_channels(item: Any) -> Any:
    """Gives stacked grey images a channel axis, as three or four would pass for one colour image."""
    if isinstance(item, list | tuple):
        return [_with_channels(part) for part in item]
    if isinstance(item, _ARRAY) and item.ndim == 3:
        return item[:, None] if isinstance(item, Tensor) else item[..., None]
    return item


def _is_note(part: Any, first: Any) -> bool:
    """Whether a later part of the record that begins with `first` is a label, name, box or mask."""
    image = _leading(first)
    if isinstance(part, np.ndarray) and part.dtype.kind in "OU":
        part = part.tolist()
    if isinstance(part, Mapping):
        part = list(part.values())
    if isinstance(part, list | tuple):
        return all(_is_note(one, first) for one in part)
    if isinstance(part, _PATH):
        if _looks_like_path(part):
            return not isinstance(image, _PATH) and not os.path.lexists(part)
        # A class often has a folder of the same name.
        return not Path(part).is_file()
    if isinstance(part, _ARRAY):
        if part.ndim == 2 and len(part) in (_count(first), _count(image)):
            return not (_is_bytes(part) and part.max() > 1)
        sides = part.shape if (shape := _shape(part)) is None else shape[1:]
        if part.ndim < 2 or sorted(sides)[-2] <= _MAX_COORDINATES:
            return True
        if not _may_be_pixels(part):
            # Wide integers are class numbers, unless they have the shape and range of a colour image.
            return not (shape and shape[0] > 1 and part.max() > 1)
    elif not isinstance(part, Image.Image):
        return not isinstance(part, Iterable | Dataset)
    # One channel of a colour image's own size is its mask.
    own, images = _shape(part), _shape(image)
    return bool(own and images and own[0] == 1 < images[0] and own[1:] == images[1:])


def _shape(image: Any) -> tuple[int, ...] | None:
    """Channels, height and width, if `image` has them."""
    if isinstance(image, Image.Image):
        return len(image.getbands()), image.height, image.width
    try:
        return tuple(as_batch(image).shape[1:]) if isinstance(image, _ARRAY) else None
    except ToposentryError:
        return None


def _count(images: Any) -> int | None:
    """The length of a list or a batch of images, and None for a single one."""
    return len(images) if isinstance(images, list | tuple) or getattr(images, "ndim", 0) == 4 else None


def _leading(part: Any) -> Any:
    while isinstance(part, list | tuple) and part:
        part = part[0]
    return part


def _looks_like_path(text: str | os.PathLike[str]) -> bool:
    if not isinstance(text, str):
        return True
    suffixes = ".npy", ".npz", *Image.registered_extensions()
    return Path(text).name != text or text == "~" or text.lower().endswith(suffixes)


def _is_bytes(values: Any) -> bool:
    return bool(values.dtype == (torch.uint8 if isinstance(values, Tensor) else np.uint8))


def _may_be_pixels(values: Any) -> bool:
    is_float = values.is_floating_point() if isinstance(values, Tensor) else values.dtype.kind == "f"
    return is_float or _is_bytes(values)
