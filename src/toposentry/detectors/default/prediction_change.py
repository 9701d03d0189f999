"""Takes evidence from how much the class probabilities differ between an image and its views.

A view is a harmless variation of the image, such as a crop.
"""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.models import Model


class PredictionChange(Evidence):
    """Compares the image's class probabilities with the weighted mean of its views' probabilities.

    The score is the square root of their symmetric Kullback-Leibler divergence.
    """

    name = "prediction_change"
    stage = "gated"
    reason = "perturbed"

    def suits(self, model: Model) -> bool:
        return model.recipe.task == "single-label"

    def score(self, observed: Observations) -> Tensor:
        logs = observed.log_probabilities
        own, views = logs[:, 0], (logs[:, 1:] + observed.view_weights.log()[:, None]).logsumexp(dim=1)
        return (((own.exp() - views.exp()) * (own - views)).sum(dim=1).clamp(min=0) + 1e-12).sqrt()
