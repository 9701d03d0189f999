"""What a watch has done, kept so that it resumes after being killed at any moment."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load, save

from toposentry.arrays import Arrays
from toposentry.errors import ToposentryError, first_line
from toposentry.files import write_atomically

_APPLICATION = int.from_bytes(b"topo")
_TABLES = """
    CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, version TEXT, digest BLOB);
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value BLOB);
"""


class Done(NamedTuple):
    """What the file system said of a file, and the digest of its content."""

    version: str
    digest: bytes


class Journal:
    """The files that are `done`, and named facts.

    The facts are the monitor's `state`, the latest `lines` until they have been written, and the files that
    the watch is `reading`.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        rows = database.execute("SELECT name, version, digest FROM files")
        self.done = {name: Done(version, digest) for name, version, digest in rows}

    def fact(self, name: str) -> bytes:
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return b"" if row is None else bytes(row[0])

    def state(self) -> Arrays | None:
        return load(content) if (content := self.fact("state")) else None

    def commit(self, files: Mapping[bytes, Done], state: Arrays, lines: bytes) -> None:
        """All or nothing."""
        arrays = save({name: np.ascontiguousarray(values) for name, values in state.items()})
        with self._database as database:
            database.executemany(
                "REPLACE INTO files VALUES (?, ?, ?)", [(name, *done) for name, done in files.items()]
            )
            database.executemany("REPLACE INTO facts VALUES (?, ?)", [("state", arrays), ("lines", lines)])
        self.done.update(files)

    def set_fact(self, name: str, value: bytes) -> None:
        with self._database as database:
            database.execute("REPLACE INTO facts VALUES (?, ?)", [name, value])

    def forget(self, names: Iterable[bytes]) -> None:
        with self._database as database:
            for name in names:
                database.execute("DELETE FROM files WHERE name = ?", [name])
                del self.done[name]


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """For this process alone. The file is private, as it holds sketches of the recent images."""
    if not path.exists():
        write_atomically(path, b"", private=True)
    try:
        with closing(sqlite3.connect(path, timeout=1)) as database:
            if path.stat().st_size and database.execute("PRAGMA application_id").fetchone() != (
                _APPLICATION,
            ):
                raise ToposentryError(f"{path} is not the state of a watch; give another file with --state")
            database.executescript(
                f"PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; PRAGMA application_id = {_APPLICATION};"
                f"{_TABLES} COMMIT;"
            )
            yield Journal(database)
    except sqlite3.Error as error:
        cause = "another watch is using it" if error.sqlite_errorname == "SQLITE_BUSY" else first_line(error)
        raise ToposentryError(f"cannot keep the watch's state in {path}: {cause}; see --state") from error
