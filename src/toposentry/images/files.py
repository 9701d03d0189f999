"""Opening image files, and telling them from files that hold no image."""

import codecs
import mimetypes
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image, UnidentifiedImageError

from toposentry.errors import ToposentryError

Image.init()

MAX_FRAMES = 256
# Pillow hands the first two to an interpreter, and takes ordinary text for the others.
_SHUNNED_FORMATS = {"EPS", "WMF", "IM", "IMT"}
_BINARY = re.compile(rb"^\xff|[\x00-\x08\x0e-\x1a]")
# Arrays, archives, and the containers of HEIC, JPEG XL and video: what another program might show a model.
_HOLDS_PICTURES = re.compile(rb"\x93NUMPY|PK\x03|\xff[\x0a\xd8]|.{4}(ftyp|JXL )", re.DOTALL)
_SIDECAR_NAMES = {".ds_store", "thumbs.db", "desktop.ini"}


def open_image(path: Path) -> Image.Image:
    return Image.open(path, formats=[name for name in Image.ID if name not in _SHUNNED_FORMATS])


def open_frames(path: Path) -> Iterator[Image.Image]:
    """The file's image, at each of its frames in turn. A file that is plainly no image has none."""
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
            yield image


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
