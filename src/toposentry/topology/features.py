"""Topological features: how a contrastive loss changes with each image's embedding (Vu et al., Eq. 6)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from toposentry.errors import ToposentryError, check_positive
from toposentry.topology.cycles import max_points
from toposentry.topology.distances import Points, as_cloud, as_queries
from toposentry.topology.insertion import ReferenceCloud
from toposentry.topology.losses import kernel_sum, persistence_gap, total_persistence
from toposentry.topology.multiscale import kernel_terms, median_sigma
from toposentry.topology.rips import rips_diagrams


@dataclass(frozen=True)
class Loss:
    """`tp` is total persistence, of an `order`. `mk` is the multi-scale kernel, at the scale `sigma`."""

    kind: Literal["tp", "mk"] = "tp"
    order: float = 1.0
    sigma: float | None = None
    max_dim: int = 0

    def __post_init__(self) -> None:
        if self.kind not in ("tp", "mk"):
            raise ToposentryError(f"unknown loss '{self.kind}'; choose tp or mk")
        check_positive("order", self.order)
        max_points(self.max_dim)
        if self.sigma is not None:
            check_positive("sigma", self.sigma)


class TopologicalFeatures:
    """Gradients of the loss between `texts` and image embeddings that have joined a `holdout` of clean ones.

    Without a `sigma` in the loss, 8 sigma is the holdout's median squared death.
    """

    def __init__(self, holdout: Points, texts: Points, loss: Loss = Loss()) -> None:
        self.holdout, self.loss = as_cloud(holdout, "holdout").detach(), loss
        self._texts = rips_diagrams(as_cloud(texts, "texts").detach().to(self.holdout), max_dim=loss.max_dim)
        (self._bars,) = rips_diagrams(self.holdout)
        self.sigma = loss.sigma or median_sigma(self._bars)

    def exact(self, queries: Points) -> Tensor:
        """(m, d) features in degree 0, each row of `queries` joining the holdout alone."""
        if self.loss.max_dim:
            raise ToposentryError("exact features exist in degree 0 only; above it use together()")
        if self.loss.kind == "tp":
            order, inserted = self.loss.order, self._cloud.insert(queries, order=self.loss.order)
            gap = total_persistence(self._bars, order) - total_persistence(self._texts[0], order)
            return (gap + inserted.change).sign()[:, None] * inserted.gradient
        # The loss is a sum over bars, and only those of the edges at the query move with it.
        rows = as_queries(queries, self.holdout)
        owners, edges = self._cloud.new_edges(rows)
        deaths = torch.linalg.vector_norm(edges, dim=1)
        bars = torch.stack([torch.zeros_like(deaths), deaths], dim=1)
        slopes = torch.where(deaths > 0, kernel_terms(bars, self._texts[0], self.sigma)[1][:, 1] / deaths, 0)
        return torch.zeros_like(rows).index_add_(0, owners, slopes[:, None] * edges)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def together(self, queries: Points) -> Tensor:
        """(m, d) features from one filtration of all the `queries` with the holdout, in any degree.

        Each row then depends on the others. For a permutation test to be exact, give both samples at once;
        the paper gives each apart.
        """
        rows = as_queries(queries, self.holdout).clone().requires_grad_()
        diagrams = rips_diagrams(torch.cat([rows, self.holdout]), max_dim=self.loss.max_dim)
        return torch.autograd.grad(self.value(diagrams), rows)[0]

    def value(self, diagrams: Sequence[Tensor]) -> Tensor:
        """The loss between a cloud's `diagrams` and the texts'."""
        if self.loss.kind == "tp":
            return persistence_gap(diagrams, self._texts, self.loss.order)
        return kernel_sum(diagrams, self._texts, self.sigma)

    @cached_property
    def _cloud(self) -> ReferenceCloud:
        return ReferenceCloud(self.holdout)
