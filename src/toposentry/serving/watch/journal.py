"""Records a watch's progress in SQLite, so that it can resume after being killed at any moment."""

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

_APP_ID = int.from_bytes(b"topo")
_TABLES = """
    CREATE TABLE IF NOT EXISTS files (name BLOB PRIMARY KEY, version TEXT, digest BLOB);
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value BLOB);
    CREATE TABLE IF NOT EXISTS blocks (name TEXT PRIMARY KEY, value BLOB);
"""


class Done(NamedTuple):
    """A file that has been reported: its times, size and inode as text, and the SHA-256 of its content."""

    version: str
    digest: bytes


class Journal:
    """The saved progress of a watch: the files that are `done`, and three named values called facts.

    The fact `state` is the monitor's state. `lines` holds the latest log lines until they have been written.
    `reading` names the files that are being scored, so that a restart knows which ones may have caused a
    crash.

    The read-only arrays of the monitor's state are large and never change, so each is written only once, as a
    block.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        rows = database.execute("SELECT name, version, digest FROM files")
        self.done = {name: Done(version, digest) for name, version, digest in rows}

    def fact(self, name: str) -> bytes:
        """Return the fact called `name`, or empty bytes if it was never set."""
        row = self._database.execute("SELECT value FROM facts WHERE name = ?", [name]).fetchone()
        return b"" if row is None else bytes(row[0])

    def state(self) -> Arrays | None:
        """Return the monitor's saved state, or None if there is none yet."""
        parts = [
            self.fact("state"),
            *(value for (value,) in self._database.execute("SELECT value FROM blocks")),
        ]
        return {name: values for part in parts if part for name, values in load(part).items()} or None

    def commit(self, files: Mapping[bytes, Done], state: Arrays, lines: bytes) -> None:
        """Save the finished `files`, the monitor's `state` and the new log `lines` in one transaction."""
        blocks = {name for name, values in state.items() if not values.flags.writeable}
        arrays = save({name: np.ascontiguousarray(state[name]) for name in state.keys() - blocks})
        with self._database as database:
            saved = {name for (name,) in database.execute("SELECT name FROM blocks")}
            database.executemany("DELETE FROM blocks WHERE name = ?", [[name] for name in saved - blocks])
            new = ((name, save({name: state[name]})) for name in blocks - saved)
            database.executemany("INSERT INTO blocks VALUES (?, ?)", new)
            database.executemany(
                "REPLACE INTO files VALUES (?, ?, ?)", [(name, *done) for name, done in files.items()]
            )
            database.executemany("REPLACE INTO facts VALUES (?, ?)", [("state", arrays), ("lines", lines)])
        self.done.update(files)

    def set_fact(self, name: str, value: bytes) -> None:
        """Save `value` as the fact called `name`."""
        with self._database as database:
            database.execute("REPLACE INTO facts VALUES (?, ?)", [name, value])

    def forget(self, names: Iterable[bytes]) -> None:
        """Remove files from `done`, so that they are scored again if they come back."""
        with self._database as database:
            for name in names:
                database.execute("DELETE FROM files WHERE name = ?", [name])
                del self.done[name]


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Open or create the journal at `path`, and lock it against other processes.

    Only its owner can read a new file, because it holds thumbnails of the recent images.
    """
    if not path.exists():
        write_atomically(path, b"", private=True)
    try:
        with closing(sqlite3.connect(path, timeout=1)) as database:
            if path.stat().st_size and database.execute("PRAGMA application_id").fetchone()[0] != _APP_ID:
                raise ToposentryError(f"{path} is not the state of a watch; give another file with --state")
            database.executescript(
                f"PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; PRAGMA application_id = {_APP_ID};"
                f"{_TABLES} COMMIT;"
            )
            yield Journal(database)
    except sqlite3.Error as error:
        cause = "another watch is using it" if error.sqlite_errorname == "SQLITE_BUSY" else first_line(error)
        raise ToposentryError(f"cannot keep the watch's state in {path}: {cause}; see --state") from error
