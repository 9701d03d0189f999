import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import clouds, gudhi_deaths, gudhi_diagrams
from toposentry import ToposentryError
from toposentry.topology import rips_diagrams


@given(st.integers(1, 5).flatmap(clouds))
def test_diagram_equals_gudhis(points):
    (bars,) = rips_diagrams(points)
    assert bars.shape == (len(points) - 1, 2)
    assert not bars[:, 0].any()
    np.testing.assert_allclose(bars[:, 1], gudhi_deaths(points), rtol=1e-7)


def assert_same_bars(found, expected):
    found, expected = (
        sorted(np.round(bars, 6).tolist())
        for bars in (found[found[:, 1] - found[:, 0] > 1e-9].numpy(), expected)
    )
    np.testing.assert_allclose(found, expected, atol=2e-6)


@given(st.integers(1, 4).flatmap(clouds), st.integers(1, 3))
def test_higher_degrees_equal_gudhis(points, max_dim):
    for pair in zip(rips_diagrams(points, max_dim=max_dim), gudhi_diagrams(points, max_dim), strict=True):
        assert_same_bars(*pair)


@pytest.mark.parametrize("dimension", [2, 3])
def test_a_sphere_has_one_long_bar_that_outlives_every_birth(dimension):
    points = np.random.default_rng(0).normal(size=(50, dimension))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    bars = rips_diagrams(points, max_dim=dimension - 1)[-1]
    assert bars[-1, 1] > 1.6
    assert_same_bars(bars, gudhi_diagrams(points, dimension - 1)[-1])


@pytest.mark.parametrize(("count", "dimension"), [(140, 2), (140, 4), (130, 64)])
@pytest.mark.parametrize("has_ties", [False, True])
def test_loops_among_more_points_than_a_word_has_bits_equal_gudhis(count, dimension, has_ties):
    points = np.random.default_rng(dimension).normal(size=(count, dimension))
    points = (2 * points).round() if has_ties else points
    assert_same_bars(rips_diagrams(points, max_dim=1)[1], gudhi_diagrams(points, 1)[1])


def test_ripser_takes_over_when_the_annotations_grow_too_long(monkeypatch):
    points = np.random.default_rng(0).normal(size=(40, 8))
    expected = rips_diagrams(points, max_dim=1)[1]
    monkeypatch.setattr("toposentry.topology.cycles.loop_edges", lambda _: None)
    assert len(expected) > 10
    torch.testing.assert_close(rips_diagrams(points, max_dim=1)[1], expected)


def test_the_tree_spans_several_blocks_of_distances():
    points = np.random.default_rng(0).normal(size=(450, 20))
    np.testing.assert_allclose(rips_diagrams(points)[0][:, 1], gudhi_deaths(points), rtol=1e-7)


@pytest.mark.parametrize(
    ("count", "max_dim", "message"),
    [
        (5_794, 1, "limit of 5,793 for degree 1"),
        (467, 2, "limit of 466"),
        (5, -1, "max_dim"),
        (5, 0.5, "max_dim"),
    ],
)
def test_a_cloud_too_large_for_its_degree_is_refused(count, max_dim, message):
    with pytest.raises(ToposentryError, match=message):
        rips_diagrams(np.zeros((count, 2)), max_dim=max_dim)


def test_float32_keeps_near_duplicates_in_distant_clusters():
    random = np.random.default_rng(0)
    centres = 10 * random.normal(size=(4, 1, 256))
    points = (centres + 1e-4 * random.normal(size=(4, 20, 256))).reshape(-1, 256).astype(np.float32)
    (bars,) = rips_diagrams(points)
    assert bars.dtype == torch.float32
    np.testing.assert_allclose(bars[:, 1], gudhi_deaths(points), rtol=1e-4)


def test_gradient_matches_finite_differences():
    points = torch.tensor(np.random.default_rng(0).normal(size=(12, 3)), requires_grad=True)
    assert torch.autograd.gradcheck(lambda cloud: rips_diagrams(cloud)[0], points)


def test_a_zero_length_bar_has_zero_gradient():
    points = torch.ones(2, 3, requires_grad=True)
    rips_diagrams(points)[0].sum().backward()
    assert points.grad.tolist() == [[0, 0, 0]] * 2


def test_autocast_does_not_change_the_tree():
    points = torch.tensor(np.random.default_rng(0).normal(size=(200, 64)), dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        (bars,) = rips_diagrams(points)
    np.testing.assert_allclose(bars[:, 1], gudhi_deaths(points), rtol=1e-5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_processor():
    points = torch.tensor(np.random.default_rng(0).normal(size=(200, 64)))
    torch.testing.assert_close(rips_diagrams(points.cuda())[0], rips_diagrams(points)[0].cuda())


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (np.zeros(3), "one point a row"),
        (np.zeros((0, 3)), "empty"),
        ([[0.0], [np.nan]], "NaN"),
        (np.float32([[0], [1e30]]), "overflow"),
        (np.zeros((100_001, 1)), "limit of 100,000"),
    ],
)
def test_bad_clouds_are_refused(points, message):
    with pytest.raises(ToposentryError, match=message):
        rips_diagrams(points)
