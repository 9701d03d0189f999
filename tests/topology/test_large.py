import numpy as np
import torch
from hypothesis import given
from scipy.spatial.distance import cdist
from sklearn.metrics.pairwise import rbf_kernel

from helpers import clouds, gudhi_deaths
from toposentry.topology import ReferenceCloud, multiscale, rips_diagrams, spanning_tree
from toposentry.topology.distances import Distances


@given(clouds(3, most=40))
def test_a_tree_built_in_blocks_is_the_whole_cloud_s(points):
    queries = np.array([[0.3, 0.1, 0.7], [5.0, -2.0, 1.0]])
    deaths, whole = gudhi_deaths(points), spanning_tree._MAX_AT_ONCE
    expected = [gudhi_deaths(np.vstack([points, query])).sum() - deaths.sum() for query in queries]
    spanning_tree._MAX_AT_ONCE = 8
    try:
        np.testing.assert_allclose(rips_diagrams(points)[0][:, 1], deaths, atol=1e-9)
        np.testing.assert_allclose(ReferenceCloud(points).insert(queries).change, expected, atol=1e-8)
    finally:
        spanning_tree._MAX_AT_ONCE = whole


def test_the_distances_of_a_gpu_keep_close_pairs():
    points = 50 + torch.randn(400, 256, generator=torch.Generator().manual_seed(0))
    points[1], points[2] = points[0], points[0] + 1e-4
    expected = cdist(points, points, "sqeuclidean")
    for found in (Distances(points).on_device(), Distances(points).pairwise()):
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_the_kernel_sums_for_a_processor_and_for_a_gpu_are_scikit_learns():
    own, others = (
        9 * torch.rand(2, 1_100, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64) ** 3
    )
    kernel = torch.from_numpy(rbf_kernel(own.numpy(), others.numpy(), gamma=1))
    totals = kernel.sum(dim=1, keepdim=True)
    expected = torch.cat([totals * own - kernel @ others, totals], dim=1)
    for sums in (multiscale._sums_on_processor, multiscale._sums_on_device):
        torch.testing.assert_close(sums(own, others), expected, rtol=1e-11, atol=1e-11)
