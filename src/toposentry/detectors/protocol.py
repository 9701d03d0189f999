"""What a sentry asks of a detector, which scores single images or tests whole batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self, runtime_checkable

from torch import Tensor

from toposentry.arrays import Array, Floats
from toposentry.models import Model
from toposentry.stats import TwoSampleTest

Arrays = Mapping[str, Array]


@dataclass(frozen=True)
class Scores:
    """A number an image for each verdict, and the `evidence` behind them. Higher is more suspicious."""

    attacked: Floats
    altered: Floats
    evidence: Mapping[str, Floats]


class _Common(Protocol):
    """Model passes happen in `measure` alone, so that measurements can be cached, split and fitted again."""

    @property
    def passes(self) -> int:
        """Model passes an image."""

    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        """Arrays with a row for each of the (N, C, H, W) `pixels`, which have the model's size.

        `predictions` (N, passes) is required, with the image's own class first. Anything random comes from
        the image's entry in `seeds`.
        """

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """JSON settings and arrays that decide all that the fitted detector does."""

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self: ...


class ImageDetector(_Common, Protocol):
    def fit(self, reference: Arrays) -> Self:
        """Learn from the measurements of clean images."""

    def score(self, measured: Arrays) -> Scores: ...

    def cloud(self, measured: Arrays) -> Floats:
        """(N, points, d): for each image its own point, then those it was compared with."""


@runtime_checkable
class BatchDetector(_Common, Protocol):
    """A two-sample test. It can use up to `holdout_size` clean images, and pool up to `most_images`."""

    keeps_pixels: bool
    holdout_size: int
    most_images: int

    def check_model(self, model: Model) -> None:
        """Refuse a model that lacks what the detector needs."""

    def anchor(self, holdout: Arrays, class_vectors: Floats | None) -> Self:
        """Take the measurements of clean images that will be in neither sample."""

    def describe(self, measured: Arrays) -> Arrays:
        """What `train` and `test` read, with `embeddings` among it. Each row depends on its image alone."""

    def train(self, clean: Arrays, attacked: Arrays, seed: int) -> Self:
        """Tune the test on as many clean as attacked images, none of which is tested later."""

    def test(self, reference: Arrays, batch: Arrays, *, permutations: int, seed: int) -> TwoSampleTest:
        """Both samples are in random order."""


Detector = ImageDetector | BatchDetector
