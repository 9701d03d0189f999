"""Four simple detectors from the literature, which the default is measured against."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats
from toposentry.detectors.baselines.kernel import euclidean
from toposentry.detectors.log_probabilities import leading_classes
from toposentry.detectors.protocol import ImageDetector, Scores, embedded, predicted
from toposentry.detectors.views import JPEG, PAD, View, check_views, draw_views, is_small, with_views
from toposentry.models import Model


class _LargestChange(ImageDetector):
    """The most that any of the `views` changes the model's answer. There is nothing to learn."""

    usual: tuple[View, ...]
    for_small_images: tuple[View, ...] = ()

    def __init__(self, *, views: Sequence[View] | None = None) -> None:
        self._chosen = None if views is None else check_views(views)
        self._use(self.usual)

    def prepare(self, model: Model, seed: int) -> None:
        self._use(self.usual + self.for_small_images * is_small(model.preprocess.size))

    def _use(self, usual: tuple[View, ...]) -> None:
        self.views = self._chosen or usual
        self.passes = 1 + len(self.views)

    @abstractmethod
    def _changes(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        """(n, views), from (n, passes, ...) features."""

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        own, views = model(pixels), model(draw_views(self.views, pixels, seeds))
        logits = with_views(own.logits, views.logits).double()
        embeddings = with_views(own.embedding, views.embedding).double()
        return {
            **predicted(logits[:, 0]),
            "predictions": logits.argmax(dim=2).numpy(),
            "change": self._changes(logits, embeddings).amax(dim=1).numpy(),
        }

    def score(self, measured: Arrays) -> Scores:
        return Scores(attacked=measured["change"])

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {"views": list(map(asdict, self.views))}, {}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**settings)


class PaddingDrift(_LargestChange):
    """The cosine distance that the embedding moves when the image is padded."""

    usual = (PAD,)

    def _changes(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        return 1 - (embeddings[:, 1:] * embeddings[:, :1]).sum(dim=2)


class FeatureSqueezing(_LargestChange):
    """The L1 distance that the probabilities move when the image is squeezed (Xu et al., 2018)."""

    usual = (JPEG,)
    for_small_images = (View(bits=2),)

    def _changes(self, logits: Tensor, embeddings: Tensor) -> Tensor:
        chances = logits.softmax(dim=2)
        return (chances[:, 1:] - chances[:, :1]).abs().sum(dim=2)


class NearestNeighbour(ImageDetector):
    """The distance from the embedding to the nearest clean image's."""

    reference_every = 2

    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        return embedded(model, pixels)

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        self._reference: Floats = reference["embeddings"]
        self._distances_to = euclidean(self._reference)
        return self

    def score(self, measured: Arrays) -> Scores:
        return Scores(altered=np.sqrt(self._distances_to(measured["embeddings"]).min(axis=1)))

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {"embeddings": self._reference}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls().fit(arrays)


class LowConfidence(ImageDetector):
    """The log-odds against the predicted class, which ranks as the largest probability does."""

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        logits = model(pixels).logits.cpu()
        logs = leading_classes(logits[:, None])[:, 0]
        return {**predicted(logits), "doubt": (logs[:, 1:].logsumexp(dim=1) - logs[:, 0]).numpy()}

    def score(self, measured: Arrays) -> Scores:
        return Scores(altered=measured["doubt"])
