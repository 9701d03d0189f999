"""Topological losses, features, graph diagrams and tests beside their peers, once they are seen to agree."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gudhi
import numpy as np
import torch
from gudhi.representations import SlicedWassersteinDistance

import peers
from timing import Pair, median_seconds
from tiny import sized
from toposentry import induced_graph, wrap
from toposentry.compute.products import inner_products
from toposentry.demo.digits import digit_images
from toposentry.papers.goibert.networks import lenet
from toposentry.stats import mmd_test
from toposentry.topology import (
    ReferenceCloud,
    graph_diagram,
    graph_diagrams,
    rips_diagrams,
    sliced_wasserstein,
    total_persistence_loss,
)
from toposentry.topology.multiscale import median_sigma, multiscale_kernel
from toposentry.topology.spanning_tree import prim

DIMENSION = 512


def embeddings(count: int, clusters: int = 100) -> torch.Tensor:
    """Unit vectors in clusters inside a narrow cone, as image-text models give."""
    random = np.random.default_rng(count)
    centres = random.normal(size=DIMENSION) + 0.6 * random.normal(size=(clusters, DIMENSION))
    points = centres[random.integers(clusters, size=count)] + 0.5 * random.normal(size=(count, DIMENSION))
    return torch.nn.functional.normalize(torch.from_numpy(points).float())


TEXTS = embeddings(10)


def peer_loss(x: torch.Tensor, max_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """torch-topological's loss, and its gradient."""
    return peers.call("loss_and_gradient", x, TEXTS, max_dim)


def with_gradient(loss: Callable, x: torch.Tensor, max_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = x.detach().requires_grad_()
    value = loss(x, TEXTS, max_dim=max_dim)
    return value.detach(), torch.autograd.grad(value, x)[0]


def losses() -> Iterator[Pair]:
    # One cluster is the hard case in degree 1, as its loops are born late.
    for max_dim, clusters, target in ((0, 100, 20), (1, 100, 4), (1, 1, 4)):
        for count in sized((1_050, 3_100), [60]):
            points = embeddings(count, clusters)
            peer = partial(peer_loss, points, max_dim)
            own = partial(with_gradient, total_persistence_loss, points, max_dim)
            (expected, expected_gradient), (value, gradient) = peer(), own()
            torch.testing.assert_close(value, expected, rtol=1e-4, atol=0)
            # Edges that tie in float32 may be chosen differently.
            assert ((gradient - expected_gradient).norm(dim=1) < 1e-3).float().mean() > 0.97
            goal = target if max_dim or count > 3_000 else None
            degrees, shape = "degrees 0 and 1" if max_dim else "degree 0", ", one cluster" * (clusters == 1)
            yield Pair(f"TP loss and gradient, {degrees}, {count:,} points{shape}", peer, own, goal)


def floor() -> Iterator[Pair]:
    """The least that the degree-0 loss must do, with the faster of torch's two products."""
    points = embeddings(sized(3_100, 60))
    squared = torch.cdist(points, points).square().numpy()
    products = partial(torch.mm, points, points.T), partial(inner_products, points, points)
    product = min(products, key=partial(median_seconds, budget=0.3))
    own = partial(with_gradient, total_persistence_loss, points, 0)
    yield Pair(
        "Degree 0, 3,100 points, against the Gram product plus Prim",
        lambda: (product(), prim(squared)),
        own,
        1 / 1.5,
    )


def plain_kernel(first: torch.Tensor, second: torch.Tensor, sigma: float) -> torch.Tensor:
    near, far = (torch.cdist(first, bars).square() / (-8 * sigma) for bars in (second, second.flip(1)))
    return (near.exp() - far.exp()).sum() / (8 * math.pi * sigma)


def kernels() -> Iterator[Pair]:
    first, second = (rips_diagrams(embeddings(count + 1))[0] for count in sized((3_000, 1_000), (60, 40)))

    def run(kernel: Callable) -> tuple[torch.Tensor, torch.Tensor]:
        bars = first.clone().requires_grad_()
        value = kernel(bars, second, sigma)
        return value.detach(), torch.autograd.grad(value, bars)[0]

    sigma, peer, own = median_sigma(first), partial(run, plain_kernel), partial(run, multiscale_kernel)
    torch.testing.assert_close(own(), peer(), rtol=1e-2, atol=1.0)
    yield Pair("Multi-scale kernel and gradient, 3,000 x 1,000 bars", peer, own, 5)


def features() -> Iterator[Pair]:
    """The peer's one filtration only approximates each image's own, so agreement is checked one by one."""
    points = embeddings(sized(3_100, 130))
    queries, holdout = points.tensor_split([100])
    cloud = ReferenceCloud(holdout)
    expected = [peer_loss(torch.cat([query[None], holdout]), 0)[1][0] for query in queries[:3]]
    torch.testing.assert_close(cloud.insert(queries).gradient[:3], torch.stack(expected), atol=1e-4, rtol=0)
    peer = partial(peer_loss, points, 0)
    yield Pair("Exact features, 100 against 3,000", peer, partial(cloud.insert, queries), 100)
    yield Pair(
        "The same, building the cloud too", peer, lambda: ReferenceCloud(holdout).insert(queries), None
    )


def tests() -> Iterator[Pair]:
    x, y = embeddings(sized(1_100, 130)).tensor_split([-100])
    peer = partial(peers.call, "mmd_statistic", x, y)
    # The libraries' median rules differ, so the check fixes the bandwidth.
    expected = peer(20, 1.0)
    np.testing.assert_allclose(mmd_test(x, y, bandwidth=1.0).statistic, expected, atol=2e-6)
    title = "`mmd_test`, 1,000 against 100, 1,000 permutations"
    yield Pair(title, partial(peer, 1_000, None), partial(mmd_test, x, y, permutations=1_000), 100)


def gudhi_diagram(edges: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """By gudhi's fastest route: the edges in one batch, and each vertex with its first edge."""
    tree, present = gudhi.SimplexTree(), weights != 0
    tree.insert_batch(edges[present].T, -np.abs(weights[present]).astype(float))
    tree.compute_persistence(homology_coeff_field=2)
    return tree.persistence_intervals_in_dimension(0)


def graphs() -> Iterator[Pair]:
    """An untrained LeNet on handwritten digits, whose graphs are about as large as a trained one's."""
    torch.manual_seed(0)
    model = wrap(lenet(10), size=28, mean=0, std=1)
    graph = induced_graph(model)
    edges, weights = graph.edges, graph(model, digit_images()[0][: sized(60, 3)])
    diagrams = [bars.numpy() for bars in graph_diagrams(edges, weights)]
    for row, bars in zip(weights, diagrams, strict=True):
        assert sorted(gudhi_diagram(edges, row).tolist()) == sorted(bars.tolist())

    def one_by_one(diagram: Callable) -> list:
        return [diagram(edges, row) for row in weights]

    title = f"Diagrams of 60 LeNet graphs of {len(edges):,} edges"
    yield Pair(
        f"{title}, one by one", partial(one_by_one, gudhi_diagram), partial(one_by_one, graph_diagram), 20
    )

    def peer(jobs: int) -> object:
        with ThreadPoolExecutor(jobs) as pool:
            return list(pool.map(partial(gudhi_diagram, edges), weights))

    yield Pair(
        "The same, on all threads",
        partial(peer, torch.get_num_threads()),
        partial(graph_diagrams, edges, weights),
        20,
    )

    closed = [np.minimum(bars, 0) for bars in diagrams]
    peer_matrix = partial(SlicedWassersteinDistance(50).fit(closed).transform, closed)
    # gudhi leaves out the last direction, so its distances are a little off.
    np.testing.assert_allclose(sliced_wasserstein(closed), peer_matrix(), rtol=0.05)
    title = f"Sliced Wasserstein, 60 x 60 diagrams of about {np.mean(list(map(len, closed))):.0f} bars"
    yield Pair(title, peer_matrix, partial(sliced_wasserstein, closed), 4)


def pairs() -> Iterator[Pair]:
    for group in (losses, floor, features, kernels, graphs, tests):
        yield from group()
