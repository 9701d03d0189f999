"""Scores the uploads of a watched folder, so that a failure on one does not affect the others.

An upload is one content of one file. Its snapshot is a copy of those bytes in memory, if there was room.
"""

import hashlib
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from toposentry.errors import ToposentryError, first_line
from toposentry.images import ImageStream
from toposentry.images.sources import survey_file
from toposentry.results import Skipped, Unreadable
from toposentry.sentry.scanning import ScoredImages
from toposentry.serving.monitor import Monitor
from toposentry.serving.watch.inbox import Upload


@dataclass
class Scored:
    """The scored images in `parts`, and in `left_out` the files or array rows that could not be scored."""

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


def score(monitor: Monitor, uploads: list[Upload], scratch: Path) -> Scored:
    """Score `uploads`. Each is read from a copy of its snapshot in `scratch`, or in place if it has none."""
    scored, places = Scored(), dict[Path, Path]()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        for number, upload in enumerate(uploads):
            if upload.snapshot is not None:
                places[_copy(upload.snapshot, Path(folder, str(number), upload.path.name))] = upload.path
            elif upload.fate is None:
                places[upload.path] = upload.path
            else:
                scored.left_out.append(Unreadable(str(upload.path), f"it {upload.fate} before it was read"))
        _judge(monitor, places, scored)
    return scored


def _copy(content: bytes, path: Path) -> Path:
    try:
        path.parent.mkdir()
        path.write_bytes(content)
    except OSError as error:
        raise ToposentryError(
            f"cannot write {path}: {first_line(error)}; make room, or set TMPDIR"
        ) from error
    return path


def _judge(monitor: Monitor, places: dict[Path, Path], scored: Scored) -> None:
    """Score files, and add the results to `scored`. If the batch fails, retry each file alone.

    `places` maps each file to read to the path under which it is reported.
    """
    try:
        stream = ImageStream.part([survey_file(place) for place in places])
        parts = monitor.judge(stream)
    except Exception as error:  # Decoders and users' models raise many types.
        if len(places) > 1:
            for place, path in places.items():
                _judge(monitor, {place: path}, scored)
            return
        # If the model fails on this test image too, the file is not at fault. The error then stops the watch,
        # and the files are left for the next run.
        monitor.judge(ImageStream(Image.linear_gradient("L")))
        reason = f"scoring it failed ({type(error).__name__}: {first_line(error)})"
        scored.left_out += [Unreadable(str(path), reason) for path in places.values()]
        return

    def reported_path(name: str) -> str:
        """Return the path to report for `name`, keeping the index of an array's row, as in rows.npy[3]."""
        file = name if Path(name) in places else name.rpartition("[")[0]
        return f"{places[Path(file)]}{name.removeprefix(file)}"

    for part in parts:
        images = [replace(image, path=reported_path(image.path)) for image in part.images]
        scored.parts.append(replace(part, images=images))
    for file in stream.unreadable:
        name = reported_path(file.path)
        scored.left_out.append(Unreadable(name, file.reason.replace(file.path, name)))
    scored.left_out += [Skipped(reported_path(name), "it is no image") for name in stream.skipped]
