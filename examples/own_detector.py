"""A detector of your own, measured beside the default. This one needs no download:

    python examples/own_detector.py

On your own model, from this folder:

    toposentry evaluate photos/ --model timm/resnet18.a1_in1k --detector default,own_detector:BlurDrift
"""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torchvision.transforms.functional import gaussian_blur

from toposentry import Model, evaluate
from toposentry.arrays import Arrays
from toposentry.detectors import ImageDetector, Scores


class BlurDrift(ImageDetector):
    """How far a blur moves the embedding, beyond what it does to clean images."""

    passes = 2

    @torch.no_grad()
    def measure(self, model: Model, pixels: torch.Tensor, seeds: Sequence[bytes]) -> Arrays:
        sharp, blurred = model(pixels), model(gaussian_blur(pixels, [5, 5]))
        return {
            "predictions": torch.stack([sharp.logits, blurred.logits], dim=1).argmax(dim=2).cpu().numpy(),
            "drift": (blurred.embedding - sharp.embedding).cpu().numpy(),
        }

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        self.usual = reference["drift"].mean(axis=0)
        return self

    def score(self, measured: Arrays) -> Scores:
        return Scores(attacked=np.linalg.norm(measured["drift"] - self.usual, axis=1))


if __name__ == "__main__":
    from toposentry.demo.digits import digit_setup

    scene = digit_setup(597)
    found = evaluate(scene.model, scene.images, detectors=["default", BlurDrift()], attacks=["pgd:32/255"])
    for row in found.images:
        print(f"{row.images:18} {row.detector:10} attacked: {row.attacked.value:.0%}")
