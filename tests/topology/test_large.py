import numpy as np
import torch
from hypothesis import given
from scipy.spatial.distance import cdist

from helpers import clouds, gudhi_deaths
from toposentry.topology import ReferenceCloud, multiscale, rips_diagrams, spanning_tree
from toposentry.topology.distances import Distances


@given(clouds(3, most=40))
def test_a_tree_built_in_blocks_is_the_whole_cloud_s(points):
    queries = np.array([[0.3, 0.1, 0.7], [5.0, -2.0, 1.0]])
    expected, whole = ReferenceCloud(points).insert(queries).change, spanning_tree._MAX_AT_ONCE
    spanning_tree._MAX_AT_ONCE = 8
    try:
        np.testing.assert_allclose(rips_diagrams(points)[0][:, 1], gudhi_deaths(points), atol=1e-9)
        np.testing.assert_allclose(ReferenceCloud(points).insert(queries).change, expected, atol=1e-8)
    finally:
        spanning_tree._MAX_AT_ONCE = whole


def test_the_distances_of_a_gpu_keep_close_pairs():
    points = 50 + torch.randn(400, 256, generator=torch.Generator().manual_seed(0))
    points[1], points[2] = points[0], points[0] + 1e-4
    expected = cdist(points, points, "sqeuclidean")
    for found in (Distances(points).on_device(), Distances(points).pairwise()):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_the_compiled_kernel_sums_are_those_of_a_gpu():
    own, others = (
        9 * torch.rand(2, 1_100, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) ** 3
    )
    found, expected = multiscale._sums_on_processor(own, others), multiscale._sums_on_device(own, others)
    torch.testing.assert_close(found, expected, rtol=1e-11, atol=1e-11)
