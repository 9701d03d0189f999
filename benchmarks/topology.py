"""Topological features of 100 embeddings against a holdout of 3,000 x 512, beside torch-topological.

    make benchmark

The peer runs one filtration of all 3,100 points and differentiates its total persistence, as Vu et al. do.
That only approximates each image's own features, so agreement is checked with one image at a time.
"""

import time
from collections.abc import Callable

import numpy as np
import torch
from torch_topological.nn import VietorisRipsComplex

from toposentry.topology import ReferenceCloud, rips_diagrams

QUERIES, HOLDOUT, DIMENSION = 100, 3_000, 512


def embeddings(count: int) -> torch.Tensor:
    """Unit vectors in 100 clusters inside a narrow cone, as image-text models give."""
    random = np.random.default_rng(0)
    centres = random.normal(size=DIMENSION) + 0.6 * random.normal(size=(100, DIMENSION))
    points = centres[random.integers(100, size=count)] + 0.5 * random.normal(size=(count, DIMENSION))
    return torch.nn.functional.normalize(torch.from_numpy(points).float())


def through_filtration(diagram: Callable, queries: torch.Tensor, holdout: torch.Tensor) -> torch.Tensor:
    queries = queries.clone().requires_grad_()
    bars = diagram(torch.cat([queries, holdout]))
    (bars[:, 1] - bars[:, 0]).sum().backward()
    return queries.grad


def peer_diagram(points: torch.Tensor) -> torch.Tensor:
    return VietorisRipsComplex(dim=0)(points)[0].diagram


def median_seconds(work: Callable[[], object], repeats: int = 9) -> float:
    times = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


def main() -> None:
    queries, holdout = embeddings(QUERIES + HOLDOUT).split([QUERIES, HOLDOUT])
    cloud = ReferenceCloud(holdout)
    expected = torch.cat([through_filtration(peer_diagram, query[None], holdout) for query in queries[:5]])
    torch.testing.assert_close(cloud.insert(queries).gradient[:5], expected, atol=1e-4, rtol=0)

    works = {
        "torch-topological, one filtration": lambda: through_filtration(peer_diagram, queries, holdout),
        "`ReferenceCloud.insert`": lambda: cloud.insert(queries),
        "Building the cloud, then `insert`": lambda: ReferenceCloud(holdout).insert(queries),
        "`rips_diagrams`, one filtration": lambda: through_filtration(
            lambda points: rips_diagrams(points)[0], queries, holdout
        ),
    }
    seconds = {name: median_seconds(work) for name, work in works.items()}
    peer = next(iter(seconds.values()))
    print("| Work | Milliseconds | Times as fast |\n| --- | --- | --- |")
    for name, value in seconds.items():
        print(f"| {name} | {1000 * value:,.1f} | {peer / value:.0f} |")


if __name__ == "__main__":
    main()
