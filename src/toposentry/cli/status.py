"""Exit statuses, and turning any failure into one line."""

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


def run_program(program: Callable[[], object]) -> NoReturn:
    """Exit as `program` does, but with an error if it crashes or if any of its output is lost."""
    streams = replace_standard_streams()
    status: int | str | None = 0
    try:
        program()
    except SystemExit as stop:
        status = stop.code
    except KeyboardInterrupt:
        status = INTERRUPTED
    except BaseException as error:  # A panic in a Rust library is no Exception.
        _complain(error)
        status = ERROR
    sys.exit(ERROR if any(stream.has_failed for stream in streams) else status)


def exits(command: Callable[..., int]) -> Callable[..., None]:
    """Exit with the status that `command` returns. A crash must not exit with 1, which means attacked."""

    @wraps(command)
    def run(**arguments: object) -> None:
        try:
            # Pillow warns of what is then refused or read anyway, such as a huge image or odd metadata.
            warnings.filterwarnings("ignore", module="PIL")
            status = command(**arguments)
        except SystemExit as stop:
            # Users' code may exit, with a message or with any status.
            _complain(ToposentryError(stop.code if isinstance(stop.code, str) else "stopped before the end"))
            status = ERROR
        except Exception as error:
            _complain(error)
            status = ERROR
        raise typer.Exit(status)

    return run


def _complain(error: BaseException) -> None:
    from toposentry.results import printable

    if os.environ.get("TOPOSENTRY_DEBUG"):
        sys.excepthook(type(error), error, error.__traceback__)
    message = str(error)
    if not isinstance(error, ToposentryError):
        message = f"{type(error).__name__}: {first_line(error)}; set TOPOSENTRY_DEBUG=1 to see where"
    if sys.stderr is not None:
        print(f"error: {printable(message)}", file=sys.stderr)
