"""Archives and tables for tests, written by the standard library and pyarrow."""

import io
import tarfile
import warnings
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from toposentry.images import ImageStream

ARCHIVES = ["zip", "tar", "tar.gz", "tar.bz2", "tar.xz", "tar.zst"]


def png(pixels):
    Image.fromarray(pixels.squeeze()).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def numbered(number):
    """A PNG file whose pixels all equal `number`."""
    return png(np.full((8, 9, 3), number, np.uint8))


def pack(kind, members):
    """An archive of `members`, which are a dict or pairs of a name and bytes."""
    members, content = members.items() if isinstance(members, dict) else members, io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(content, "w", zipfile.ZIP_DEFLATED) as archive, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Duplicate name")
            for name, data in members:
                archive.writestr(name, data)
    else:
        with tarfile.open(fileobj=content, mode=f"w:{kind[4:]}") as archive:
            for name, data in members:
                info = tarfile.TarInfo(name) if isinstance(name, str) else name
                info.size = len(data)
                archive.addfile(info, io.BytesIO(data))
    return content.getvalue()


def table(columns, metadata=None, **options):
    pq.write_table(pa.table(columns, metadata=metadata), content := io.BytesIO(), **options)
    return content.getvalue()


class Trickle:
    """A stream that cannot seek, and gives fewer bytes than were asked for, as a socket does."""

    def __init__(self, content):
        self.source = io.BytesIO(content)

    def read(self, size):
        return self.source.read(min(size, 3_000))


def read(images):
    """The name and number of each image, and the stream."""
    stream = images if isinstance(images, ImageStream) else ImageStream(images)
    return [(frame.path, int(frame.pixels.max())) for frame in stream.frames(lambda pixels: pixels)], stream


def faults(stream):
    return {file.path: file.reason for file in stream.unreadable}


def classes(images):
    return [(frame.class_index, frame.class_name) for frame in ImageStream(images).frames(lambda x: x)]
