"""Saves the recent images' traces in a file, so that the `probing` alarm survives a restart."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import load, save

from toposentry.arrays import Arrays
from toposentry.errors import ToposentryError
from toposentry.files import write_atomically
from toposentry.serving.probing import ProbingAlarm


def load_alarm(path: Path) -> ProbingAlarm:
    """Return the alarm that `path` holds, or a new one if there is no such file.

    Any other file is refused, because saving would overwrite it.
    """
    alarm = ProbingAlarm()
    try:
        if path.is_file() or path.is_dir():
            alarm.restore(load(path.read_bytes()))
    except (OSError, SafetensorError, ValueError) as error:
        raise ToposentryError(
            f"cannot read {path} as the service's state; delete it, or name another file with --state"
        ) from error
    return alarm


def save_alarm(path: Path, state: Arrays) -> None:
    """Write an alarm's `state` to a file that only its owner can read."""
    write_atomically(path, save(dict(state)), private=True)
