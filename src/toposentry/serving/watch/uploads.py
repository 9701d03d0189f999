"""Scoring the uploads of a watched folder, so that whatever goes wrong with one stays with that one."""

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
    """The images that were scored, and the files or array rows that were not."""

    parts: list[ScoredImages] = field(default_factory=list)
    left_out: list[Unreadable] = field(default_factory=list)


def digest(upload: Upload) -> bytes:
    """Tells new content from a new owner or time. It is empty if the content cannot be read."""
    if upload.snapshot is not None:
        return hashlib.sha256(upload.snapshot).digest()
    with suppress(OSError):
        if upload.fate is None and upload.path.is_file():
            with upload.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").digest()
    return b""


def score(monitor: Monitor, uploads: list[Upload], scratch: Path) -> Scored:
    """Each upload is read from a copy of its snapshot in `scratch`, or in place if it has none."""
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
    """`places` maps each file to read to the path that its lines give."""
    try:
        stream = ImageStream.part([survey_file(place) for place in places])
        parts = monitor.judge(stream)
    except Exception as error:  # Decoders and users' models raise many types.
        if len(places) > 1:
            for place, path in places.items():
                _judge(monitor, {place: path}, scored)
            return
        # A model that fails on any image stops the watch here, and so leaves the files for the next run.
        monitor.judge(ImageStream(Image.linear_gradient("L")))
        reason = f"scoring it failed ({type(error).__name__}: {first_line(error)})"
        scored.left_out += [Unreadable(str(path), reason) for path in places.values()]
        return

    def original(name: str) -> str:
        """The name of an array's row is its file's with an index, such as rows.npy[3]."""
        file = name if Path(name) in places else name.rpartition("[")[0]
        return f"{places[Path(file)]}{name.removeprefix(file)}"

    for part in parts:
        images = [replace(image, path=original(image.path)) for image in part.images]
        scored.parts.append(replace(part, images=images))
    for file in stream.unreadable:
        name = original(file.path)
        scored.left_out.append(Unreadable(name, file.reason.replace(file.path, name)))
    scored.left_out += [Skipped(original(name), "it is no image") for name in stream.skipped]
