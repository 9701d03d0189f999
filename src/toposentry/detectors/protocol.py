"""What a sentry asks of a detector, which scores single images or tests whole batches."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Arrays, Floats
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.stats import TwoSampleTest


@dataclass(frozen=True)
class Scores:
    """A number an image for one verdict or both, and the `evidence` behind them. Higher is more suspicious.

    A detector that cannot tell an attack from a harmless change gives `altered` alone. `clouds` is for the
    report: (N, points, d), for each image its own point and then those it was compared with.
    """

    attacked: Floats | None = None
    altered: Floats | None = None
    evidence: Mapping[str, Floats] = field(default_factory=dict)
    clouds: Floats | None = None

    @property
    def main(self) -> Floats:
        """The score for `attacked` if there is one."""
        if (scores := self.altered if self.attacked is None else self.attacked) is None:
            raise ToposentryError("the detector gave no scores; set attacked, altered or both")
        return scores

    def both(self) -> Floats:
        """(2, N), with zeros for a verdict that is never given."""
        kinds = self.attacked, self.altered
        return np.array([np.zeros(len(self.main)) if scores is None else scores for scores in kinds], float)


class _Common(Protocol):
    """Model passes happen in `measure` alone, so that measurements can be cached, split and fitted again.

    `passes` counts them for an image. With `keeps_pixels`, reference images can be read from the state.
    """

    passes: int = 1
    keeps_pixels: bool = False

    @abstractmethod
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        """Arrays with a row for each of the (N, C, H, W) `pixels`, which have the model's size.

        `predictions` (N, passes) is required, with the image's own class first. Anything random comes from
        the image's entry in `seeds`.
        """

    def state(self) -> tuple[dict[str, Any], Arrays]:
        """JSON settings and arrays that decide all that the fitted detector does. Only saving needs them."""
        return {}, {}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**settings)


class ImageDetector(_Common, Protocol):
    """Subclass this, and write `measure` and `score`.

    One in `reference_every` clean images goes to `fit`, up to `most_reference`, and the rest calibrate.

    Set `has_light_tail` only if you have measured that the clean scores for `attacked` thin out about
    exponentially. The size of a score then counts as well as its rank, and `fit` sets far outliers aside.
    `reading_margins` is taken off the two scores of each reading of an image but its usual one.
    """

    reference_every: int = 5
    most_reference: int = 2_000
    is_trainable: bool = False
    has_light_tail: bool = False
    reading_margins: tuple[float, float] = (0.0, 0.0)

    def prepare(self, model: Model, seed: int) -> None:
        """Choose what depends on the model alone, before any `measure`."""
        return

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        """Learn from the measurements of clean images and, if `is_trainable`, of attacked ones."""
        return self

    @abstractmethod
    def score(self, measured: Arrays) -> Scores: ...


@runtime_checkable
class BatchDetector(_Common, Protocol):
    """A two-sample test. It can use up to `holdout_size` clean images, and pool up to `most_images`."""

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


def checked_scores(detector: ImageDetector, measured: Arrays) -> Scores:
    """`detector.score`, for a detector that may be the user's own."""
    scores, shape = detector.score(measured), (len(measured["predictions"]),)
    kinds = [scores.attacked, scores.altered] if isinstance(scores, Scores) else [np.nan]
    if any(kind is not None and (np.shape(kind) != shape or np.isnan(kind).any()) for kind in kinds):
        raise ToposentryError(
            f"{type(detector).__name__}.score must return Scores with one number an image, and no NaN"
        )
    return scores


def predicted(logits: Tensor) -> dict[str, Array]:
    """The `predictions` of one pass, and their logit, whose NaN keeps an image from being scored."""
    best = logits.max(dim=1, keepdim=True)
    return {"predictions": best.indices.cpu().numpy(), "confidence": best.values[:, 0].cpu().numpy()}


@torch.no_grad()
def embedded(model: Model, pixels: Tensor) -> Arrays:
    """What is `predicted` in one pass, and the `embeddings`."""
    features = model(pixels)
    return {**predicted(features.logits), "embeddings": features.embedding.cpu().numpy()}
