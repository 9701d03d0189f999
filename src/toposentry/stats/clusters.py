"""The cluster model of Vu et al.: softmax outputs as Dirichlet points around the vertices of a simplex."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import brentq
from scipy.special import digamma, polygamma

from toposentry.arrays import Floats
from toposentry.errors import ToposentryError
from toposentry.topology.distances import Points, as_cloud, to_numpy
from toposentry.topology.losses import total_persistence
from toposentry.topology.rips import rips_diagrams


@dataclass(frozen=True)
class ClusterModel:
    """A cluster at each vertex of a simplex of `dimension` K, with `large` there and `small` elsewhere.

    `ratio` is K + large / small, so a cluster's centre has 1 / ratio of each other vertex.
    """

    small: float
    ratio: float
    dimension: int = 10

    def __post_init__(self) -> None:
        if not (0 < self.small < math.inf and 1 <= self.dimension < self.ratio < math.inf):
            raise ToposentryError(
                f"cannot use {self}; give a positive small, and a ratio above the dimension"
            )

    @property
    def large(self) -> float:
        return (self.ratio - self.dimension) * self.small

    def sample(self, count: int, *, seed: int = 0) -> Floats:
        """(count, K + 1) barycentric coordinates. Row i belongs to the cluster of vertex i mod (K + 1)."""
        vertices, random = self.dimension + 1, np.random.default_rng(seed)
        points = np.empty((count, vertices))
        for vertex in range(vertices):
            weights = np.where(np.arange(vertices) == vertex, self.large, self.small)
            points[vertex::vertices] = random.dirichlet(weights, len(points[vertex::vertices]))
        return points

    def tree_lengths(self, count: int, *, draws: int = 10, seed: int = 0) -> Floats:
        """The degree-0 total persistence of each of `draws` samples of `count` points."""
        seeds = np.random.SeedSequence(seed).generate_state(draws).tolist()
        diagrams = (rips_diagrams(self.sample(count, seed=each))[0] for each in seeds)
        return np.array([float(total_persistence(bars, 1)) for bars in diagrams])


def fit_dirichlet(probabilities: Points) -> Floats:
    """The (K,) parameters of greatest likelihood for (n, K) positive rows that add up to 1.

    They solve digamma(a_k) = digamma(sum a) + mean log p_k, which is one equation in the sum.
    """
    rows = to_numpy(as_cloud(probabilities, "probabilities").cpu().double())
    if not (rows > 0).all() or not np.allclose(rows.sum(axis=1), 1, atol=1e-3):
        raise ToposentryError("give rows of positive numbers that add up to 1, such as a softmax in float64")
    mean_logs = np.log(rows / rows.sum(axis=1, keepdims=True)).mean(axis=0) if len(rows) > 1 else np.zeros(1)

    def parameters(log_total: float) -> Floats:
        return _inverse_digamma(digamma(math.exp(log_total)) + mean_logs)

    def excess(log_total: float) -> float:
        return math.log(parameters(log_total).sum()) - log_total

    if not excess(-12) > 0 > excess(22):
        raise ToposentryError("the rows are too alike for a Dirichlet fit; give several that differ")
    return parameters(brentq(excess, -12, 22))


def dirichlet_variances(parameters: ArrayLike) -> Floats:
    """m (1 - m) / (total + 1) for each coordinate, m being its mean."""
    total = np.sum(np.asarray(parameters))
    means = np.asarray(parameters) / total
    variances: Floats = means * (1 - means) / (total + 1)
    return variances


def _inverse_digamma(values: Floats) -> Floats:
    # Newton's method from the two asymptotes, which cross near -2.22.
    roots: Floats = np.where(
        values >= -2.22, np.exp(values) + 0.5, -1 / np.minimum(values + np.euler_gamma, -1)
    )
    for _ in range(6):
        roots -= (digamma(roots) - values) / polygamma(1, roots)
    return roots
