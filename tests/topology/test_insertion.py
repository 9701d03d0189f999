import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import clouds, gudhi_deaths
from toposentry import ToposentryError
from toposentry.topology import ReferenceCloud, insertion, rips_diagrams

ORDERS = (0.5, 1.0, 2.0, 3.0)


def by_filtration(points, queries, order):
    before = np.sum(gudhi_deaths(points) ** order)
    return [np.sum(gudhi_deaths(np.vstack([points, query])) ** order) - before for query in queries]


@given(st.integers(1, 4).flatmap(lambda d: st.tuples(clouds(d), clouds(d, most=5))), st.sampled_from(ORDERS))
def test_change_equals_one_full_filtration_per_point(pair, order):
    points, queries = pair
    queries = np.vstack([queries, points[-1]])
    result = ReferenceCloud(points).insert(queries, order=order)
    rounding = 1e-10 * (1 + np.sum(gudhi_deaths(points) ** order))
    np.testing.assert_allclose(result.change, by_filtration(points, queries, order), rtol=1e-7, atol=rounding)
    assert result.gradient.isfinite().all()


@given(clouds(3, most=8).filter(lambda points: len(points) > 1))
def test_small_clouds_at_once_equal_a_filtration_each(points):
    both = torch.tensor(np.stack([points, points[::-1]]), requires_grad=True)
    expected = [by_filtration(cloud[1:], cloud[:1], 1)[0] for cloud in both.detach().numpy()]
    found = insertion.insert_first(both)
    np.testing.assert_allclose(found.detach(), expected, atol=1e-7)
    assert torch.autograd.grad(found.sum(), both)[0].isfinite().all()


def test_small_clouds_have_the_numerical_gradient():
    points = torch.tensor(np.random.default_rng(0).normal(size=(3, 5, 4)), requires_grad=True)
    assert torch.autograd.gradcheck(insertion.insert_first, points)


@given(st.integers(0, 10**6), st.sampled_from([1, 2, 3, 40]), st.integers(1, 6), st.sampled_from(ORDERS))
def test_gradient_equals_autograd_through_the_full_diagram(seed, count, columns, order):
    points = torch.tensor(np.random.default_rng(seed).normal(size=(count + 1, columns)), requires_grad=True)
    (rips_diagrams(points)[0][:, 1] ** order).sum().backward()
    result = ReferenceCloud(points[1:]).insert(points[:1], order=order)
    torch.testing.assert_close(result.gradient, points.grad[:1])


def test_a_point_inside_a_triangle_shortens_the_tree():
    corners = [[np.cos(angle), np.sin(angle)] for angle in np.arange(3) * 2 * np.pi / 3]
    assert ReferenceCloud(corners).insert([[0, 0]]).change.item() == pytest.approx(3 - 2 * np.sqrt(3))


def test_copies_of_the_cloud_change_nothing():
    points = np.random.default_rng(0).normal(size=(50, 128)).astype(np.float32)
    result = ReferenceCloud(points).insert(points)
    assert not result.change.any()
    assert not result.gradient.any()


def test_float32_unit_vectors_in_several_chunks(monkeypatch):
    monkeypatch.setattr(insertion, "_DISTANCES_AT_ONCE", 300)
    vectors = np.random.default_rng(0).normal(1, 1, size=(110, 512))
    points, queries = np.split(np.float32(vectors / np.linalg.norm(vectors, axis=1, keepdims=True)), [100])
    result = ReferenceCloud(points).insert(queries)
    assert result.change.dtype == torch.float32
    np.testing.assert_allclose(result.change, by_filtration(points, queries, 1), atol=1e-5)


def test_later_changes_to_the_input_do_not_reach_the_cloud():
    points = torch.tensor([[0.0], [1.0]])
    cloud = ReferenceCloud(points)
    points += 5
    assert cloud.insert([[3.0]]).change.item() == 2


def test_no_queries():
    assert ReferenceCloud(np.eye(3)).insert(np.zeros((0, 3))).gradient.shape == (0, 3)


@pytest.mark.parametrize(
    ("queries", "order", "message"),
    [
        (np.zeros((1, 2)), 1, "columns"),
        (np.zeros((1, 3)), 0, "positive"),
        (np.full((1, 3), np.inf), 1, "NaN"),
    ],
)
def test_bad_queries_are_refused(queries, order, message):
    with pytest.raises(ToposentryError, match=message):
        ReferenceCloud(np.eye(3)).insert(queries, order=order)
