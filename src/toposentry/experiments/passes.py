"""A model that keeps its features on disk, so that a pass happens once for all detectors and runs."""

import hashlib
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toposentry.images.convert import to_unit_range
from toposentry.models import Features, Model
from toposentry.models.layers import summarise

_BASE = ("logits", "embedding", "hidden")


class RememberingModel(Model):
    """`model`, known to the database at `path` by `identity`. Passes that need a gradient run as usual."""

    def __init__(self, model: Model, identity: object, path: Path) -> None:
        super().__init__(model.network, model.recipe, model.class_vectors)
        self._model, self._path = model, path
        self._identity = repr((identity, model.recipe.layers)).encode()

    def __call__(
        self, pixels: Tensor, taps: Sequence[str] = (), read: Callable[[Tensor], Tensor] = summarise
    ) -> Features:
        if pixels.requires_grad or read is not summarise:
            return self._model(pixels, taps, read)
        return self._recall(pixels, "", taps, partial(self._model, taps=taps))

    def rough(self, pixels: Tensor, corner: float = 1.0) -> Features:
        if corner == 1 and not self.recipe.int8_views:
            # The whole pass serves other detectors too. Its views must join those of a cheaper pass.
            whole = self(pixels)
            return replace(whole, hidden=whole.hidden[:, :0])
        run = partial(self._model.rough, corner=corner)
        kind = f"rough {corner} {self.recipe.int8_views} "
        return run(pixels) if pixels.requires_grad else self._recall(pixels, kind, (), run)

    def _recall(
        self, pixels: Tensor, kind: str, taps: Sequence[str], run: Callable[[Tensor], Features]
    ) -> Features:
        parts = [kind + part for part in (*_BASE, *(f"tap {name}" for name in taps))]
        keys = [[digest + part.encode() for part in parts] for digest in map(self._digest, pixels)]
        with closing(sqlite3.connect(self._path, timeout=600)) as database, database, torch.no_grad():
            database.execute("CREATE TABLE IF NOT EXISTS features (key BLOB PRIMARY KEY, value BLOB)")
            query = "SELECT value FROM features WHERE key = ?"
            rows = [[database.execute(query, [key]).fetchone() for key in image] for image in keys]
            if missing := [number for number, row in enumerate(rows) if None in row]:
                found = run(pixels[missing])
                tensors = [
                    part.cpu().numpy() for part in (*(getattr(found, name) for name in _BASE), *found.taps)
                ]
                for place, number in enumerate(missing):
                    rows[number] = [(part[place].tobytes(),) for part in tensors]
                    pairs = [(key, value) for key, (value,) in zip(keys[number], rows[number], strict=True)]
                    database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?)", pairs)
        logits, embedding, hidden, *tapped = (
            torch.from_numpy(np.stack([np.frombuffer(value, np.float32) for (value,) in column])).to(
                self.device
            )
            for column in zip(*rows, strict=True)
        )
        return Features(logits, embedding, hidden, tuple(tapped))

    def _digest(self, image: Tensor) -> bytes:
        digest = hashlib.sha256(self._identity + repr(tuple(image.shape)).encode())
        digest.update(to_unit_range(image).contiguous().cpu().numpy().data)
        return digest.digest()
