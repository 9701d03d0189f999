"""Listing the files under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from toposentry.errors import first_line
from toposentry.results import Unreadable


def walk(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path | Unreadable]:
    """Yield every file under `folder`, sorted by name, and an `Unreadable` for each unlistable folder.

    Symbolic links are followed, unless they lead back to one of the `ancestors` that are being listed.
    """
    real = folder.resolve()
    if real in ancestors:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        yield Unreadable(str(folder), f"the folder cannot be listed: {first_line(error)}")
        return
    for entry in entries:
        # Unlike Path.is_dir, this does not raise on an entry that cannot be examined.
        if os.path.isdir(entry):  # noqa: PTH112
            yield from walk(entry, ancestors | {real})
        else:
            yield entry
