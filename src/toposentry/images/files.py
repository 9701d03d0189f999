"""Opening image files with Pillow, within size limits and without starting any external program."""

import io
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePath
from typing import IO

from PIL import Image, ImageSequence, UnidentifiedImageError

from toposentry.errors import ToposentryError
from toposentry.images.contents import require_no_image
from toposentry.images.encoded import File
from toposentry.images.frames import MAX_PIXELS
from toposentry.images.heif import open_heif

Image.init()

MAX_FRAMES = 256
# Pillow hands EPS to Ghostscript and WMF to Windows. It recognises the others, but cannot decode them. HEIF
# is always opened with pi-heif, whichever plugin the user has registered.
_EXCLUDED_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG", "HEIF"}
# These formats have no signature in their first bytes, so such a file can also be a valid image of another
# format.
_UNMARKED_FORMATS = ["IM", "IMT", "PCD"]


def open_image(file: File | IO[bytes]) -> Image.Image:
    """Open an image file without decoding it. A file that is valid in two formats is refused.

    Another program could decode such a file as a different image from the one that was scanned.
    """
    if (unmarked := _open_unmarked(file)) is None:
        return _open_marked(file)
    try:
        other = _open_marked(file)
    except Exception:  # Pillow's readers raise many types on a file of another format.
        return unmarked
    with unmarked, other:
        raise ToposentryError(
            f"it reads as two different images, {other.format} and {unmarked.format}; reject the file"
        )


def is_image(file: File | IO[bytes]) -> bool:
    """Return whether a file opens as an image, even if it is one that will be refused."""
    try:
        with open_image(file):
            return True
    except ToposentryError, Image.DecompressionBombError:
        return True
    except Exception:  # Pillow's readers raise many types on a file of another format.
        return False


def _open_as(file: File | IO[bytes], formats: list[str]) -> Image.Image:
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=formats)


def _open_marked(file: File | IO[bytes]) -> Image.Image:
    """Open the file in the format that its signature names."""
    formats = [name for name in Image.ID if name not in _EXCLUDED_FORMATS and name not in _UNMARKED_FORMATS]
    try:
        return _open_as(file, formats)
    except UnidentifiedImageError:
        # Pillow comes first, because an AVIF file may begin exactly as a HEIF file does.
        if (image := open_heif(file)) is None:
            raise
        return image


def _open_unmarked(file: File | IO[bytes]) -> Image.Image | None:
    """Open the file in one of the formats that have no signature, or return None if it is in none."""
    for name in _UNMARKED_FORMATS:
        # Ordinary text can begin like these formats. Pillow then raises an error, or finds no pixels.
        with suppress(OSError, ValueError):
            if getattr(image := _open_as(file, [name]), "tile", None):
                return image
            with image:  # Unlike `close`, this leaves a file open if it is the caller's.
                pass
    return None


def open_frames(file: File, path: PurePath | None) -> Iterator[Image.Image]:
    """Yield the file's image once per frame, after seeking to that frame.

    A file that clearly holds no image, such as text, yields nothing. `path` is the file's name, or None if
    such a file is an error.
    """
    if isinstance(file, Path) and not file.is_file():
        raise ToposentryError("it is not a regular file, or is a broken link")
    try:
        image = open_image(file)
    except ToposentryError, Image.DecompressionBombError:
        raise
    except Exception:  # Pillow's readers raise many types on a file that only begins like theirs.
        require_no_image(file, path)
        return
    with image:
        # A camera's JPEG may carry a preview, depth map or gain map, which no model is shown.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if count > MAX_FRAMES:
            raise ToposentryError(f"{count} frames is over the limit of {MAX_FRAMES}; split the file")
        yield from _within_pixel_limit(image, count) if count > 1 else [image]


def _within_pixel_limit(image: Image.Image, count: int) -> Iterator[Image.Image]:
    """Yield each frame, and raise an error as soon as the frames are known to exceed `MAX_PIXELS`."""
    # The pages of a TIFF or HEIF file may differ in size, and their sizes can be read without decoding. An
    # animation's frames never shrink, so the current frame gives a lower bound for the rest.
    primary = image.tell() if image.format == "HEIF" else 0
    pages = ImageSequence.Iterator(image) if image.format in ("TIFF", "HEIF") else ()
    page_pixels, pixels_so_far = sum(page.width * page.height for page in pages), 0
    # Most programs show only a HEIF file's primary image, so that one comes first.
    for frame, place in enumerate(sorted(range(count), key=lambda place: place != primary)):
        image.seek(place)
        area = image.width * image.height
        if (total := page_pixels or pixels_so_far + area * (count - frame)) > MAX_PIXELS:
            raise ToposentryError(
                f"its {count} frames hold {total:,} pixels, over the limit of {MAX_PIXELS:,}; split the file"
            )
        pixels_so_far += area
        yield image
