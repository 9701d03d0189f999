"""The one exception that bad input raises."""

import math
from collections.abc import Collection


class ToposentryError(ValueError):
    """Input that toposentry cannot use. The message is one line that names the cause and the fix."""


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote inside a one-line message."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    lines = text.strip().splitlines()
    return lines[0][:200].rstrip(".: ") if lines else type(error).__name__


def check_positive(name: str, value: float | None) -> None:
    if value is None or not 0 < value < math.inf:
        raise ToposentryError(f"{name} is {value}; give a positive number")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ToposentryError(f"unknown {name} '{value}'; choose from: {', '.join(choices)}")
