"""Other ways to compare the two models, for `second_model.py`. Each gives a doubt for every image."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.sparse.csgraph import minimum_spanning_tree, shortest_path

from toposentry.detectors.default.opinions import ClassHead, Comparison, EmbeddingHead

NEIGHBOURS = 10


def rivals(clean: Comparison, classes: int) -> dict[str, Callable[[Comparison], torch.Tensor]]:
    """Return each way by its title, after fitting it on the `clean` images."""
    unscaled = ClassHead(classes).fit(clean)
    unscaled.spreads = torch.ones_like(unscaled.spreads)
    spaces = clean.embeddings, clean.features
    trees = (minimum_spanning_tree(torch.cdist(one, one).fill_diagonal_(0).numpy()) for one in spaces)
    paths = [shortest_path(tree, directed=False) for tree in trees]
    paths = sum(one / one.mean() for one in paths)

    def nearest(seen: Comparison, count: int) -> list[torch.Tensor]:
        pairs = zip((seen.embeddings, seen.features), spaces, strict=True)
        return [(new @ old.T).topk(count).indices for new, old in pairs]

    def tree_distance(seen: Comparison) -> torch.Tensor:
        """An image joins each model's tree at its nearest clean image. This is the path between the two."""
        return torch.from_numpy(np.asarray(paths[tuple(one[:, 0].numpy() for one in nearest(seen, 1))]))

    def neighbourhood(seen: Comparison) -> torch.Tensor:
        """How unlike the second model's nearest clean images the guarded model finds the image."""
        return -(seen.embeddings @ clean.embeddings.T).gather(1, nearest(seen, NEIGHBOURS)[1]).mean(dim=1)

    return {
        "A head for the classes, scaled for each pair": ClassHead(classes).fit(clean).doubt,
        "The same, unscaled": unscaled.doubt,
        "A head for the whole embedding": EmbeddingHead(classes).fit(clean).doubt,
        f"The {NEIGHBOURS} nearest clean images": neighbourhood,
        "The places in the two spanning trees": tree_distance,
    }
