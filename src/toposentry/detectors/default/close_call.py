"""Opens the gate for an image on which the model is nearly undecided.

An attack that makes the smallest possible change stops just past the boundary between two classes.
"""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.models import Model


class CloseCall(Evidence):
    """Measures the runner-up's logit minus the predicted class's."""

    name = "close_call"
    stage = "first"

    def suits(self, model: Model) -> bool:
        return model.recipe.task == "single-label"

    def score(self, observed: Observations) -> Tensor:
        logs = observed.measured["logs"][:, 0]
        return logs[:, 1:].amax(dim=1) - logs[:, 0]
