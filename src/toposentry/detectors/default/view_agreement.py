"""Takes evidence from two unlike views that move an embedding in the same direction.

A view is a harmless variation of the image, such as a crop.
"""

from torch import Tensor
from torch.nn.functional import cosine_similarity

from toposentry.detectors.default.evidence import Evidence, Observations
from toposentry.detectors.views import is_small
from toposentry.models import Model


class ViewAgreement(Evidence):
    """Measures the cosine between the moves that the two strongest views give an image's embedding.

    Both undo an attack, and so both point back to the original picture. On a harmless image each has its own
    direction, even if it moves the embedding far, as it does on a blurred one. An embedding model has no
    class scores with which to tell such an image from an attack.
    """

    name = "view_agreement"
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
