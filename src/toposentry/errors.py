"""The one exception that bad input raises."""

import importlib
import math
import re
from collections.abc import Collection
from numbers import Real
from types import ModuleType


class ToposentryError(ValueError):
    """Input that toposentry cannot use. The message is one line that names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote inside a one-line message."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    lines = text.strip().splitlines()
    return lines[0][:200].rstrip(".: ") if lines else type(error).__name__


def import_extra(module: str, extra: str) -> ModuleType:
    """A module that comes with one of the package's extras."""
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
    return isinstance(value, Real)


def check_positive(name: str, value: float | None) -> None:
    if value is None or not is_number(value) or not 0 < value < math.inf:
        raise ToposentryError(f"{name} is {value}; give a positive number")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ToposentryError(f"unknown {name} '{value}'; choose from: {', '.join(choices)}")
