"""What a sentry asks of a detector that scores single images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from torch import Tensor

from toposentry.arrays import Array, Floats
from toposentry.models import Model

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Scores:
    """A number an image for each verdict, and the `evidence` behind them. Higher is more suspicious."""

    attacked: Floats
    altered: Floats
    evidence: Mapping[str, Floats]


class ImageDetector(Protocol):
    """Model passes happen in `measure` alone, so that measurements can be cached, split and fitted again."""

    def __init__(self) -> None: ...

    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        """Arrays with a row for each of the (N, C, H, W) `pixels`, which have the model's size.

        `predictions` (N, passes) is required, with the image's own class first. Anything random comes from
        the image's entry in `seeds`.
        """

    def fit(self, reference: Arrays) -> Self:
        """Learn from the measurements of clean images."""

    def score(self, measured: Arrays) -> Scores: ...

    def cloud(self, measured: Arrays) -> Floats:
        """(N, points, d): for each image its own point, then those it was compared with."""

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """JSON settings and arrays that decide all that the fitted detector does."""

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self: ...
