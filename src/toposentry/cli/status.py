"""Exit statuses, and turning any failure into one line."""

import os
import sys
import warnings
from collections.abc import Callable
from functools import wraps

import typer

from toposentry.errors import ToposentryError, first_line

ERROR = 2
INTERRUPTED = 130
VERDICT_STATUS = {"clean": 0, "attacked": 1, "incomplete": ERROR, "altered": 3}


def exits(command: Callable[..., int]) -> Callable[..., None]:
    """Exit with the status that `command` returns. A crash must not exit with 1, which means attacked."""

    @wraps(command)
    def run(**arguments: object) -> None:
        try:
            # Pillow warns of what is then refused or read anyway, such as a huge image or odd metadata.
            warnings.filterwarnings("ignore", module="PIL")
            status = command(**arguments)
        except SystemExit as stop:
            # Users' code may exit with a message, and Rich answers a closed pipe by exiting with 1.
            _complain(ToposentryError(stop.code if isinstance(stop.code, str) else "stopped before the end"))
            status = ERROR
        except Exception as error:
            if os.environ.get("TOPOSENTRY_DEBUG"):
                sys.excepthook(type(error), error, error.__traceback__)
            _complain(error)
            status = ERROR
        raise typer.Exit(status)

    return run


def _complain(error: Exception) -> None:
    from toposentry.results import printable

    message = str(error)
    if not isinstance(error, ToposentryError):
        message = f"{type(error).__name__}: {first_line(error)}; set TOPOSENTRY_DEBUG=1 to see where"
    print(f"error: {printable(message)}", file=sys.stderr)
