"""The published defences that `everyday.py` compares with, and other ways to find a pasted region."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import numpy as np
import torch
from scipy.cluster.hierarchy import linkage
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from tiny import sized
from toposentry import Model
from toposentry.detectors import make_detector
from toposentry.detectors.default.pasted_region import PastedRegion
from toposentry.detectors.regions import best_boxes, edge_map, hidden, inside, suspicion_map
from toposentry.evaluation.scoring import measure_group
from toposentry.evaluation.study import ImageSet, Study
from toposentry.images.convert import channels_first
from toposentry.models.backends.tokens import MAP_SIDE, token_grid
from toposentry.stats.intervals import Estimate, share

CLEAN, ATTACKED = sized((100, 32), (20, 4))
# Nine overlapping masks, one of which covers any patch of up to 5% of the image.
MASKS = torch.tensor([(top, left, top + 14, left + 14) for top, left in product((0, 7, 14), repeat=2)])


@dataclass(eq=False)
class Rivals:
    """Each rival flags the images that score above 95% of some clean ones."""

    study: Study

    def __post_init__(self) -> None:
        self._threshold = cache(lambda score: np.quantile(score(self.study.pool["pixels"][:CLEAN]), 0.95))

    def caught(self, images: ImageSet, is_local: bool) -> Estimate:
        score = self._masking if is_local else self._squeezing
        return share(score(images.changed["pixels"][:: -(-images.size // ATTACKED)]) > self._threshold(score))

    @torch.no_grad()
    def _masking(self, images: np.ndarray) -> np.ndarray:
        """The first round of PatchCleanser (Xiang et al., 2022): another class's best lead under a mask."""
        model, pixels = self.study.cached_model, channels_first(images)
        own, leads = model(pixels).logits.argmax(dim=1, keepdim=True), []
        for mask in MASKS:
            logits = model(hidden(pixels, mask.expand(len(pixels), -1))).logits
            leads.append(logits.scatter(1, own, -torch.inf).amax(dim=1) - logits.gather(1, own)[:, 0])
        return torch.stack(leads).amax(dim=0).numpy()

    def _squeezing(self, images: np.ndarray) -> np.ndarray:
        """Feature squeezing (Xu et al., 2018)."""
        (detector := make_detector("squeezing", {})).prepare(self.study.model, 0)
        return detector.score(measure_group(self.study, detector, {"pixels": images})).main


def is_on_target(boxes: Tensor, images: ImageSet) -> np.ndarray:
    """Return whether each box covers at least half of the pixels that the attack changed."""
    is_changed = torch.from_numpy(images.originals["pixels"] != images.changed["pixels"]).any(dim=3)
    covered = (inside(boxes, *is_changed.shape[1:]) & is_changed).sum(dim=(1, 2))
    return (2 * covered >= is_changed.sum(dim=(1, 2))).numpy()


def lifetimes(grid: Tensor) -> Tensor:
    """Map the scale up to which each token lies in a small component of the tokens' Rips filtration."""
    maps = []
    for tokens in normalize(grid.flatten(2).mT, dim=2).numpy():
        members, deaths = [[index] for index in range(len(tokens))], np.zeros(len(tokens), np.float32)
        for first, second, scale, _ in linkage(tokens, "single"):
            members.append(members[int(first)] + members[int(second)])
            for component in (members[int(first)], members[int(second)]):
                deaths[component] = scale if len(component) <= len(tokens) / 5 else deaths[component]
        maps.append(torch.from_numpy(deaths).view(1, *grid.shape[2:]))
    return interpolate(torch.stack(maps), MAP_SIDE, mode="nearest-exact").flatten(1)


@torch.no_grad()
def boxes_by_method(model: Model, images: ImageSet) -> dict[str, Tensor]:
    pixels, layer, size = (
        channels_first(images.changed["pixels"]),
        model.recipe.layers.tokens,
        model.preprocess.size,
    )
    features = model(
        pixels, [layer], lambda tokens: lifetimes(token_grid(tokens, tokens.ndim == 4, size).float())
    )
    edges, distances = edge_map(pixels), features.token_distances
    maps = {
        "Edges and token distances (the default)": suspicion_map(edges, distances),
        "Edges and the lifetimes of token components": suspicion_map(edges, features.taps[0]),
        "Token distances alone": suspicion_map(torch.ones_like(edges), distances),
        "Edges alone": suspicion_map(edges, None),
    }
    (blind := PastedRegion()).passes = 3
    guessed = blind.measure(model, pixels, replace(features, token_distances=None), [])[:, 2:] * MAP_SIDE
    boxes = {name: best_boxes(values, 1)[:, 0] for name, values in maps.items()}
    return boxes | {"Edges, and hiding three boxes in turn (without tokens)": guessed}
