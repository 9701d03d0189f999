"""Implements `tpsammd` and `mksammd`, which need a zero-shot model such as CLIP.

They are from Vu et al., *Topological Signatures of Adversaries in Multimodal Alignments*. Both are maximum
mean discrepancy (MMD) tests, whose kernel multiplies one on the embeddings by one on topological features.

An image's topological feature is the gradient of a loss with respect to its embedding. The image is added to
the holdout, which is a fixed set of clean images' embeddings. The loss compares the persistence diagram of
that set with the diagram of the class prompts' embeddings.

A persistence diagram has a bar for each shape that appears and then vanishes as ever more distant points are
connected. That growing sequence is a filtration. Degree 0 tracks clusters, degree 1 loops, and degree 2
voids.
"""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Arrays, Floats
from toposentry.detectors.batch.mmd import MMD, pooled
from toposentry.errors import ToposentryError
from toposentry.models import Model
from toposentry.stats.kernels import FLOOR
from toposentry.topology import Loss, TopologicalFeatures
from toposentry.topology.cycles import max_points

_MAX_HOLDOUT = 3_000


class TopologicalMMD(MMD):
    """The MMD test with topological features, for any `loss`.

    If the loss uses degree 0 alone, each image joins the holdout by itself, so no other image affects its
    feature. With higher degrees, the batch and the clean reference sample join the holdout together in one
    filtration.
    """

    _features: TopologicalFeatures
    _class_vectors: Floats

    def __init__(self, loss: Loss, floor: float = FLOOR) -> None:
        super().__init__(floor)
        self.loss, limit = loss, max_points(loss.max_dim)
        self.holdout_size = min(_MAX_HOLDOUT, limit // 4)
        self.max_images = min(self.max_images, limit - self.holdout_size)

    def prepare(self, model: Model, seed: int) -> None:
        if model.class_vectors is None:
            raise ToposentryError(
                "this detector needs the text embeddings of a zero-shot model such as CLIP, and this model "
                "has none; use the default detector"
            )
        if len(model.labels) > (limit := max_points(self.loss.max_dim)):
            raise ToposentryError(
                f"{len(model.labels):,} labels is over the limit of {limit:,} for degree "
                f"{self.loss.max_dim}; lower max_dim"
            )

    def set_holdout(self, holdout: Arrays, class_vectors: Floats | None) -> Self:
        assert class_vectors is not None
        texts = class_vectors / np.linalg.norm(class_vectors, axis=1, keepdims=True)
        self._features = TopologicalFeatures(holdout["embeddings"], texts, self.loss)
        self._class_vectors = class_vectors
        return self

    def describe(self, measured: Arrays) -> Arrays:
        embeddings = measured["embeddings"]
        if self.loss.max_dim:
            return {"embeddings": embeddings}
        return {"embeddings": embeddings, "features": self._features.exact(embeddings).numpy()}

    def state(self) -> tuple[dict[str, Any], Arrays]:
        settings, learnt = super().state()
        own = {"order": self.loss.order} if self.loss.kind == "tp" else {"sigma": self._features.sigma}
        points = {"holdout": self._features.holdout.numpy(), "class_vectors": self._class_vectors}
        return {**settings, **own, "max_dim": self.loss.max_dim}, {**learnt, **points}

    @classmethod
    def restore(cls, settings: Mapping[str, Any], arrays: Arrays) -> Self:
        detector = super().restore(settings, arrays)
        return detector.set_holdout({"embeddings": arrays["holdout"]}, arrays["class_vectors"])

    def _representations(self, first: Arrays, second: Arrays) -> list[Tensor]:
        embeddings = pooled("embeddings", first, second)
        if self.loss.max_dim:
            return [embeddings, self._features.together(embeddings)]
        return [embeddings, pooled("features", first, second)]


class PerBatchMMD(TopologicalMMD):
    """Gives each sample a filtration of its own, as the paper does. Only `toposentry.papers` uses this.

    The features then depend on which sample an image is in, so the permutation test's false positive rate is
    not guaranteed.
    """

    def describe(self, measured: Arrays) -> Arrays:
        return {"embeddings": measured["embeddings"]}

    def _representations(self, first: Arrays, second: Arrays) -> list[Tensor]:
        features = [self._features.together(sample["embeddings"]) for sample in (first, second)]
        return [pooled("embeddings", first, second), torch.cat(features)]


class TPSAMMD(TopologicalMMD):
    """Uses the total persistence loss, which sums the bars' lengths to the power `order`.

    `max_dim` is the highest homology degree, and `floor` is as for `MMD`.
    """

    def __init__(self, order: float = 1.0, max_dim: int = 0, floor: float = FLOOR) -> None:
        super().__init__(Loss("tp", order=order, max_dim=max_dim), floor)


class MKSAMMD(TopologicalMMD):
    """Uses the multi-scale kernel loss. Its scale `sigma` is by default set from the clean images.

    `max_dim` is the highest homology degree, and `floor` is as for `MMD`.
    """

    def __init__(self, sigma: float | None = None, max_dim: int = 0, floor: float = FLOOR) -> None:
        super().__init__(Loss("mk", sigma=sigma, max_dim=max_dim), floor)
