"""Repeats two-sample tests, to count how often each detector rejects batches that it was not trained on.

A trial compares one batch with a reference of as many images from the pool, which is the clean test set. A
detector rejects the batch if it finds that the two differ. The images are split into folds. Each trial
samples from one fold, and uses detectors that were trained on the other folds.
"""

import hashlib
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal

import numpy as np
import torch

from toposentry.arrays import Array, Arrays, Integers, Mask, checksum, join, take
from toposentry.detectors import BatchDetector
from toposentry.evaluation.code_hash import code_digest
from toposentry.evaluation.study import ImageSet, Study
from toposentry.stats.intervals import Estimate, share, share_gain, widen
from toposentry.stats.mmd import squared_distances

# A batch is sampled from a set of changed images, from the whole pool, or from one predicted class of the
# pool.
BatchSource = ImageSet | Literal["clean", "one class"]
_MAX_FOLDS = 5
_PERMUTATIONS = 199


@dataclass(frozen=True)
class Rejections:
    """Whether each detector rejected in each of the same trials. Trial t used fold t mod `folds`.

    Trials that sample from the same images are not independent, whereas different folds nearly are. Each
    confidence interval therefore spans two: one computed from the trials, and one from the folds' means.
    """

    hits: Mapping[str, Mask]
    folds: int

    def share(self, name: str) -> Estimate:
        """Return the share of trials in which the detector `name` rejected."""
        return widen(share(self.hits[name]), self._by_fold(name), 0, 1)

    def gain(self, first: str, second: str) -> Estimate:
        """Return the rejection rate of the detector `first` minus that of `second`."""
        gains = self._by_fold(first) - self._by_fold(second)
        return widen(share_gain(self.hits[first], self.hits[second]), gains, -1, 1)

    def _by_fold(self, name: str) -> Array:
        return np.array([self.hits[name][fold :: self.folds].mean() for fold in range(self.folds)])


@dataclass(frozen=True)
class _Fold:
    """The rows that the references and the batches are sampled from, and detectors trained on others."""

    clean: Integers
    tested: Integers
    detectors: Mapping[str, BatchDetector]


class Trials:
    """Tests batches from each of `sources` at the false positive rate `alpha`.

    Each detector is trained on `training` attacked images of `trained_on`, and on as many clean ones.
    """

    def __init__(
        self,
        study: Study,
        detectors: Mapping[str, BatchDetector],
        trained_on: ImageSet,
        sources: Sequence[BatchSource],
        alpha: float,
        training: int = 0,
    ) -> None:
        self._study, self._detectors, self._trained_on = study, detectors, trained_on
        self._alpha, self._training = alpha, training
        image_sets = dict.fromkeys(one for one in (trained_on, *sources) if isinstance(one, ImageSet))
        groups = [study.pool, *(image_set.changed for image_set in image_sets)]
        self._images, sizes = join(groups), [len(group["numbers"]) for group in groups]
        self._pool, *rows = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        self._rows, self._classes = dict(zip(image_sets, rows, strict=True)), study.predictions(self._images)
        self._identities = list[tuple[str, str]]()
        for name, detector in detectors.items():
            settings, arrays = detector.state()
            self._identities.append((name, checksum(repr((type(detector).__name__, settings)), arrays)))
        self._code = code_digest(Trials, *map(type, detectors.values()))
        # The features and the folds are made on first use, so that cached trials cost nothing.
        self._described, self._fold = cache(self._describe), cache(self._make_fold)

    def rejections(self, source: BatchSource, size: int, count: int, clean: int = 0) -> Rejections | None:
        """Test `count` batches of `size` images from `source`, with `clean` of each taken from the pool.

        The result is None if there are too few images for two folds.
        """
        study, folds = self._study, min(_MAX_FOLDS, count)
        tested = str(source) if isinstance(source, str) else ""
        if isinstance(source, ImageSet):
            folds = min(folds, len(self._rows[source]) // (size - clean), len(self._pool) // (size + clean))
            tested = hashlib.sha256(source.changed["embeddings"].data).hexdigest()
        if folds < 2:
            return None
        settings = size, count, clean, self._alpha, self._training, self._identities
        recipe = study.identity, study.splits, settings, tested
        inputs = [group["embeddings"] for group in (study.holdout, study.pool, self._trained_on.changed)]
        run = partial(self._run, source, size, clean, count, folds)
        hits = study.cache.get(recipe, np.concatenate(inputs), run, code=self._code)
        # A clean trial splits the pool at random, so its false positive rate is at most alpha whichever
        # images the pool has. Its interval therefore needs no widening by folds.
        return Rejections(hits, 1 if source == "clean" else folds) if hits else None

    def _run(self, source: BatchSource, size: int, clean: int, count: int, folds: int) -> Arrays:
        hits = {name: np.zeros(count, bool) for name in self._detectors}
        for trial in range(count):
            random = np.random.default_rng([self._study.splits.seed, size, trial])
            fold = self._fold(source if isinstance(source, ImageSet) else None, trial % folds, folds)
            rows = fold.tested
            if source == "one class":
                names, counts = np.unique(self._classes[rows], return_counts=True)
                chosen = random.choice(names[counts >= min(size, int(counts.max()))])
                rows = rows[self._classes[rows] == chosen]
            batch = random.permutation(rows)[: size - clean]
            reference, others = np.split(random.permutation(np.setdiff1d(fold.clean, batch)), [size])
            batch = random.permutation(np.concatenate([batch, others[:clean]])) if clean else batch
            if min(len(reference), len(batch)) < size:
                return {}
            for name, described in self._described().items():
                samples = take(described, reference), take(described, batch)
                test = fold.detectors[name].test(*samples, permutations=_PERMUTATIONS, seed=trial)
                hits[name][trial] = test.p_value <= self._alpha
        return hits

    def _make_fold(self, image_set: ImageSet | None, fold: int, folds: int) -> _Fold:
        """Choose the rows of a fold, and train copies of the detectors on images outside it.

        Without an `image_set`, both samples come from all of the pool that training leaves.
        """
        random, numbers = np.random.default_rng([self._study.splits.seed, fold]), self._images["numbers"]
        clean = tested = random.permutation(self._pool)[self._training :]
        if image_set is not None:
            clean, tested = self._pool[fold::folds], self._rows[image_set][fold::folds]
        # Images are matched by their originals, so that no harmless copy of a training image is tested.
        free = ~np.isin(numbers, numbers[np.concatenate([clean, tested])])
        spare = [random.permutation(rows[free[rows]]) for rows in (self._pool, self._rows[self._trained_on])]
        count = min(self._training, *map(len, spare))
        detectors = {name: copy(detector) for name, detector in self._detectors.items()}
        for name, detector in detectors.items() if count else ():
            examples = [take(self._described()[name], rows[:count]) for rows in spare]
            detector.train(examples[0], examples[1], fold)
        return _Fold(clean, tested, detectors)

    def _describe(self) -> dict[str, Arrays]:
        images = dict(self._images)
        if any(detector.keeps_pixels for detector in self._detectors.values()):
            images["pixels"] = _with_same_distances(images["pixels"])
        return {name: detector.describe(images) for name, detector in self._detectors.items()}


def _with_same_distances(images: Array) -> Array:
    """Return N points in N dimensions that are as far apart as the N images.

    A trial needs only the distances between images, so it can use these points in place of their many pixels.
    """
    squared = squared_distances(torch.from_numpy(images).flatten(1)).double()
    gram = (squared.mean(0) + squared.mean(1, keepdim=True) - squared.mean() - squared) / 2
    values, vectors = torch.linalg.eigh(gram)
    points: Array = (vectors * values.clamp(min=0).sqrt()).float().contiguous().numpy()
    return points
