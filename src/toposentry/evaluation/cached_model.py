"""A model that caches its activations on disk, so that all detectors and runs share each forward pass."""

import hashlib
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toposentry.evaluation.code_hash import code_digest
from toposentry.images.convert import to_unit_range
from toposentry.models import Model, PassRequest
from toposentry.models.backends.protocol import TOKEN_DISTANCES, Activations
from toposentry.models.backends.tokens import read_tokens

_TOKEN_CODE = code_digest(read_tokens)


class CachedModel(Model):
    """A `model` whose activations are stored per image, under `identity`, in the SQLite file `path`.

    Passes that need a gradient, or that read a layer with a function of their own, are not stored. Only a
    guarded model needs `has_tokens`, which gives `Features.token_distances`.
    """

    def __init__(self, model: Model, identity: object, path: Path, *, has_tokens: bool = True) -> None:
        recipe = model.recipe
        recipe = recipe if has_tokens else replace(recipe, layers=replace(recipe.layers, tokens=""))
        super().__init__(model.backend, recipe, model.class_vectors)
        self._identity, self._path = identity, path

    def _activations(self, pixels: Tensor, request: PassRequest) -> Activations:
        if pixels.requires_grad or request.read:
            return super()._activations(pixels, request)
        # A view is a transformed copy of an image. Unless it runs in int8 or on a corner of the input, it is
        # run as an ordinary image, so that other detectors can reuse the stored activations.
        is_view = request.is_view
        recipe, is_int8 = request.recipe, request.is_view and request.recipe.int8_views
        request = replace(request, is_view=is_int8 or request.corner < 1)
        setting = self._identity, recipe.layers, recipe.precision, is_int8, request.corner, pixels.shape[1:]
        prefix = repr(setting).encode()
        names = ["output", "embedding", "hidden", *(f"tap:{name}" for name in request.taps)]
        names += [TOKEN_DISTANCES] * bool(recipe.layers.tokens and not is_view)
        digests = (hashlib.sha256(prefix + to_unit_range(one).cpu().numpy().tobytes()) for one in pixels)
        suffixes = [
            name + f"{recipe.layers.tokens} {_TOKEN_CODE}" * (name == TOKEN_DISTANCES) for name in names
        ]
        keys = [[digest.digest() + suffix.encode() for suffix in suffixes] for digest in digests]
        with closing(sqlite3.connect(self._path, timeout=600)) as database, database, torch.no_grad():
            database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            query = "SELECT value FROM features WHERE key = ?"
            rows = [[database.execute(query, [key]).fetchone() for key in image] for image in keys]
            if missing := [number for number, row in enumerate(rows) if None in row]:
                found = super()._activations(pixels[missing], request)
                for place, number in enumerate(missing):
                    rows[number] = [(found[name][place].float().cpu().numpy().tobytes(),) for name in names]
                    pairs = [(key, value) for key, (value,) in zip(keys[number], rows[number], strict=True)]
                    database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", pairs)
        columns = (
            [np.frombuffer(value, np.float32) for (value,) in column] for column in zip(*rows, strict=True)
        )
        tensors = (torch.from_numpy(np.stack(column)).to(self.device) for column in columns)
        found = dict(zip(names, tensors, strict=True))
        return {TOKEN_DISTANCES: found["output"][:, :0], **found}
