"""Repeated batch tests: how often each detector rejects, on images that it was not trained on."""

import hashlib
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache
from typing import Literal

import numpy as np
import torch

from toposentry.arrays import Array, Integers, Mask
from toposentry.detectors import Arrays, BatchDetector
from toposentry.experiments.plan import Plan
from toposentry.experiments.study import Cell, Study
from toposentry.sentry.measuring import join, take
from toposentry.stats.mmd import squared_distances

# The images of a cell, or clean ones from the pool: any, or those of one predicted class.
Source = Cell | Literal["clean", "one class"]


class Trials:
    """Batches from each of `sources` against as many clean images, with detectors trained on `trained_on`."""

    def __init__(
        self,
        study: Study,
        plan: Plan,
        detectors: Mapping[str, BatchDetector],
        trained_on: Cell,
        sources: Sequence[Source],
    ) -> None:
        self._study, self._plan, self._detectors, self._trained_on = study, plan, detectors, trained_on
        others = [source for source in sources if isinstance(source, Cell) and source is not trained_on]
        self._cells = [trained_on, *others]
        groups = [study.pool, *(cell.changed for cell in self._cells)]
        self._images, sizes = join(groups), [len(group["numbers"]) for group in groups]
        self._pool, *self._rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        self._classes = study.predictions(self._images)
        # These two are made on first use, so that cached trials cost nothing.
        self._described, self._trained = cache(self._describe), cache(self._train)
        self._training = [self._split(refit) for refit in range(plan.refits)]

    def rejections(self, source: Source, size: int) -> Mapping[str, Mask]:
        """Each detector's outcome in the same trials. Empty if the source has too few images for `size`."""
        plan, study = self._plan, self._study
        count = plan.clean_trials if source == "clean" else plan.trials

        def run() -> Arrays:
            outcomes = []
            for trial in range(count):
                random = np.random.default_rng([study.splits.seed, size, trial])
                if (samples := self._draw(source, size, trial % plan.refits, random)) is not None:
                    outcomes.append(self._test(*samples, trial % plan.refits, trial))
            table = np.array(outcomes, bool).reshape(-1, len(self._detectors))
            return dict(zip(self._detectors, table.T, strict=True)) if outcomes else {}

        tested = (
            source
            if isinstance(source, str)
            else hashlib.sha256(source.changed["embeddings"].data).hexdigest()
        )
        recipe = study.identity, study.splits, vars(plan) | {"attacks": None, "batch_sizes": size}, tested
        groups = study.holdout, study.pool, self._trained_on.changed
        return study.cache.get(recipe, np.concatenate([group["embeddings"] for group in groups]), run)

    def _split(self, refit: int) -> tuple[Integers, Integers]:
        """The rows of the clean and of the attacked training images. At most half of a cell is spent."""
        random = np.random.default_rng([self._study.splits.seed, refit])
        count = min(self._plan.training, len(self._rows[0]) // 2, len(self._pool) // 2)
        return random.permutation(self._pool)[:count], random.permutation(self._rows[0])[:count]

    def _draw(
        self, source: Source, size: int, refit: int, random: np.random.Generator
    ) -> tuple[Integers, Integers] | None:
        numbers = self._images["numbers"]
        # By original, so that a harmless copy of a training image is not tested either.
        unseen = ~np.isin(numbers, numbers[np.concatenate(self._training[refit])])
        rows = pool = self._pool[unseen[self._pool]]
        if isinstance(source, Cell):
            rows = next(own for cell, own in zip(self._cells, self._rows, strict=True) if cell is source)
            rows = rows[unseen[rows]]
        elif source == "one class":
            names, counts = np.unique(self._classes[pool], return_counts=True)
            rows = pool[self._classes[pool] == random.choice(names[counts >= min(size, counts.max())])]
        batch = random.permutation(rows)[:size]
        reference = random.permutation(np.setdiff1d(pool, batch))[:size]
        return (reference, batch) if len(reference) == len(batch) == size else None

    def _test(self, reference: Integers, batch: Integers, refit: int, seed: int) -> list[bool]:
        outcomes = []
        for name, described in self._described().items():
            samples = take(described, reference), take(described, batch)
            test = self._trained(name, refit).test(*samples, permutations=self._plan.permutations, seed=seed)
            outcomes.append(test.p_value <= self._plan.alpha)
        return outcomes

    def _describe(self) -> dict[str, Arrays]:
        images = dict(self._images)
        if any(detector.keeps_pixels for detector in self._detectors.values()):
            images["pixels"] = _with_same_distances(images["pixels"])
        return {name: detector.describe(images) for name, detector in self._detectors.items()}

    def _train(self, name: str, refit: int) -> BatchDetector:
        clean, attacked = (take(self._described()[name], rows) for rows in self._training[refit])
        detector = copy(self._detectors[name])
        return detector.train(clean, attacked, refit) if self._plan.training else detector


def _with_same_distances(images: Array) -> Array:
    """N points of N coordinates, as far apart as the N images, so that a trial need not read their pixels."""
    squared = squared_distances(torch.from_numpy(images).flatten(1)).double()
    gram = (squared.mean(0) + squared.mean(1, keepdim=True) - squared.mean() - squared) / 2
    values, vectors = torch.linalg.eigh(gram)
    points: Array = (vectors * values.clamp(min=0).sqrt()).float().contiguous().numpy()
    return points
