"""Checks the names of the files that a command will write, and writes them when the work is done."""

import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from toposentry.errors import ToposentryError
from toposentry.files import check_writable, write_atomically

STANDARD_OUTPUT = ("-", "/dev/stdout", "/dev/fd/1")


def check_outputs(outputs: Iterable[str | None], inputs: Iterable[str | None]) -> None:
    """Refuse, before any slow work, an output that cannot be written or would replace another named file."""
    taken = {Path(name).expanduser().resolve() for name in inputs if name}
    for name in outputs:
        if name is None:
            continue
        place = Path("-") if name in STANDARD_OUTPUT else Path(name).expanduser().resolve()
        if place in taken:
            raise ToposentryError(
                f"the output '{name}' is also given as an input or another output; rename it"
            )
        taken.add(place)
        if name not in STANDARD_OUTPUT:
            check_writable(name)
        elif sys.stdout is None:
            raise ToposentryError("standard output is closed; give a file to write to")


def write_reports(reports: Sequence[tuple[str | None, Callable[[], str | bytes]]]) -> bool:
    """Write each report that has a target, and return whether one of them went to standard output."""
    for target, render in reports:
        if target is None:
            continue
        content = rendered.encode() if isinstance(rendered := render(), str) else rendered
        if target in STANDARD_OUTPUT:
            sys.stdout.buffer.write(content)
            sys.stdout.buffer.flush()
        else:
            write_atomically(target, content)
    return any(target in STANDARD_OUTPUT for target, _ in reports)
