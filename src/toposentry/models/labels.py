"""Class names."""

import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

from toposentry.errors import ToposentryError, first_line
from toposentry.files import PathLike

Labels = PathLike | Iterable[str]


def read_labels(labels: Labels) -> tuple[str, ...]:
    """Names from a list, or from a file with one a line. Blank ones are dropped and repeated ones kept."""
    if isinstance(labels, str | os.PathLike):
        try:
            text = Path(labels).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ToposentryError(
                f"cannot read the labels file {labels} ({first_line(error)}); "
                "give a UTF-8 text file with one class name a line"
            ) from error
        if "\0" in text:
            raise ToposentryError(f"the labels file {labels} is not UTF-8 text; save it as UTF-8")
        labels = text.splitlines()
    cleaned = (" ".join(unicodedata.normalize("NFC", str(label)).split()) for label in labels)
    names = tuple(name for name in cleaned if name)
    if len(set(names)) < 2:
        raise ToposentryError(f"got {len(set(names))} distinct label(s); give at least two, one a line")
    return names
