import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from scipy.stats import dirichlet

from toposentry import ToposentryError
from toposentry.stats import ClusterModel, dirichlet_variances, fit_dirichlet


def test_a_cluster_has_the_stated_moments():
    points = ClusterModel(small=0.5, ratio=10, dimension=3).sample(80_000)[1::4]
    np.testing.assert_allclose(points.mean(axis=0), [0.1, 0.7, 0.1, 0.1], atol=0.005)
    parameters = np.array([0.5, 3.5, 0.5, 0.5])
    np.testing.assert_allclose(points.var(axis=0), dirichlet.var(parameters), rtol=0.05)
    np.testing.assert_allclose(dirichlet_variances(parameters), dirichlet.var(parameters))


def test_tree_lengths_equal_scipys_and_grow_with_scatter():
    model = ClusterModel(1, 50)
    points = model.sample(60, seed=int(np.random.SeedSequence(0).generate_state(1)[0]))
    assert model.tree_lengths(60)[0] == pytest.approx(minimum_spanning_tree(cdist(points, points)).sum())
    assert model.tree_lengths(200).max() < ClusterModel(0.3, 20).tree_lengths(200).min()


@pytest.mark.parametrize("truth", [[0.1, 0.3, 0.2], [5, 1, 2], [900, 3, 0.5]])
def test_the_fit_has_the_greatest_likelihood(truth):
    rows = np.random.default_rng(0).dirichlet(truth, 300)
    best = minimize(
        lambda logs: -dirichlet.logpdf(rows.T, np.exp(logs)).mean(), np.log(truth), method="Nelder-Mead"
    )
    np.testing.assert_allclose(fit_dirichlet(rows), np.exp(best.x), rtol=2e-3)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 0], [0.5, 0.5]], "positive"),
        ([[1, 2]] * 2, "add up"),
        ([[0.3, 0.7]] * 3, "alike"),
        ([[0.3, 0.7]], "alike"),
    ],
)
def test_rows_without_a_fit_are_refused(rows, message):
    with pytest.raises(ToposentryError, match=message):
        fit_dirichlet(rows)
