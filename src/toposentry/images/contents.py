"""Deciding whether a file that Pillow cannot read is safe to skip.

Text and file managers' metadata are skipped. Anything else may hold an image, and is reported as unreadable.
"""

import codecs
import io
import mimetypes
import re
from contextlib import suppress
from pathlib import PurePath
from xml.etree.ElementTree import ParseError, iterparse

from PIL import Image

from toposentry.errors import ToposentryError
from toposentry.images import heif
from toposentry.images.encoded import File, open_binary

_CHUNK_SIZE = 1 << 20
_CONVERT = "convert it to PNG as your service would, and scan that"
_UNPACK = "unpack it, and scan the folder"
_CONTAINER_SUFFIXES = {".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".zst", ".parquet"}
_SPLIT = "save its frames as images, and scan those"
_EXPORT = "save its images as files or as .npy, and scan those"
_DAMAGED = "it is damaged, or not in a supported image format"
POSTSCRIPT = f"it is PostScript, which only a separate program can draw; {_CONVERT}"
_SVG = f"it is an SVG drawing, which is not supported; {_CONVERT}"
# Each key matches the first bytes of a kind of file, and its value says why that kind is not scanned. The
# first match counts.
_REFUSED_SIGNATURES = {
    rb".{257}ustar": "it is a tar archive and not one image; scan it as a .tar file",
    rb".{128}DICM": f"it is a DICOM image, which is not supported; {_CONVERT}",
    rb".{4}ftypavi[fs]|P[1-6]\s+(#|\d+\s+\d)|/\* XPM \*/|\xff\xd8": _DAMAGED,
    heif.SIGNATURE: f"it is a HEIC image that is damaged or of an unsupported kind; {_CONVERT}",
    rb"\xff\x0a|.{4}JXL ": f"it is a JPEG XL image, which is not supported; {_CONVERT}",
    rb"P7\s+(#|WIDTH|HEIGHT|DEPTH|MAXVAL|TUPLTYPE)": f"it is a PAM image, which is not supported; {_CONVERT}",
    rb"v/1\x01|#\?R(ADIANCE|GBE)|PF\s+\d": f"it is an HDR image, which is not supported; {_CONVERT}",
    rb".{4}ftypcrx|FUJIFILM|IIRO|IIU\0": f"it is a camera's raw file; {_CONVERT}",
    rb"id=ImageMagick|# ImageMagick pixel": f"it is in one of ImageMagick's own formats; {_CONVERT}",
    rb"\s*data:image/": "it is an image written as a data URL; decode it to a file, and scan that",
    rb"%!(PS|\s)|\xc5\xd0\xd3\xc6": POSTSCRIPT,
    rb"\xd7\xcd\xc6\x9a|\x01\0\0\0.{36} EMF": f"it is a Windows metafile, which is not supported; {_CONVERT}",
    rb"%PDF-": "it is a PDF document; save its pages or images as PNG, and scan those",
    rb".{4}(ftyp|moov\0)|\x1aE\xdf\xa3|RIFF.{4}AVI |\0\0\x01[\xb3\xba]|FLV\x01": f"it is a video; {_SPLIT}",
    rb"PK(\x03\x04|\x05\x06)": "it is a zip archive and not one image; scan it as a .zip file",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a": f"it is compressed; {_UNPACK}",
    rb"PAR1[\x00-\x1f]": "it is a Parquet table and not one image; scan it as a .parquet file",
    rb"ARROW1\0|\xff{4}": f"it is an Arrow table; {_EXPORT}",
    rb"\x89HDF": f"it is an HDF5 file; {_EXPORT}",
    rb"\x93NUMPY": "it is a NumPy array and not an image file; scan it as a .npy file",
}
# These files are skipped. A name alone proves nothing, so a file must also begin with the right bytes.
_METADATA_FILES = {
    ".ds_store": rb"\0\0\0\x01Bud1",
    "._*": rb"\0\x05\x16\x07",
    "thumbs.db": rb"\xd0\xcf\x11\xe0",
    "*.sentry": rb".{4}\0{4}\{",
}
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a]")
_POSTSCRIPT_LINE = re.compile(r"^%(!PS|%BoundingBox:)", re.MULTILINE)


def require_no_image(file: File, path: PurePath | None) -> None:
    """Raise an error that says what the file is and what to do, unless the file clearly holds no image.

    `path` is the file's name. It is None for content that was given as an image, which is never skipped.
    """
    with open_binary(file) as opened:
        head = opened.read(4096)
    for signature, reason in _REFUSED_SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            raise ToposentryError(reason)
    is_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if path is None:
        _require_text(file, is_utf16=is_utf16)
        raise ToposentryError(f"it is {'text' if head else 'empty'}; give the bytes of an image file")
    for name, signature in _METADATA_FILES.items():
        if path.match(name, case_sensitive=False) and re.match(signature, head, re.DOTALL):
            return
    # An empty file may be an upload that has only begun, unless it is a marker such as .gitkeep.
    if not head and not path.name.startswith("."):
        raise ToposentryError("it is empty; remove it, or wait until it has been written")
    _require_text(file, is_utf16=is_utf16)
    if is_named_as_image(path):
        raise ToposentryError("it is named as an image but holds none; replace or remove it")
    if is_named_as_container(path):
        raise ToposentryError("it is named as an archive or a table but holds only text; copy it again")


def is_named_as_image(path: PurePath) -> bool:
    """Return whether the file's suffix is that of an image format."""
    suffix = path.suffix.lower()
    return suffix in Image.registered_extensions() or mimetypes.types_map.get(suffix, "").startswith("image/")


def is_named_as_container(path: PurePath) -> bool:
    """Return whether the file's suffix is that of an archive or a Parquet table."""
    return path.suffix.lower() in _CONTAINER_SUFFIXES


def _require_text(file: File, *, is_utf16: bool) -> None:
    """Raise an error unless the file is plain text, and is neither SVG nor PostScript.

    The whole file is read, because an image may follow any amount of comments.
    """
    with io.TextIOWrapper(open_binary(file), "utf-16" if is_utf16 else "utf-8-sig", "replace") as lines:
        text = lines.read(_CHUNK_SIZE) + lines.readline(_CHUNK_SIZE)
        if text.lstrip().startswith("<") and _is_svg(file, text):
            raise ToposentryError(_SVG)
        may_be_postscript = text.lstrip().startswith("%")
        while text:
            if may_be_postscript and _POSTSCRIPT_LINE.search(text):
                raise ToposentryError(POSTSCRIPT)
            if _CONTROL_CHARACTER.search(text):
                raise ToposentryError(_DAMAGED)
            text = lines.read(_CHUNK_SIZE) + lines.readline(_CHUNK_SIZE)


def _is_svg(file: File, start: str) -> bool:
    """Return whether the file's root element is `svg`. A web page that contains a drawing does not count."""
    with open_binary(file) as opened, suppress(ParseError, ValueError, LookupError):
        for _, root in iterparse(opened, ["start"]):
            return str(root.tag).rpartition("}")[2] == "svg"
    # Some programs draw markup that is not valid XML.
    first = re.search(r"<(!doctype html|html|([\w.-]+:)?svg)\b", start, re.IGNORECASE)
    return first is not None and first[1].lower().endswith("svg")
