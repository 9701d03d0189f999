"""Write a detector of your own, then fit, save, load and evaluate it. This downloads nothing:

    python examples/own_detector.py

To use the detector on your own model, run these from this folder:

    toposentry fit clean/ --model timm/resnet18.a1_in1k --detector own_detector:BlurDrift -o blur.sentry
    toposentry scan blur.sentry incoming/ --detector own_detector:BlurDrift
"""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torchvision.transforms.functional import gaussian_blur

from toposentry import Model, Sentry, attack, evaluate
from toposentry.arrays import Arrays
from toposentry.detectors import ImageDetector, Scores


class BlurDrift(ImageDetector):
    """Scores an image by how far a blur moves its embedding, beyond the mean shift of clean images."""

    passes = 2

    @torch.no_grad()
    def measure(self, model: Model, pixels: torch.Tensor, seeds: Sequence[bytes]) -> Arrays:
        sharp, blurred = model(pixels), model(gaussian_blur(pixels, [5, 5]))
        return {
            "predictions": torch.stack([sharp.logits, blurred.logits], dim=1).argmax(dim=2).cpu().numpy(),
            "drift": (blurred.embedding - sharp.embedding).cpu().numpy(),
        }

    def fit(self, reference: Arrays, attacked: Arrays | None = None) -> Self:
        self.mean_drift = reference["drift"].mean(axis=0)
        return self

    def score(self, measured: Arrays) -> Scores:
        return Scores(attacked=np.linalg.norm(measured["drift"] - self.mean_drift, axis=1))


if __name__ == "__main__":
    from toposentry.demo.digits import digit_setup

    digits = digit_setup(240)
    fitted = Sentry(digits.model, BlurDrift()).fit(digits.images[:220])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "blur.sentry")
        fitted.save(path)
        # The file holds `mean_drift` but no code, so loading needs the class again.
        sentry = Sentry.load(path, digits.model, detector=BlurDrift)

    results = attack(digits.model, digits.images[220:], eps="32/255")
    report = sentry.scan([result.image for result in results if result.success])
    print(f"The loaded {sentry.detector} flags {len(report.flagged())} of {len(report.images)} attacks.")

    detectors = ["default", BlurDrift()]
    found = evaluate(
        digits.model, digits.images, detectors=detectors, second_model=None, attacks=["pgd:32/255"], count=30
    )
    for row in found.images:
        print(f"{row.images:18} {row.detector:10} attacked: {row.attacked.value:.0%}")
