"""Takes evidence from how much less sure the model is of any one label in the image's views.

A view is a harmless variation of the image, such as a crop.
"""

import torch
from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations

# Each label's spread is averaged with that of all labels, which counts as much as this many images.
_PRIOR_IMAGES = 20
_MIN_SPREAD = 1e-3


class LabelDrop(Evidence):
    """Measures how far the views move any one label towards its threshold, or beyond it.

    An attack on a multi-label model need change only one label, so the score is that of the worst label. It
    is in units of how much the views move that label on clean images. With protected classes, only a move
    back into one of them counts.
    """

    name = "label_drop"
    stage = "gated"
    reason = "perturbed"
    # The drop is measured from this share of the image's own margin.
    _kept_share = 1.0

    def fit(self, reference: Observations) -> Tensor | None:
        if not reference.margins.shape[2]:
            return None
        moves = _view_margins(reference) - reference.margins[:, 0]
        variances, count = moves.var(dim=0), len(moves)
        variances = (count * variances + _PRIOR_IMAGES * variances.mean()) / (count + _PRIOR_IMAGES)
        self.usual_moves, self.spreads = moves.mean(dim=0), variances.sqrt().clamp(min=_MIN_SPREAD)
        return self.score(reference)

    def score(self, observed: Observations) -> Tensor:
        own, views = observed.margins[:, 0], _view_margins(observed) - self.usual_moves
        losses = torch.where(own >= 0, 1, -1) * (self._kept_share * own - views) / self.spreads
        # An image without any watched decision is never flagged, but it still needs an ordinary score.
        counts = observed.is_watched | ~observed.is_watched.any(dim=1, keepdim=True)
        return losses.masked_fill(~counts, -torch.inf).amax(dim=1)


def _view_margins(observed: Observations) -> Tensor:
    """Return the weighted mean of the views' margins, of shape (N, decisions)."""
    return (observed.margins[:, 1:] * observed.view_weights[:, None]).sum(dim=1)
