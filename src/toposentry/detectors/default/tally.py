"""Holds some images' scores and their explanations, while the default detector's tests add to them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from toposentry.arrays import Array, Floats


@dataclass
class Tally:
    """The results so far for N images. Each dict has an entry for `attacked`, and usually one for `altered`.

    Attributes:
        scores: The (N,) scores for each verdict.
        reasons: Why each image would get that verdict, as a word for `ImageResult.reason`.
        heaviest: The largest term of each image's sum for `attacked`.
        recovered: The answer that each image most likely had before an attack, if the model has answers.
        regions: The (N, 4) box of each local cause. A row is NaN if the cause is not local.
    """

    scores: dict[str, Tensor]
    reasons: dict[str, Array]
    heaviest: Tensor
    recovered: Array | None
    regions: Floats

    def blame(self, verdict: str, rows: Tensor, reason: str) -> None:
        """Give `reason` as the cause of `verdict` for the images that the mask `rows` marks."""
        self.reasons[verdict] = np.where(rows.numpy(), reason, self.reasons[verdict])

    def lower(self, rows: Tensor, floor: float) -> None:
        """Give the score `floor` to the images that the mask `rows` marks, and no lower score to any."""
        for verdict, scores in self.scores.items():
            self.scores[verdict] = torch.where(rows, floor, scores.clamp(min=floor))
