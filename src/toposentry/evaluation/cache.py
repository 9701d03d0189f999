"""Slow results kept on disk, so that a stopped experiment resumes."""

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
    folder: Path

    def get(self, recipe: object, inputs: Array, compute: Callable[[], Arrays], *, code: str) -> Arrays:
        """What `compute` gives, stored under a hash of `inputs`, of the text of `recipe`, and of `code`.

        Together they must hold all that decides the result. `code` is a `code_digest` of what computes it.
        """
        digest = hashlib.sha256(repr((code, recipe, inputs.shape)).encode())
        digest.update(np.ascontiguousarray(inputs).data)
        path = self.folder / f"{digest.hexdigest()}.safetensors"
        if not path.exists():
            arrays = {name: np.ascontiguousarray(values) for name, values in compute().items()}
            write_atomically(path, save(arrays))
        return load_file(path)
