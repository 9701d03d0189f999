"""Opening HEIC and HEIF files with pi-heif.

The plugin is not registered with Pillow, because that would change which files the user's own service opens.
"""

import io
import re
from contextlib import nullcontext
from typing import IO

from PIL import Image

from toposentry.images.encoded import File, open_binary
from toposentry.images.limits import read_whole

SIGNATURE = rb".{4}ftyp(he[ivm][cxms]|m[is]f1)"


def open_heif(file: File | IO[bytes]) -> Image.Image | None:
    """Open a file at its primary image without decoding it, or return None if it does not begin as HEIF."""
    with open_binary(file) if isinstance(file, File) else nullcontext(file) as opened:
        opened.seek(0)
        if not re.match(SIGNATURE, opened.read(12), re.DOTALL):
            return None
        opened.seek(0)
        content = read_whole(opened)
    from pi_heif import HeifImageFile

    image: Image.Image = HeifImageFile(io.BytesIO(content))
    return image
