"""Writing files so that a failure leaves the previous content in place."""

import os
import secrets
from pathlib import Path

from toposentry.errors import ToposentryError, first_line

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Raise an error if `path` cannot be written. Call this before the slow work that fills the file."""
    target = Path(path).expanduser().absolute()
    if target.is_dir():
        raise ToposentryError(f"cannot write {path}: it is a folder; give a file name")
    folder = next(parent for parent in target.parents if parent.exists())
    if not _is_stream(target) and not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ToposentryError(f"cannot write {path}: {folder} is not a writable folder; choose another path")


def write_atomically(path: PathLike, content: bytes, *, private: bool = False) -> None:
    """Replace `path` with `content` in one step. A `private` file is readable by its owner only."""
    target = Path(path).expanduser()
    try:
        if _is_stream(target):
            with target.open("ab") as stream:
                stream.write(content)
        else:
            _replace(target.resolve(), content, private)
    except OSError as error:
        raise ToposentryError(f"cannot write {path}: {first_line(error)}; choose another path") from error


def _is_stream(path: Path) -> bool:
    """Return whether `path` is a pipe or a device such as /dev/null, which a rename would destroy."""
    return path.is_fifo() or path.is_char_device() or path.parent in (Path("/dev"), Path("/dev/fd"))


def _replace(target: Path, content: bytes, private: bool) -> None:
    """Write `content` to a temporary file beside `target`, and then rename that file to `target`."""
    target.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o600 if private else target.stat().st_mode & 0o777 if target.exists() else 0o666
    temporary = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with open(temporary, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)
