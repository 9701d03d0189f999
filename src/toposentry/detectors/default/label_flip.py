"""Takes evidence from a label that the image's views put on the other side of its threshold.

A view is a harmless variation of the image, such as a crop.
"""

from torch import Tensor

from toposentry.detectors.default.evidence import Observations
from toposentry.detectors.default.label_drop import LabelDrop

# Scores below this quantile of the clean images' scores all count the same.
_FLOOR_QUANTILE = 0.75


class LabelFlip(LabelDrop):
    """Measures how far the views take any one label beyond the halfway point to its threshold.

    This finds an attack that stops just past a threshold, whose drop is small. An attack that goes far past
    the threshold would get a very low score, and so cancel the other evidence. The score therefore has a
    floor.
    """

    name = "label_flip"
    _kept_share = 0.5
    floor = -float("inf")

    def fit(self, reference: Observations) -> Tensor | None:
        if (scores := super().fit(reference)) is None:
            return None
        self.floor = float(scores.quantile(_FLOOR_QUANTILE))
        return scores.clamp(min=self.floor)

    def score(self, observed: Observations) -> Tensor:
        return super().score(observed).clamp(min=self.floor)
