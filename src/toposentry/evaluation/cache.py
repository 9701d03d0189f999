"""Keeps slow results on disk, so that a stopped experiment resumes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from toposentry.arrays import Array, Arrays
from toposentry.files import write_atomically


@dataclass(frozen=True)
class Cache:
    """A folder with one safetensors file per result, named by a hash of all that decides the result."""

    folder: Path

    def get(self, recipe: object, inputs: Array, compute: Callable[[], Arrays], *, code: str) -> Arrays:
        """Return the stored result of `compute`, which is called only if there is none yet.

        `recipe`, `inputs` and `code` together must include everything that decides the result.

        Args:
            recipe: The settings. Their `repr` is hashed.
            inputs: The input data. Its shape and bytes are hashed.
            compute: Computes the result, as named arrays.
            code: The `code_digest` of the code that `compute` runs.
        """
        digest = hashlib.sha256(repr((code, recipe, inputs.shape)).encode())
        digest.update(np.ascontiguousarray(inputs).data)
        path = self.folder / f"{digest.hexdigest()}.safetensors"
        if not path.exists():
            arrays = {name: np.ascontiguousarray(values) for name, values in compute().items()}
            write_atomically(path, save(arrays))
        return load_file(path)
