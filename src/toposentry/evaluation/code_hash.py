"""Hashes the code that decides a result, so that the cache never returns what other code computed."""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

_PLAIN = str, bytes, int, float, complex, range, slice, np.generic, type(None), type(...)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def code_digest(*roots: object, without: Iterable[object] = ()) -> str:
    """Return a hash of `roots` and of each function, class and constant that their code names, at any depth.

    A root is a function, a class, a module, or an object together with its attributes. The hash is taken from
    the loaded bytecode, so it ignores comments, docstrings and annotations, and works for a class that was
    defined in a notebook. Of an installed library only the names are hashed, unless a root comes from that
    library. The objects in `without` are not followed, and nor is an import inside a function.
    """
    packages = {"toposentry", *(_module_of(root).partition(".")[0] for root in roots)}
    # Each object is kept beside its number, so that its id cannot be reused.
    seen = {id(value): (-1, value) for value in without}
    digest, waiting = hashlib.sha256(), list(roots)
    while waiting:
        value = waiting.pop()
        if isinstance(value, _PLAIN):
            digest.update(repr(value).encode())
        elif id(value) in seen and not isinstance(value, tuple | frozenset):
            digest.update(f"<{seen[id(value)][0]}>".encode())
        else:
            if not isinstance(value, tuple | frozenset):
                seen[id(value)] = len(seen), value
            parts = list(_parts(value, packages))
            digest.update(f"<{type(value).__name__} of {len(parts)}>".encode())
            waiting += parts
    return digest.hexdigest()


def _module_of(value: object) -> str:
    return value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None) or ""


def _is_followed(module: str, packages: set[str]) -> bool:
    """Return whether a module's code is hashed. It is for `packages`, and for the user's own code."""
    if (package := module.partition(".")[0]) in sys.stdlib_module_names or not package:
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    is_installed = file.startswith(_STANDARD_LIBRARY) or "site-packages" in file or "dist-packages" in file
    return package in packages or not is_installed


def _parts(value: object, packages: set[str]) -> Iterator[object]:
    """Yield what `value` is made of, one level down."""
    match value:
        case WeakKeyDictionary():
            pass  # It holds what the process has cached about its live objects, which decides no result.
        case Mapping():
            yield from value.items()
        case set() | frozenset():
            yield from sorted(value, key=repr)
        case list() | tuple():
            yield from value
        case Tensor():
            yield value.detach().cpu().double().numpy()
        case np.ndarray():
            content = value.tolist() if value.dtype == object else hashlib.sha256(value.tobytes()).digest()
            yield value.shape, content
        case partial():
            yield value.func, value.args, value.keywords
        case property():
            yield value.fget
        case cached_property():
            yield value.func
        case MethodType() | classmethod() | staticmethod():
            yield value.__func__
        case _ if not _is_followed(_module_of(value), packages):
            yield getattr(value, "__qualname__", None) or _module_of(value)
        case FunctionType():
            instructions, names = _instructions(value.__code__)
            yield instructions, value.__defaults__, value.__kwdefaults__
            yield tuple(value.__globals__[name] for name in names if name in value.__globals__)
            yield tuple(cell.cell_contents for cell in value.__closure__ or ())
        case type() | ModuleType():
            yield getattr(value, "__bases__", ())
            yield from sorted(item for item in vars(value).items() if _decides_behaviour(*item))
        case _ if hasattr(value, "__wrapped__"):
            # This covers functions that are compiled by Numba, or memoised.
            yield value.__wrapped__
        case _:
            yield type(value)
            yield from getattr(value, "__dict__", {}).items()


def _decides_behaviour(name: str, value: object) -> bool:
    """Return whether a member of a class or module matters. Docstrings, annotations and the like do not."""
    return not name.startswith("__") or (isinstance(value, FunctionType) and "annotate" not in name)


@cache
def _instructions(code: CodeType) -> tuple[str, tuple[str, ...]]:
    """Return the bytecode as text with no line numbers, and the global names that it reads."""
    lines, names = list[object](), list[str]()
    for step in dis.get_instructions(code):
        argument = step.argval
        if isinstance(argument, CodeType):
            argument, inner = _instructions(argument)
            names += inner
        elif isinstance(argument, frozenset):
            argument = sorted(argument, key=repr)
        elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.append(argument)
        if step.opname not in ("NOP", "EXTENDED_ARG"):
            # A jump counts by its label, as its offset depends on how the lines are broken.
            lines.append((step.label, step.opname, step.argrepr if step.opcode in dis.hasjump else argument))
    return repr(lines), tuple(dict.fromkeys(names))
