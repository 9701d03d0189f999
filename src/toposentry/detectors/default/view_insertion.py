"""Takes evidence from where an image's embedding lies among those of its views.

A view is a harmless variation of the image, such as a crop.
"""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.topology.insertion import insert_first


class ViewInsertion(Evidence):
    """Measures how much longer the views' minimum spanning tree gets when the image itself joins it.

    The points are embeddings. Views tend to undo an attack, so they gather around the embedding of the
    original picture, and leave the attacked image far outside.
    """

    name = "view_insertion"
    stage = "gated"
    reason, altered_reason = "perturbed", "too-stable"

    def score(self, observed: Observations) -> Tensor:
        return insert_first(observed.centred)
