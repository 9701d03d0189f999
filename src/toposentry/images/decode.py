"""Image files and PIL images, to pixels."""

import codecs
import mimetypes
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.images.frames import check_size
from toposentry.images.tensors import to_pixels

Image.init()

Shrink = Callable[[Image.Image], Image.Image]
MAX_FRAMES = 256
# Pillow hands the first two to an interpreter, and takes ordinary text for the others.
_SHUNNED_FORMATS = {"EPS", "WMF", "IM", "IMT"}
_BINARY = re.compile(rb"^\xff|[\x00-\x08\x0e-\x1a]")
# Arrays, archives, and the containers of HEIC, JPEG XL and video: what another program might show a model.
_HOLDS_PICTURES = re.compile(rb"\x93NUMPY|PK\x03|\xff[\x0a\xd8]|.{4}(ftyp|JXL )", re.DOTALL)
_SIDECAR_NAMES = {".ds_store", "thumbs.db", "desktop.ini"}


def decode_image(image: Image.Image, shrink: Shrink | None = None) -> Tensor:
    """The image's current frame: upright, alpha dropped, and 16 bits cut to their high 8.

    A plain 8-bit image goes through `shrink` before it leaves Pillow, which saves copying a large one.
    """
    check_size(image.height, image.width)
    is_deep = image.mode.startswith("I;16") or image.format == "PPM"
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):
        values = np.asarray(image)
        if values.min() < 0 or values.max() > 0xFFFF:
            raise ToposentryError("its values do not fit 16 bits; save it with 8 or 16 bits a channel")
        values = (values >> 8 if is_deep or values.max() > 0xFF else values).astype(np.uint8)
    elif image.mode in ("L", "RGB", "F"):
        values = np.asarray(shrink(image) if shrink and image.mode != "F" else image)
    else:
        # Pillow warns when a palette with transparency goes straight to RGB.
        image = image.convert("RGBA") if image.mode == "P" else image
        values = np.asarray(image.convert("L" if image.mode in ("1", "LA") else "RGB"))
    return to_pixels(np.atleast_3d(values).transpose(2, 0, 1))


def open_image(path: Path) -> Image.Image:
    return Image.open(path, formats=[name for name in Image.ID if name not in _SHUNNED_FORMATS])


def decode_file(path: Path, shrink: Shrink | None = None) -> Iterator[Tensor]:
    """Every frame of a file, whatever its name. A file that is plainly no image, such as text, has none."""
    if not path.is_file():
        raise ToposentryError("it is not a regular file, or is a broken link")
    try:
        image = open_image(path)
    except UnidentifiedImageError:
        if _is_sidecar(path):
            return
        raise ToposentryError("it is damaged, or not in a supported image format") from None
    with image:
        # A camera's JPEG may carry a preview, depth map or gain map, which no model is shown.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if count > MAX_FRAMES:
            raise ToposentryError(f"{count} frames is over the limit of {MAX_FRAMES}; split the file")
        for frame in range(count):
            if frame:
                image.seek(frame)
            yield decode_image(image, shrink)


def _is_sidecar(path: Path) -> bool:
    """Whether a file that Pillow cannot identify is text, a sentry or a file manager's record."""
    with path.open("rb") as file:
        head = file.read(4096)
    if path.name.lower() in _SIDECAR_NAMES or path.name.startswith("._"):
        return not _HOLDS_PICTURES.match(head)
    suffix = path.suffix.lower()
    if suffix in Image.registered_extensions() or mimetypes.types_map.get(suffix, "").startswith("image/"):
        return False
    if not head:
        # An empty file may be an upload that has only begun, unless it is a marker such as .gitkeep.
        return path.name.startswith(".")
    is_text = not _BINARY.search(head) or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return is_text or suffix == ".sentry"
