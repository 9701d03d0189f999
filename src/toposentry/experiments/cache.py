"""Slow results kept on disk, so that a stopped experiment resumes."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save

from toposentry.arrays import Array, Arrays
from toposentry.files import write_atomically

_RELEASE = version("toposentry")


@dataclass(frozen=True)
class Cache:
    folder: Path

    def get(self, recipe: object, inputs: Array, compute: Callable[[], Arrays]) -> Arrays:
        """What `compute` gives, stored under a hash of `inputs` and of the text of `recipe`.

        Together they must hold all that decides the result, but for the release's code.
        """
        digest = hashlib.sha256(repr((_RELEASE, recipe, inputs.shape)).encode())
        digest.update(np.ascontiguousarray(inputs).data)
        path = self.folder / f"{digest.hexdigest()}.safetensors"
        if not path.exists():
            arrays = {name: np.ascontiguousarray(values) for name, values in compute().items()}
            write_atomically(path, save(arrays))
        return load_file(path)
