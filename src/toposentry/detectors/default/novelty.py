"""Takes evidence from hidden features that are unlike those of the clean images."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from toposentry.arrays import Floats
from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.models import Features, Model
from toposentry.stats.whitening import Whitening, held_out
from toposentry.topology import ReferenceCloud


class Novelty(Evidence):
    """Measures how much longer the clean images' minimum spanning tree gets when the image joins it.

    The points are an early layer's features, whitened by the clean images' covariance.
    """

    name = "novelty"
    stage = "first"
    altered_reason = "unfamiliar"

    def suits(self, model: Model) -> bool:
        return model.backend.has_hidden_layers

    def measure(self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]) -> Tensor:
        return features.hidden

    def fit(self, reference: Observations) -> Tensor:
        hidden = reference.measured[self.name]
        self.set_reference(hidden.numpy())
        scores = held_out(
            lambda rows, others: Novelty().set_reference(hidden[rows].numpy()).insert(hidden[others]).numpy(),
            len(hidden),
        )
        return torch.from_numpy(scores).arcsinh()

    def score(self, observed: Observations) -> Tensor:
        return self.insert(observed.measured[self.name]).arcsinh()

    def set_reference(self, features: Floats) -> Novelty:
        """Keep the clean images' (n, h) `features`, and learn to whiten them."""
        whitening = Whitening.fit(features)
        self.reference, self.axes, self.gains = features, whitening.axes, whitening.gains
        return self

    def insert(self, features: Floats | Tensor) -> Tensor:
        """Return the change in the tree's length for each row of `features`, with its gradient."""
        whiten, cloud = self._whitened
        points = whiten(features)
        insertion = cloud.insert(points.detach())
        return insertion.change + ((points - points.detach()) * insertion.gradient).sum(dim=1)

    @cached_property
    def _whitened(self) -> tuple[Whitening, ReferenceCloud]:
        whiten = Whitening(self.axes, self.gains)
        return whiten, ReferenceCloud(whiten(self.reference))
