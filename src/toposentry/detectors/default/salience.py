"""Opens the gate for an image with a small region that stands out, as a sticker does.

A patch may be trained to fool the second model too. Only hiding the region reveals it then, and that takes a
pass of its own.
"""

from collections.abc import Sequence

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.regions import best_boxes, edge_map, inside, suspicion_map
from toposentry.models import Features, Model
from toposentry.models.backends.tokens import MAP_SIDE

_FLOOR = 1e-4


class Salience(Evidence):
    """Measures how much the most suspicious small region stands out, on a log scale."""

    name = "salience"
    stage = "first"

    def measure(self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]) -> Tensor:
        maps = suspicion_map(edge_map(pixels), features.token_distances)
        is_inside = inside(best_boxes(maps.detach(), 1)[:, 0], MAP_SIDE, MAP_SIDE)
        return ((maps * is_inside).sum(dim=(1, 2)) / is_inside.sum(dim=(1, 2)) + _FLOOR).log()

    def score(self, observed: Observations) -> Tensor:
        return observed.measured[self.name]
