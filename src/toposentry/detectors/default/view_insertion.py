"""Evidence from where an image's embedding lies among those of its views."""

from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.topology.insertion import insert_first


class ViewInsertion(Evidence):
    """How much longer the views' minimum spanning tree gets when the image itself joins it.

    Views undo an attack, so they gather around the true picture and leave the attacked image outside.
    """

    name = "view_insertion"

    def score(self, observed: Observations) -> Tensor:
        return insert_first(observed.centred)
