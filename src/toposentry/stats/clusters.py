"""Models softmax outputs as Dirichlet clusters on a simplex.

The model is from Vu et al., *Topological Signatures of Adversaries in Multimodal Alignments*.
"""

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
    """Models softmax outputs as one Dirichlet cluster at each vertex of the standard K-simplex.

    A cluster's Dirichlet parameter is `large` at its own vertex and `small` at the K others. All clusters
    have the same size. The model is from Vu et al., *Topological Signatures of Adversaries in Multimodal
    Alignments*.

    Attributes:
        small: The Dirichlet parameter of the other vertices. A lower value spreads each cluster more widely.
        ratio: K + large / small, which must be above K. The mean of a cluster is 1 / ratio at each of the
            other vertices, so a higher value moves the cluster towards its own vertex.
        dimension: K, which is one less than the number of classes.

    Example:
        >>> model = ClusterModel(small=0.5, ratio=20, dimension=2)
        >>> model.large
        9.0
        >>> model.sample(6).argmax(axis=1).tolist()
        [0, 1, 2, 0, 1, 2]
        >>> model.tree_lengths(30, draws=4).shape
        (4,)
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
        """The Dirichlet parameter of a cluster's own vertex, which is (ratio - K) * small."""
        return (self.ratio - self.dimension) * self.small

    def sample(self, count: int, *, seed: int = 0) -> Floats:
        """Sample points at random, from each cluster in turn.

        Args:
            count: The number of points.
            seed: The random seed.

        Returns:
            A (count, K + 1) array whose rows add up to 1. Row i is from the cluster of vertex i mod (K + 1).
        """
        vertices, random = self.dimension + 1, np.random.default_rng(seed)
        points = np.empty((count, vertices))
        for vertex in range(vertices):
            weights = np.where(np.arange(vertices) == vertex, self.large, self.small)
            points[vertex::vertices] = random.dirichlet(weights, len(points[vertex::vertices]))
        return points

    def tree_lengths(self, count: int, *, draws: int = 10, seed: int = 0) -> Floats:
        """Generate several random samples, and compute the total length of each one's minimum spanning tree.

        Args:
            count: The number of points in each sample.
            draws: The number of samples.
            seed: The random seed.

        Returns:
            The (draws,) lengths. Each is also the sample's total persistence of order 1 in degree 0: the sum
            of the distances at which its clusters merge.
        """
        seeds = np.random.SeedSequence(seed).generate_state(draws).tolist()
        diagrams = (rips_diagrams(self.sample(count, seed=each))[0] for each in seeds)
        return np.array([float(total_persistence(bars, 1)) for bars in diagrams])


def fit_dirichlet(probabilities: Points) -> Floats:
    """Fit a Dirichlet distribution by maximum likelihood.

    The parameters a solve `digamma(a_k) = digamma(sum(a)) + mean(log(p_k))` for every class k. Given sum(a),
    that fixes each a_k, so the fit searches for the sum alone.

    Args:
        probabilities: An (n, K) array of positive rows that add up to 1, such as a softmax in float64.

    Returns:
        The (K,) parameters.

    Raises:
        ToposentryError: If the rows are not probabilities, or are too alike to fit.

    Example:
        >>> rows = np.random.default_rng(0).dirichlet([2, 5, 1], size=5000)
        >>> fit_dirichlet(rows).round().tolist()
        [2.0, 5.0, 1.0]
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
    """Compute the variance of each coordinate of a Dirichlet distribution.

    The variance is `m * (1 - m) / (total + 1)`, where `total` is the sum of the parameters and `m = parameter
    / total` is the coordinate's mean. This corrects the second variance in Eq. 7 of Vu et al., *Topological
    Signatures of Adversaries in Multimodal Alignments*.

    Args:
        parameters: The (K,) parameters, such as those from `fit_dirichlet`.

    Returns:
        The (K,) variances.

    Example:
        >>> dirichlet_variances([2, 2]).tolist()
        [0.05, 0.05]
    """
    total = np.sum(np.asarray(parameters))
    means = np.asarray(parameters) / total
    variances: Floats = means * (1 - means) / (total + 1)
    return variances


def _inverse_digamma(values: Floats) -> Floats:
    # Newton's method starts from one of the two asymptotes, which cross near -2.22.
    near_zero = -1 / np.minimum(values + np.euler_gamma, -1)
    roots: Floats = np.where(values >= -2.22, np.exp(values) + 0.5, near_zero)
    for _ in range(6):
        roots -= (digamma(roots) - values) / polygamma(1, roots)
    return roots
