"""Topological features: how a contrastive loss changes with each image's embedding (Vu et al., Eq. 6).

The loss compares the persistence diagrams of two point clouds. `rips_diagrams` defines those diagrams, their
bars and their degrees.
"""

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
    """Chooses the loss whose gradients `TopologicalFeatures` computes.

    Attributes:
        kind: `tp` for `total_persistence_loss`, or `mk` for `multiscale_kernel_loss`.
        order: The power to which `tp` raises each bar's length.
        sigma: The scale of the `mk` kernel. A larger value lets bars that differ more count as similar. The
            default is an eighth of the median squared edge length in the minimum spanning tree of the clean
            embeddings.
        max_dim: The highest homology degree: 0 for connected components, 1 for loops, and so on. The loss
            adds up all degrees from 0 to this one.

    Example:
        >>> Loss("mk", sigma=0.1)
        Loss(kind='mk', order=1.0, sigma=0.1, max_dim=0)
    """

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
    """Computes the topological features of image embeddings (Vu et al., Eq. 6).

    An image's embedding is added to the holdout, which is a fixed cloud of clean embeddings. A topological
    loss then compares that cloud with the text embeddings of the classes. The image's feature is the gradient
    of the loss with respect to its embedding.

    Args:
        holdout: The (n, d) embeddings of clean images. Results have their dtype and device.
        texts: The embeddings of the class prompts, one in each row.
        loss: The loss and its settings.

    Attributes:
        sigma: The scale that the `mk` loss uses.

    Example:
        >>> features = TopologicalFeatures(holdout=[[0, 0], [1, 0]], texts=[[0, 0], [0, 1]])
        >>> features.exact([[3, 0], [5, 0]]).tolist()
        [[1.0, 0.0], [1.0, 0.0]]
        >>> features.together([[3, 0], [5, 0]]).tolist()  # Moving the inner point changes nothing.
        [[0.0, 0.0], [1.0, 0.0]]
    """

    def __init__(self, holdout: Points, texts: Points, loss: Loss = Loss()) -> None:
        self.holdout, self.loss = as_cloud(holdout, "holdout").detach(), loss
        self._texts = rips_diagrams(as_cloud(texts, "texts").detach().to(self.holdout), max_dim=loss.max_dim)
        (self._bars,) = rips_diagrams(self.holdout)
        self.sigma = loss.sigma or median_sigma(self._bars)

    def exact(self, queries: Points) -> Tensor:
        """Compute each query's feature as if it alone joined the holdout. The loss must have `max_dim=0`.

        Args:
            queries: The (m, d) image embeddings.

        Returns:
            The (m, d) features. Each row depends on its own query alone.
        """
        if self.loss.max_dim:
            raise ToposentryError("exact features exist in degree 0 only; above it use together()")
        if self.loss.kind == "tp":
            order, inserted = self.loss.order, self._cloud.insert(queries, order=self.loss.order)
            gap = total_persistence(self._bars, order) - total_persistence(self._texts[0], order)
            return (gap + inserted.change).sign()[:, None] * inserted.gradient
        # The loss is a sum over bars, and only the bars of the query's own edges change when it moves.
        rows = as_queries(queries, self.holdout)
        owners, edges = self._cloud.new_edges(rows)
        deaths = torch.linalg.vector_norm(edges, dim=1)
        bars = torch.stack([torch.zeros_like(deaths), deaths], dim=1)
        slopes = torch.where(deaths > 0, kernel_terms(bars, self._texts[0], self.sigma)[1][:, 1] / deaths, 0)
        return torch.zeros_like(rows).index_add_(0, owners, slopes[:, None] * edges)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def together(self, queries: Points) -> Tensor:
        """Compute the features with all queries joining the holdout at once. This works in any degree.

        Each feature then depends on the other queries. To compare two samples with a permutation test, pass
        both in one call, or the test's p-value is not exact. Vu et al. pass each sample separately.

        Args:
            queries: The (m, d) image embeddings.

        Returns:
            The (m, d) features.
        """
        rows = as_queries(queries, self.holdout).clone().requires_grad_()
        diagrams = rips_diagrams(torch.cat([rows, self.holdout]), max_dim=self.loss.max_dim)
        return torch.autograd.grad(self.value(diagrams), rows)[0]

    def value(self, diagrams: Sequence[Tensor]) -> Tensor:
        """Return the loss between a cloud and the text embeddings, as a scalar.

        Args:
            diagrams: The cloud's diagrams from `rips_diagrams`, up to the loss's `max_dim`.
        """
        if self.loss.kind == "tp":
            return persistence_gap(diagrams, self._texts, self.loss.order)
        return kernel_sum(diagrams, self._texts, self.sigma)

    @cached_property
    def _cloud(self) -> ReferenceCloud:
        return ReferenceCloud(self.holdout)
