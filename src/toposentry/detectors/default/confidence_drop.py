"""Evidence from how much less sure the model is of its prediction in the views."""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations


class ConfidenceDrop(Evidence):
    """How far the log-odds of the predicted class fall in the views, as a weighted mean.

    Iterative attacks overshoot, so this is large even where the wrong class survives the views.
    """

    name = "confidence_drop"

    def score(self, observed: Observations) -> Tensor:
        logs = observed.log_probabilities
        odds = logs[:, :, 0] - logs[:, :, 1:].logsumexp(dim=2)
        return odds[:, 0] - odds[:, 1:] @ observed.view_weights
