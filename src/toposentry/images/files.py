"""Opening image files with Pillow, within the limits and without starting a program."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from PIL import Image, ImageSequence

from toposentry.errors import ToposentryError
from toposentry.images.contents import require_no_image
from toposentry.images.frames import MAX_PIXELS

Image.init()

MAX_FRAMES = 256
# Pillow hands EPS to Ghostscript and WMF to Windows. It recognises the others, but cannot decode them.
_SHUNNED_FORMATS = {"EPS", "WMF", "BUFR", "GRIB", "HDF5", "MPEG"}
# These have no signature at the start, so one file can be both one of them and an image of another format.
_UNSIGNED_FORMATS = ["IM", "IMT", "PCD"]


def open_image(path: Path) -> Image.Image:
    formats = [name for name in Image.ID if name not in _SHUNNED_FORMATS and name not in _UNSIGNED_FORMATS]
    if (unsigned := _open_unsigned(path)) is None:
        return Image.open(path, formats=formats)
    try:
        other = Image.open(path, formats=formats)
    except Exception:  # Pillow's readers raise many types on a file of another format.
        return unsigned
    with unsigned, other:
        raise ToposentryError(
            f"it reads as two different images, {other.format} and {unsigned.format}; reject the file"
        )


def _open_unsigned(path: Path) -> Image.Image | None:
    for name in _UNSIGNED_FORMATS:
        # Ordinary text can begin like these formats' headers. It then raises, or has no pixels to decode.
        with suppress(OSError, ValueError):
            if (image := Image.open(path, formats=[name])).tile:
                return image
            image.close()
    return None


def open_frames(path: Path) -> Iterator[Image.Image]:
    """The file's image, at each of its frames in turn. A file that is plainly no image has none."""
    if not path.is_file():
        raise ToposentryError("it is not a regular file, or is a broken link")
    try:
        image = open_image(path)
    except ToposentryError, Image.DecompressionBombError:
        raise
    except Exception:  # Pillow's readers raise many types on a file that only begins like theirs.
        require_no_image(path)
        return
    with image:
        # A camera's JPEG may carry a preview, depth map or gain map, which no model is shown.
        count = 1 if image.format == "MPO" else getattr(image, "n_frames", 1)
        if count > MAX_FRAMES:
            raise ToposentryError(f"{count} frames is over the limit of {MAX_FRAMES}; split the file")
        yield from _within_pixel_limit(image, count) if count > 1 else [image]


def _within_pixel_limit(image: Image.Image, count: int) -> Iterator[Image.Image]:
    """Each frame in turn. The file is refused as soon as its frames are known to be too large together."""
    # A TIFF's pages may differ in size, and are measured without decoding. An animation never shrinks.
    pages = ImageSequence.Iterator(image) if image.format == "TIFF" else ()
    paged, done = sum(page.width * page.height for page in pages), 0
    for frame in range(count):
        image.seek(frame)
        area = image.width * image.height
        if (total := paged or done + area * (count - frame)) > MAX_PIXELS:
            raise ToposentryError(
                f"its {count} frames hold {total:,} pixels, over the limit of {MAX_PIXELS:,}; split the file"
            )
        done += area
        yield image
