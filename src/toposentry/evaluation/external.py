"""Reads images that were attacked elsewhere, and recognises the clean images that they were made from."""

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

_THUMBNAIL_SIDE = 12
# Two images count as the same picture if the cosine similarity of their thumbnails is above _SAME. A
# similarity above _SIMILAR is enough if no uint8 value differs by more than _LARGEST_BUDGET.
_SAME, _SIMILAR, _LARGEST_BUDGET = 0.98, 0.7, 64


@dataclass(frozen=True)
class ExternalAttacks:
    """The successes among `tried` attacks, as uint8 (N, H, W, C) `pixels` at the model's input size."""

    pixels: Array
    tried: int


def read_attacked(title: str, images: Images, model: Model, downloads: Path) -> ExternalAttacks:
    """Read attacked images. From a folder that `attack` wrote, keep only those that still fool the model."""
    successes, tried = _manifest(images)
    found = []
    if successes or not tried:
        dataset = as_dataset(list(successes) or images, downloads)
        found = list(dataset.shuffled(model.preprocess.resize, 0))
    if successes:
        recorded, pixels = list(successes.values()), channels_first(np.stack([image for _, image in found]))
        with torch.no_grad():
            now = model.rule.names(model(pixels).logits)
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
    """Return the prediction for each successful file, and the number of images tried.

    Both are empty unless `images` is a folder that `attack` wrote.
    """
    if not isinstance(images, str | Path) or not (file := Path(images).expanduser() / MANIFEST).is_file():
        return {}, 0
    try:
        rows = json.loads(file.read_bytes())["images"]
        successes = (row for row in rows if row["success"])
        return {file.parent / Path(row["path"]).name: row["prediction"] for row in successes}, len(rows)
    except ValueError, KeyError, TypeError:
        return {}, 0


class Originals:
    """Recognises the clean images that the uint8 (N, H, W, C) `attacked` images were made from.

    An evaluation drops those originals from its clean data set. Otherwise a detector could be fitted on an
    image and then tested on an attacked copy of it, which would bias the results.
    """

    def __init__(self, attacked: Array) -> None:
        self._attacked = attacked
        batches = np.array_split(attacked, len(attacked) // 256 + 1)
        self._thumbnails = torch.cat([_thumbnails(batch) for batch in batches])

    def recognise(self, image: Array) -> bool:
        """Return whether one of the attacked images was probably made from this uint8 (H, W, C) image."""
        similarity, rows = (self._thumbnails @ _thumbnails(image[None])[0]).topk(3)
        similar = (self._attacked[row].astype(np.int16) for row in rows[similarity > _SIMILAR])
        gaps = (np.abs(attacked - image).max() for attacked in similar)
        return bool(similarity[0] > _SAME) or any(gap <= _LARGEST_BUDGET for gap in gaps)


def _thumbnails(images: Array) -> torch.Tensor:
    """Return a centred unit vector per image, from a thumbnail so coarse that a perturbation averages out."""
    coarse = adaptive_avg_pool2d(channels_first(images).float(), _THUMBNAIL_SIDE)
    return normalize((coarse - coarse.mean((2, 3), keepdim=True)).flatten(1))
