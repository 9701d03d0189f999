"""The exception that bad input raises, and common checks that raise it."""

import importlib
import math
import re
from collections.abc import Collection
from numbers import Real
from types import ModuleType


class ToposentryError(ValueError):
    """The input cannot be used. The message is one line that names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Return the start of another library's error message, short enough to quote in a one-line message."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    lines = text.strip().splitlines()
    return lines[0][:200].rstrip(".: ") if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module from an optional `extra`. If it is missing, the error gives the install command."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        from importlib.metadata import requires

        pattern = re.compile(rf"(.+?) ?; extra == .{extra}.")
        wanted = (match[1] for line in requires("toposentry") or () if (match := pattern.fullmatch(line)))
        packages = " ".join(f'"{package}"' for package in wanted)
        raise ToposentryError(
            f"this needs {error.name}, from the extra '{extra}'; install it with: pip install {packages}"
        ) from error


def is_number(value: object) -> bool:
    """Return whether `value` is a real number, such as a Python or NumPy int or float."""
    return isinstance(value, Real)


def check_positive(name: str, value: float | None) -> None:
    """Raise an error that names the option `name`, unless `value` is a finite number above zero."""
    if value is None or not is_number(value) or not 0 < value < math.inf:
        raise ToposentryError(f"{name} is {value}; give a positive number")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Raise an error that lists the `choices` for the option `name`, unless `value` is one of them."""
    if not isinstance(value, str) or value not in choices:
        raise ToposentryError(f"unknown {name} '{value}'; choose from: {', '.join(choices)}")
