"""Defines the exit statuses, and reports any failure as one line."""

import gc
import os
import sys
import warnings
from collections.abc import Callable
from functools import wraps
from typing import NoReturn

import typer

from toposentry.cli.standard import replace_standard_streams
from toposentry.errors import ToposentryError, first_line

ERROR = 2
INTERRUPTED = 130
VERDICT_STATUS = {"clean": 0, "attacked": 1, "incomplete": ERROR, "altered": 3}
# Importing torch and the model libraries makes about a million objects that are never freed. At Python's
# usual threshold, the garbage collector searches them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def run_program(program: Callable[[], object]) -> NoReturn:
    """Run `program` and exit with its status, or with `ERROR` if it crashes or any of its output is lost."""
    streams = replace_standard_streams()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status: int | str | None = 0
    try:
        program()
    except SystemExit as stop:
        status = stop.code
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BaseException as error:  # A panic in a Rust library is not an Exception.
        _print_error(error)
        status = ERROR
    sys.exit(ERROR if any(stream.has_failed for stream in streams) else status)


def exits(command: Callable[..., int]) -> Callable[..., None]:
    """Wrap `command` so that the program exits with the status that it returns.

    A crash exits with `ERROR`, because Python's usual status of 1 here means attacked.
    """

    @wraps(command)
    def run(**arguments: object) -> None:
        try:
            # Pillow warns of huge images and odd metadata, but such a file is refused or read anyway.
            warnings.filterwarnings("ignore", module="PIL")
            status = command(**arguments)
        except SystemExit as stop:
            # A user's own model may call sys.exit, and its status must not pass for a verdict.
            _print_error(
                ToposentryError(stop.code if isinstance(stop.code, str) else "stopped before the end")
            )
            status = ERROR
        except Exception as error:
            _print_error(error)
            status = ERROR
        raise typer.Exit(status)

    return run


def _print_error(error: BaseException) -> None:
    from toposentry.results import printable

    if os.environ.get("TOPOSENTRY_DEBUG"):
        sys.excepthook(type(error), error, error.__traceback__)
    message = str(error)
    if not isinstance(error, ToposentryError):
        message = f"{type(error).__name__}: {first_line(error)}; set TOPOSENTRY_DEBUG=1 to see where"
    if sys.stderr is not None:
        print(f"error: {printable(message)}", file=sys.stderr)
