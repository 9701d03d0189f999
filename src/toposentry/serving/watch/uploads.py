"""Scores the uploads of a watched folder, so that a failure on one does not affect the others.

An upload is one content of one file. Its snapshot is a copy of those bytes in memory, if there was room.
"""

import hashlib
from contextlib import suppress
from dataclasses import dataclass, field

from PIL import Image

from toposentry.errors import first_line
from toposentry.images import ImageStream
from toposentry.images.containers import read_named
from toposentry.images.sources import ImageSource, survey_file
from toposentry.results import Skipped, Unreadable
from toposentry.sentry.scanning import ScoredImages
from toposentry.serving.monitor import Monitor
from toposentry.serving.watch.inbox import Upload


@dataclass
class Scored:
    """The scored images in `parts`, and in `left_out` the files, members or rows that could not be scored."""

    parts: list[ScoredImages] = field(default_factory=list)
    left_out: list[Unreadable] = field(default_factory=list)


def digest(upload: Upload) -> bytes:
    """Return the SHA-256 digest of an upload, or empty bytes if it cannot be read.

    The digest tells new content from a mere change of the file's owner or time.
    """
    if upload.snapshot is not None:
        return hashlib.sha256(upload.snapshot).digest()
    with suppress(OSError):
        if upload.fate is None and upload.path.is_file():
            with upload.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return b""


def score(monitor: Monitor, uploads: list[Upload]) -> Scored:
    """Score `uploads`. Each is read from its snapshot, or in place if it has none."""
    scored, readable = Scored(), []
    for upload in uploads:
        if upload.snapshot is not None or upload.fate is None:
            readable.append(upload)
        else:
            scored.left_out.append(Unreadable(str(upload.path), f"it {upload.fate} before it was read"))
    _judge(monitor, readable, scored)
    return scored


def _source(upload: Upload) -> ImageSource:
    return (
        survey_file(upload.path) if upload.snapshot is None else read_named(str(upload.path), upload.snapshot)
    )


def _judge(monitor: Monitor, uploads: list[Upload], scored: Scored) -> None:
    """Score `uploads`, and add the results to `scored`. If the batch fails, retry each one alone."""
    try:
        stream = ImageStream.part([_source(upload) for upload in uploads])
        parts = monitor.judge(stream)
    except Exception as error:  # Decoders and users' models raise many types.
        if len(uploads) > 1:
            for upload in uploads:
                _judge(monitor, [upload], scored)
            return
        # If the model fails on this test image too, the file is not at fault. The error then stops the watch,
        # and the files are left for the next run.
        monitor.judge(ImageStream(Image.linear_gradient("L")))
        reason = f"scoring it failed ({type(error).__name__}: {first_line(error)})"
        scored.left_out += [Unreadable(str(upload.path), reason) for upload in uploads]
        return
    scored.parts += parts
    scored.left_out += [*stream.unreadable, *(Skipped(name, "it is no image") for name in stream.skipped)]
