"""Evidence from an embedding that the views move less than they move a clean image's."""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.views import view_distances


class Stability(Evidence):
    """Minus the logarithm of the mean distance from the image's embedding to its views'.

    An attacker who aims at the views tends to make the image more stable than any clean one.
    """

    name = "stability"

    def score(self, observed: Observations) -> Tensor:
        return -(view_distances(observed.embeddings.double()).mean(dim=1) + 1e-3).log()
