"""Array types shared by every layer, and named arrays that have a row an image."""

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
    return {name: values[rows] for name, values in arrays.items()}


def join(parts: Sequence[Arrays]) -> Arrays:
    """The arrays that all `parts` have."""
    names = (name for name in parts[0] if all(name in part for part in parts))
    return {name: np.concatenate([part[name] for part in parts]) for name in names}


def add_prefix(prefix: str, arrays: Arrays) -> dict[str, Array]:
    return {f"{prefix}.{name}": values for name, values in arrays.items()}


def strip_prefix(prefix: str, arrays: Arrays) -> dict[str, Array]:
    """The arrays that were `add_prefix`."""
    start = f"{prefix}."
    return {name.removeprefix(start): values for name, values in arrays.items() if name.startswith(start)}


def checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, values in sorted(arrays.items()):
        digest.update(f"{name} {values.dtype.name} {list(values.shape)}".encode() + values.tobytes())
    return digest.hexdigest()
