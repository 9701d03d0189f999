"""What the names and values of a record's fields mean. A record is a dict, or a row of a table."""

import re
from collections.abc import Container, Mapping, Sequence
from numbers import Integral
from pathlib import PurePath
from typing import Any

from toposentry.errors import ToposentryError
from toposentry.images.contents import require_no_image
from toposentry.images.files import is_image

NO_IMAGE = "it holds no image; fill it in, or leave it out"
_LABEL_KEYS = "label", "labels", "cls", "class", "target", "fine_label"
# These are the names under which data sets keep images, such as image, img_2, left_image and WebDataset's
# jpg or left.png.
_IMAGE_KEY = re.compile(
    r"(.*[._])?(images?|imgs?|photos?|pictures?|pixel_values|jpe?g|png|webp|gif|bmp|tiff?|ppm|pgm|avif|hei[cf])"
    r"(_?\d+|[._]bytes)?",
    re.IGNORECASE,
)
MAX_DIGEST_BYTES = 64
Label = tuple[int | None, str | None]


def is_image_key(key: object) -> bool:
    """Return whether a field of this name is meant to hold images."""
    return (
        isinstance(key, str) and _IMAGE_KEY.fullmatch(key) is not None and not key.startswith(("num_", "n_"))
    )


def is_stored_image(value: object) -> bool:
    """Return whether `value` is the dict in which Hugging Face stores an image, with `bytes` and `path`."""
    return isinstance(value, Mapping) and value.keys() == {"bytes", "path"}


def is_note(content: bytes) -> bool:
    """Return whether the bytes in a field that is not named as an image are only text or a digest."""
    if is_image(content):
        return False
    try:
        if len(content) > MAX_DIGEST_BYTES:
            require_no_image(content, PurePath("note"))
    except ToposentryError:
        return False
    return True


def label_key(keys: Container[Any]) -> str | None:
    """Return which of a record's `keys` holds its true class, or None if none does."""
    return next((key for key in _LABEL_KEYS if key in keys), None)


def as_label(value: object, names: Sequence[str] = ()) -> Label:
    """Return the class index and the class name that `value` gives. `names` are the classes' names, if known.

    Labels are only used to print an accuracy, so those in any other form are ignored.
    """
    if isinstance(value, bytes) and len(value) <= MAX_DIGEST_BYTES:
        text = value.decode(errors="replace").strip()
        value = int(text) if text.isdecimal() else text
    if isinstance(value, Integral) and (index := int(value)) >= 0:
        return index, names[index] if index < len(names) else None
    return None, value if isinstance(value, str) else None
