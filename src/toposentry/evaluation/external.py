"""Images that were attacked elsewhere."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import adaptive_avg_pool2d, normalize

from toposentry.arrays import Array
from toposentry.attacks.folder import MANIFEST
from toposentry.errors import ToposentryError
from toposentry.evaluation.datasets import as_dataset
from toposentry.evaluation.plan import MIN_SET_SIZE
from toposentry.images import Images
from toposentry.images.convert import channels_first
from toposentry.models import Model

_GRID = 12
# Outlines this alike are of one picture. So are similar ones, if no value differs by more than the budget.
_SAME, _SIMILAR, _LARGEST_BUDGET = 0.98, 0.7, 64


@dataclass(frozen=True)
class ExternalAttacks:
    """uint8 N x H x W x C `pixels` at the model's size: the successes among `tried`."""

    pixels: Array
    tried: int


def read_attacked(title: str, images: Images, model: Model, downloads: Path) -> ExternalAttacks:
    """Of a folder that `attack` wrote, only the images that still fool the model."""
    successes, tried = _manifest(images)
    if tried:
        images = list(successes)
    found = (
        list(as_dataset(images, downloads).shuffled(model.preprocess.resize, 0))
        if successes or not tried
        else []
    )
    if successes:
        recorded, pixels = list(successes.values()), channels_first(np.stack([image for _, image in found]))
        with torch.no_grad():
            now = [model.labels[index] for index in model(pixels).logits.argmax(dim=1).tolist()]
        found = [(row, image) for (row, image), name in zip(found, now, strict=True) if name == recorded[row]]
        if 2 * len(found) < len(now):
            raise ToposentryError(
                f"{title} was made on another model, or with other labels: only {len(found)} of {len(now)} "
                "images have the predictions in its manifest; attack this model, or use --transfer"
            )
    if len(found) < MIN_SET_SIZE:
        raise ToposentryError(
            f"{title} has {len(found)} distinct attacked images; give at least {MIN_SET_SIZE}"
        )
    return ExternalAttacks(np.stack([image for _, image in found]), tried or len(found))


def _manifest(images: Images) -> tuple[dict[Path, str], int]:
    """The successes with their predictions, and the number tried. Nothing, unless `attack` wrote them."""
    if not isinstance(images, str | Path) or not (file := Path(images).expanduser() / MANIFEST).is_file():
        return {}, 0
    try:
        rows = json.loads(file.read_bytes())["images"]
        return {
            file.parent / Path(row["path"]).name: row["prediction"] for row in rows if row["success"]
        }, len(rows)
    except ValueError, KeyError, TypeError:
        return {}, 0


class Originals:
    """Recognises the clean images that `attacked` ones were made from, which must stay out of every split."""

    def __init__(self, attacked: Array) -> None:
        self._attacked = attacked
        self._outlines = torch.cat(
            [_outline(part) for part in np.array_split(attacked, len(attacked) // 256 + 1)]
        )

    def recognise(self, image: Array) -> bool:
        likeness, rows = (self._outlines @ _outline(image[None])[0]).topk(3)
        gaps = (
            np.abs(self._attacked[row].astype(np.int16) - image).max() for row in rows[likeness > _SIMILAR]
        )
        return bool(likeness[0] > _SAME) or any(gap <= _LARGEST_BUDGET for gap in gaps)


def _outline(images: Array) -> torch.Tensor:
    """Coarse enough that a perturbation averages out."""
    coarse = adaptive_avg_pool2d(channels_first(images).float(), _GRID)
    return normalize((coarse - coarse.mean((2, 3), keepdim=True)).flatten(1))
