"""Takes evidence from an embedding that moves unusually little between an image and its views.

A view is a harmless variation of the image, such as a crop.
"""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.views import view_distances


class Stability(Evidence):
    """Computes the negative logarithm of the mean distance from the image's embedding to those of its views.

    An attacker who optimises against the views tends to make the image more stable than any clean one.
    """

    name = "stability"
    stage = "gated"
    altered_reason = "too-stable"

    def score(self, observed: Observations) -> Tensor:
        return -(view_distances(observed.embeddings.double()).mean(dim=1) + 1e-3).log()
