"""Compiling loops with Numba."""

import os
from collections.abc import Callable
from typing import Any, cast

import numba
from numba.core.compiler_lock import global_compiler_lock


def compiled[Function: Callable[..., Any]](**options: Any) -> Callable[[Function], Function]:
    """Return a decorator that applies `numba.njit` with `options`.

    The compiled function releases the GIL. Its machine code is cached on disk where that is possible.
    """

    def decorate(function: Function) -> Function:
        try:
            return cast(Function, numba.njit(cache=True, nogil=True, **options)(function))
        except RuntimeError:
            # Numba found no folder that it may write to, so each process compiles for itself.
            return cast(Function, numba.njit(nogil=True, **options)(function))

    return decorate


if hasattr(os, "register_at_fork"):
    # A fork waits for any compilation to end. The child would otherwise inherit a lock that nothing releases.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )
