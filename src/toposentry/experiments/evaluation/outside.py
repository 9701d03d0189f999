"""Images that were attacked elsewhere."""

import json
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, normalize

from toposentry.arrays import Array
from toposentry.attacks.folder import MANIFEST
from toposentry.errors import ToposentryError
from toposentry.experiments.datasets import as_dataset
from toposentry.experiments.plan import FEWEST_IN_CELL
from toposentry.images import Images
from toposentry.images.convert import channels_first
from toposentry.models import Model

_GRID = 12
_SAME_PICTURE = 0.98


def read_attacked(title: str, images: Images, model: Model, downloads: Path) -> Array:
    """uint8 N x H x W x C at the model's size. Of a folder that `attack` wrote, only the successes."""
    if isinstance(images, str | Path) and (manifest := Path(images).expanduser() / MANIFEST).is_file():
        try:
            rows = json.loads(manifest.read_bytes())["images"]
            images = [manifest.parent / Path(row["path"]).name for row in rows if row["success"]]
        except (ValueError, KeyError, TypeError):
            pass  # Another program's manifest, which says nothing of success.
    found = (
        []
        if isinstance(images, list) and not images
        else [pixels for _, pixels in as_dataset(images, downloads).shuffled(model.preprocess.resize, 0)]
    )
    if len(found) < FEWEST_IN_CELL:
        raise ToposentryError(
            f"{title} has {len(found)} distinct attacked images; give at least {FEWEST_IN_CELL}"
        )
    return np.stack(found)


class Originals:
    """Recognises the clean images that `attacked` ones were made from, which must stay out of every split."""

    def __init__(self, attacked: Array) -> None:
        self._outlines = torch.cat(
            [_outline(part) for part in np.array_split(attacked, len(attacked) // 256 + 1)]
        )

    def recognise(self, image: Array) -> bool:
        return bool((self._outlines @ _outline(image[None])[0]).max() > _SAME_PICTURE)


def _outline(images: Array) -> torch.Tensor:
    """Coarse enough that a perturbation averages out."""
    coarse = adaptive_avg_pool2d(channels_first(images).float(), _GRID)
    return normalize((coarse - coarse.mean((2, 3), keepdim=True)).flatten(1))
