"""`me`, `scf` and `c2st`: tests on a few learnt features of the embeddings."""

from typing import ClassVar, Self

import torch

from toposentry.arrays import Arrays
from toposentry.detectors.batch.base import EmbeddingDetector
from toposentry.stats import TwoSampleTest
from toposentry.stats.witnesses import Classifier, MeanEmbedding, SmoothCharacteristic, Witness


class WitnessDetector(EmbeddingDetector):
    """Without attacked examples, half of the smaller sample and as many of the other train the witness."""

    _witness: ClassVar[Witness]

    def train(self, clean: Arrays, attacked: Arrays, seed: int) -> Self:
        x, y = torch.tensor(clean["embeddings"]), torch.tensor(attacked["embeddings"])
        self._learnt = self._witness.learn(x, y, seed)
        return self

    def test(self, reference: Arrays, batch: Arrays, *, permutations: int, seed: int) -> TwoSampleTest:
        x, y = torch.tensor(reference["embeddings"]), torch.tensor(batch["embeddings"])
        spent = 0 if self._learnt else min(len(x), len(y)) // 2
        parameters = self._learnt or self._witness.learn(x[:spent], y[:spent], seed)
        return self._witness.test(x[spent:], y[spent:], parameters, permutations=permutations, seed=seed)


class ME(WitnessDetector):
    _witness = MeanEmbedding()


class SCF(WitnessDetector):
    _witness = SmoothCharacteristic()


class C2ST(WitnessDetector):
    _witness = Classifier()
