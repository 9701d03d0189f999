import gudhi.representations
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from helpers import gudhi_graph_diagram, in_order
from toposentry import ToposentryError
from toposentry.topology import graph_diagram, graph_diagrams, sliced_wasserstein, sliced_wasserstein_kernel
from toposentry.topology.sliced import Slices


@st.composite
def graphs(draw):
    """With loops, repeated edges, zeros and, for the few small weights, many ties."""
    count, vertices = draw(st.integers(0, 60)), draw(st.integers(1, 30))
    edges = draw(arrays(int, (count, 2), elements=st.integers(0, vertices), fill=st.nothing()))
    limit = draw(st.sampled_from([3, 1000]))
    return edges, draw(arrays(float, count, elements=st.integers(-limit, limit), fill=st.nothing()))


diagrams = st.lists(
    arrays(float, st.tuples(st.integers(0, 8), st.just(2)), elements=st.integers(-6, 6), fill=st.nothing()),
    min_size=1,
    max_size=5,
)


def plain_distance(first, second, directions):
    def diagonal(bars):
        return bars.mean(axis=1, keepdims=True).repeat(2, axis=1)

    clouds = np.concatenate([first, diagonal(second)]), np.concatenate([second, diagonal(first)])
    total = 0
    for angle in -np.pi / 2 + np.arange(directions) * np.pi / directions:
        one, other = (np.sort(cloud @ [np.cos(angle), np.sin(angle)]) for cloud in clouds)
        total += np.abs(one - other).sum()
    return total / directions


@given(graphs())
def test_graph_diagram_equals_gudhis(graph):
    np.testing.assert_array_equal(in_order(graph_diagram(*graph)), gudhi_graph_diagram(*graph))


@given(graphs())
def test_the_names_of_the_vertices_do_not_matter(graph):
    edges, weights = graph
    renamed = graph_diagram(torch.tensor(10**12 - 7 * 10**11 * edges), torch.tensor(weights).float())
    np.testing.assert_array_equal(in_order(renamed), in_order(graph_diagram(edges, weights)))


@pytest.mark.parametrize("levels", [4, 10**6])
def test_many_large_graphs_at_once(levels):
    random = np.random.default_rng(0)
    edges, weights = random.integers(3_000, size=(5_000, 2)), random.integers(levels, size=(5, 5_000))
    for row, bars in zip(weights, graph_diagrams(edges, weights), strict=True):
        np.testing.assert_array_equal(in_order(bars), gudhi_graph_diagram(edges, row))


def test_the_younger_component_dies():
    bars = graph_diagram([[0, 1], [2, 3], [1, 2], [4, 5]], [5.0, -3.0, 1.0, 0.0])
    assert bars.tolist() == [[-3, -1], [-5, np.inf]]


@given(diagrams, diagrams, st.integers(1, 7))
def test_sliced_wasserstein_equals_the_formula(a, b, directions):
    for others, given_as in ((b, b), (a, None)):
        expected = [[plain_distance(first, second, directions) for second in others] for first in a]
        np.testing.assert_allclose(
            sliced_wasserstein(a, given_as, directions=directions), expected, atol=1e-12
        )


def test_the_check_value_and_its_kernel():
    a, b = [[(2, 4), (4, 8)]], [torch.tensor([(1, 2), (8, 20), (34, 90)])]
    assert sliced_wasserstein(a, b).item() == pytest.approx(32.12016921, abs=1e-8)
    assert sliced_wasserstein_kernel(a, b, sigma=3).item() == pytest.approx(np.exp(-32.12016921 / 18))


def test_it_agrees_with_gudhi_in_the_limit_of_many_directions():
    bars = list(np.sort(np.random.default_rng(0).random((3, 40, 2))))
    expected = gudhi.representations.SlicedWassersteinDistance(2_000).fit(bars).transform(bars)
    np.testing.assert_allclose(sliced_wasserstein(bars, directions=2_000), expected, rtol=2e-3)


def test_kept_slices_give_the_same_distances_each_time():
    bars = list(np.random.default_rng(0).random((6, 30, 2)))
    kept = Slices(bars[:4], keep=True)
    expected = [[plain_distance(first, second, 50) for second in bars[:4]] for first in bars[4:]]
    for _ in range(2):
        np.testing.assert_allclose(Slices(bars[4:]).distances(kept), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: graph_diagram([[0, 1, 2], [1, 2, 3]], [1, 1]), r"give \(E, 2\)"),
        (lambda: graph_diagram([[0.5, 1]], [1]), "whole numbers"),
        (lambda: graph_diagram([[0, 1]], [1, 2]), "one an edge"),
        (lambda: graph_diagram([[0, 1]], [[1]]), "use graph_diagrams"),
        (lambda: graph_diagram([[0, 1]], [np.nan]), "NaN"),
        (lambda: sliced_wasserstein([graph_diagram([[0, 1]], [1])]), r"a\[0\] has a bar that is not finite"),
        (lambda: sliced_wasserstein(np.ones((3, 2))), "a list of diagrams"),
        (lambda: sliced_wasserstein([], directions=0), "directions"),
        (lambda: sliced_wasserstein_kernel([], sigma=0), "sigma"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ToposentryError, match=message):
        call()
