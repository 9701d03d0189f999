"""Implements four simple detectors from the literature: two that use views, and two that do not.

A view is a harmless variation of an image, such as a padded or compressed copy. The model runs once on the
image, and once on each view.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats
from toposentry.detectors.baselines.kernel import squared_distances_to
from toposentry.detectors.log_probabilities import leading_classes
from toposentry.detectors.protocol import ImageDetector, Scores, measure_embeddings, prediction_arrays
from toposentry.detectors.views import JPEG, PAD, View, check_views, draw_views, is_small, with_views
from toposentry.errors import ToposentryError
from toposentry.models import Model


class _LargestChange(ImageDetector):
    """Scores the largest change that any of the `views` makes to the model's output. It learns nothing.

    Without `views`, it uses the subclass's `default_views`, and also its `small_input_views` if the model's
    input is at most 64 pixels a side.
    """

    default_views: tuple[View, ...]
    small_input_views: tuple[View, ...] = ()

    def __init__(self, *, views: Sequence[View] | None = None) -> None:
        self._chosen_views = None if views is None else check_views(views)
        self._set_views(self.default_views)

    def prepare(self, model: Model, seed: int) -> None:
        self._set_views(self.default_views + self.small_input_views * is_small(model.preprocess.size))

    def _set_views(self, defaults: tuple[View, ...]) -> None:
        self.views = self._chosen_views or defaults
        self.passes = 1 + len(self.views)

    @abstractmethod
    def _changes(self, probabilities: Tensor, embeddings: Tensor) -> Tensor:
        """Return the (N, views) changes, from features of shape (N, 1 + views, ...)."""

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        own, views = model(pixels), model(draw_views(self.views, pixels, seeds))
        logits = with_views(own.logits, views.logits).double()
        embeddings = with_views(own.embedding, views.embedding).double()
        return {
            **prediction_arrays(model, logits[:, 0]),
            "predictions": model.rule.indices(logits).numpy(),
            "change": self._changes(model.rule.probabilities(logits), embeddings).amax(dim=1).numpy(),
        }

    def score(self, measured: Arrays) -> Scores:
        return Scores(
            attacked=measured["change"], reasons={"attacked": ["perturbed"] * len(measured["change"])}
        )

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {"views": list(map(asdict, self.views))}, {}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls(**settings)


class PaddingDrift(_LargestChange):
    """Scores the cosine distance by which the embedding moves when the image is padded."""

    default_views = (PAD,)

    def _changes(self, probabilities: Tensor, embeddings: Tensor) -> Tensor:
        return 1 - (embeddings[:, 1:] * embeddings[:, :1]).sum(dim=2)


class FeatureSqueezing(_LargestChange):
    """Scores the L1 distance by which the class probabilities move when the image is squeezed.

    Squeezing (Xu et al., 2018) means a JPEG compression and, for small inputs, a reduction to 2 bits as well.
    """

    default_views = (JPEG,)
    small_input_views = (View(bits=2),)

    def prepare(self, model: Model, seed: int) -> None:
        _require_labels(model, "squeezing")
        super().prepare(model, seed)

    def _changes(self, probabilities: Tensor, embeddings: Tensor) -> Tensor:
        return (probabilities[:, 1:] - probabilities[:, :1]).abs().sum(dim=2)


class NearestNeighbour(ImageDetector):
    """Scores the distance from the image's embedding to the nearest clean image's."""

    reference_every = 2

    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        return measure_embeddings(model, pixels)

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        self._reference: Floats = reference["embeddings"]
        self._distances_to = squared_distances_to(self._reference)
        return self

    def score(self, measured: Arrays) -> Scores:
        return Scores(altered=np.sqrt(self._distances_to(measured["embeddings"]).min(axis=1)))

    def state(self) -> tuple[dict[str, Any], Arrays]:
        return {}, {"embeddings": self._reference}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        return cls().fit(arrays)


class LowConfidence(ImageDetector):
    """Scores the log-odds against the predicted class. A lower top probability gives a higher score.

    For a multi-label model, it scores how close any label is to its threshold.
    """

    def prepare(self, model: Model, seed: int) -> None:
        _require_labels(model, "low-confidence")

    @torch.no_grad()
    def measure(self, model: Model, pixels: Tensor, seeds: Sequence[bytes]) -> Arrays:
        logits = model(pixels).logits.cpu()
        if model.recipe.task == "multi-label":
            doubt = -model.rule.margins(logits)
        else:
            logs = leading_classes(logits[:, None])[:, 0]
            doubt = logs[:, 1:].logsumexp(dim=1) - logs[:, 0]
        return {**prediction_arrays(model, logits), "doubt": doubt.numpy()}

    def score(self, measured: Arrays) -> Scores:
        return Scores(altered=measured["doubt"])


def _require_labels(model: Model, name: str) -> None:
    if not model.labels:
        raise ToposentryError(
            f"{name} needs class scores, and this model gives only an embedding; use default"
        )
