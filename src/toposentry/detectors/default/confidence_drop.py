"""Takes evidence from how much less sure the model is of its prediction in the image's views.

A view is a harmless variation of the image, such as a crop.
"""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.models import Model


class ConfidenceDrop(Evidence):
    """Measures how far the log-odds of the predicted class fall in the views, as a weighted mean.

    Iterative attacks make the model more confident than they need to. The drop is therefore large even when
    the views still get the attacker's class.
    """

    name = "confidence_drop"
    stage = "gated"
    reason = "perturbed"

    def suits(self, model: Model) -> bool:
        return model.recipe.task == "single-label"

    def score(self, observed: Observations) -> Tensor:
        logs = observed.log_probabilities
        log_odds = logs[:, :, 0] - logs[:, :, 1:].logsumexp(dim=2)
        return log_odds[:, 0] - log_odds[:, 1:] @ observed.view_weights
