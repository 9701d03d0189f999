"""Importing the user's own code by name.

Importing runs code, so the name must come from the user, and never from a `.sentry` file.
"""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from toposentry.errors import ToposentryError, first_line


def import_named(name: str, wanted: str, *, call: bool = True) -> Any:
    """Import `package.module:function`, and call it without arguments unless `call` is false.

    `wanted` says what the result should be, such as "a model", for the error message.
    """
    # Users' modules usually lie in the working folder, which an installed command does not have on its path.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        found = pkgutil.resolve_name(name)
        return found() if call else found
    except Exception as error:
        raise ToposentryError(
            f"cannot get {wanted} from {name} ({type(error).__name__}: {first_line(error)}); "
            "give package.module:function, for a function or class that takes no arguments"
        ) from error
