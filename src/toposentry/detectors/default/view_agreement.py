"""Takes evidence from two unlike views that move an embedding in the same direction.

A view is a harmless variation of the image, such as a crop.
"""

from torch import Tensor
from torch.nn.functional import cosine_similarity

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.views import is_small
from toposentry.models import Model


class ViewAgreement(Evidence):
    """Measures whether two views move an image's embedding in the same direction, as a cosine.

    They are the two views that move clean embeddings furthest. Both undo an attack, so both point back to the
    original picture. A blurred image's embedding also moves far, but each view moves it in its own direction.
    An embedding model needs this evidence, because it has no class scores that would tell the two apart.
    """

    name = "view_agreement"
    stage = "gated"
    reason = "perturbed"

    def suits(self, model: Model) -> bool:
        return model.recipe.task == "embedding" and not is_small(model.preprocess.size)

    def fit(self, reference: Observations) -> Tensor | None:
        return self.score(reference) if len(reference.view_weights) > 1 else None

    def score(self, observed: Observations) -> Tensor:
        # The views that move clean embeddings furthest have the lowest weights.
        first, second = observed.view_weights.argsort()[:2].tolist()
        moves = observed.centred[:, 1:] - observed.centred[:, :1]
        return cosine_similarity(moves[:, first], moves[:, second])
