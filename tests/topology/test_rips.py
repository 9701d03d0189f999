import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import clouds, gudhi_deaths
from toposentry import ToposentryError
from toposentry.topology import rips_diagrams


@given(st.integers(1, 5).flatmap(clouds))
def test_diagram_equals_gudhis(points):
    (bars,) = rips_diagrams(points)
    assert bars.shape == (len(points) - 1, 2)
    assert not bars[:, 0].any()
    np.testing.assert_allclose(bars[:, 1], gudhi_deaths(points), rtol=1e-7)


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
        (np.zeros((30_001, 1)), "limit of 30,000"),
    ],
)
def test_bad_clouds_are_refused(points, message):
    with pytest.raises(ToposentryError, match=message):
        rips_diagrams(points)
