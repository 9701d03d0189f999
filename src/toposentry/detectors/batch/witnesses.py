"""Implements `me`, `scf` and `c2st`, which test a few learnt features of the embeddings."""

from typing import ClassVar, Self

import torch

from toposentry.arrays import Arrays
from toposentry.detectors.batch.base import EmbeddingDetector
from toposentry.stats import TwoSampleTest
from toposentry.stats.witnesses import Classifier, MeanEmbedding, SmoothCharacteristic, Witness


class WitnessDetector(EmbeddingDetector):
    """Learns a witness, which is a function that tells two samples apart, and tests it on other images.

    Without attacked examples, the witness is learnt anew for each batch. The test compares the batch with a
    clean reference sample. Half of the smaller of those two, and as many images of the other, then go to
    learning and are not tested.
    """

    _witness: ClassVar[Witness]

    def train(self, clean: Arrays, attacked: Arrays, seed: int) -> Self:
        x, y = torch.tensor(clean["embeddings"]), torch.tensor(attacked["embeddings"])
        self._learnt = self._witness.learn(x, y, seed)
        return self

    def test(self, reference: Arrays, batch: Arrays, *, permutations: int, seed: int) -> TwoSampleTest:
        x, y = torch.tensor(reference["embeddings"]), torch.tensor(batch["embeddings"])
        training_size = 0 if self._learnt else min(len(x), len(y)) // 2
        parameters = self._learnt or self._witness.learn(x[:training_size], y[:training_size], seed)
        return self._witness.test(
            x[training_size:], y[training_size:], parameters, permutations=permutations, seed=seed
        )


class ME(WitnessDetector):
    """The mean embedding test, which compares the samples' mean kernel values at a few learnt locations."""

    _witness = MeanEmbedding()


class SCF(WitnessDetector):
    """The smooth characteristic function test, which compares the samples at a few learnt frequencies."""

    _witness = SmoothCharacteristic()


class C2ST(WitnessDetector):
    """The classifier two-sample test, which trains a classifier to tell the samples apart."""

    _witness = Classifier()
