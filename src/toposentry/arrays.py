"""Array types that every package shares, and helpers for dicts of arrays that have one row per image."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Integers = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]
Arrays = Mapping[str, Array]


def take(arrays: Arrays, rows: Array | slice) -> Arrays:
    """Return the given `rows` of every array."""
    return {name: values[rows] for name, values in arrays.items()}


def join(parts: Sequence[Arrays]) -> Arrays:
    """Concatenate the arrays of `parts` by name. A name that any part lacks is left out."""
    names = (name for name in parts[0] if all(name in part for part in parts))
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def add_prefix(prefix: str, arrays: Arrays) -> dict[str, Array]:
    """Return `arrays` with each name changed to `prefix.name`."""
    return {f"{prefix}.{name}": values for name, values in arrays.items()}


def strip_prefix(prefix: str, arrays: Arrays) -> dict[str, Array]:
    """Return the arrays that are named `prefix.name`, under their names without the prefix."""
    start = f"{prefix}."
    return {name.removeprefix(start): values for name, values in arrays.items() if name.startswith(start)}


def checksum(text: str, arrays: Arrays) -> str:
    """Return the SHA-256 of `text` and of each array's name, dtype, shape and values."""
    digest = hashlib.sha256(text.encode())
    for name, values in sorted(arrays.items()):
        digest.update(f"{name} {values.dtype.name} {list(values.shape)}".encode() + values.tobytes())
    return digest.hexdigest()
