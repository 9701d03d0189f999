"""Takes evidence from hiding the part of an image that stands out most, such as a sticker or written words.

A real subject fills much of its photograph, so hiding one small region seldom changes the model's answer. If
a pasted region gave the answer, hiding it brings back the one that the rest of the image supports.
"""

from collections.abc import Sequence
from copy import copy
from typing import Self

import torch
from torch import Tensor

from toposentry.detectors.default.evidence import Evidence, Located, Observations
from toposentry.detectors.regions import best_boxes, edge_map, hidden, other_content, suspicion_map
from toposentry.models import Features, Model
from toposentry.models.backends.tokens import MAP_SIDE

# Without the model's tokens, edges alone suggest this many regions, and each is hidden in turn.
_BLIND_GUESSES = 3
# The new class counts for more if it was already the whole image's runner-up. This is the weight of its lead
# there, and the most logits that count.
_SUPPORT_WEIGHT, _MAX_SUPPORT = 0.5, 3.0
# A cosine similarity is multiplied by this, to make it about as large as a logit.
_SIMILARITY_SCALE = 10.0
_MIN_LOGIT, _MAX_LEAD = -1e4, 30.0


class PastedRegion(Evidence):
    """Measures by how many logits another answer leads once the most suspicious small region is hidden.

    The score is positive only if the answer changes. It is scaled down to zero if the rest of the image is
    plain, because hiding a small object on a plain ground leaves the model nothing to go by.

    Attributes:
        protected: The indices of the protected classes. Only a return to one of them counts.
        similarity: For an embedding model, the cosine similarity below which the answer has changed.
    """

    name = "pasted_region"
    stage = "gated"
    reason = "pasted"
    protected: Sequence[int] = ()
    similarity = 0.0

    def for_model(self, model: Model, protected: tuple[int, ...]) -> Self:
        (kind := copy(self)).protected = protected
        kind.passes = 1 if model.recipe.layers.tokens else _BLIND_GUESSES
        kind.similarity = model.recipe.thresholds[0] if model.recipe.task == "embedding" else 0.0
        return kind

    def measure(self, model: Model, pixels: Tensor, features: Features, seeds: Sequence[bytes]) -> Tensor:
        """Return each image's score, the index of its new answer, and its box."""
        edges, results = edge_map(pixels.detach()), []
        for boxes in best_boxes(suspicion_map(edges, features.token_distances), self.passes).unbind(dim=1):
            leads, answers = self._change(model, features, model.embed_views(hidden(pixels, boxes)))
            scores = torch.where(leads.cpu() > 0, leads.cpu() * other_content(edges, boxes), leads.cpu())
            results.append(torch.column_stack([scores, answers.cpu(), boxes / MAP_SIDE]))
        tried = torch.stack(results, dim=1)
        return tried[torch.arange(len(tried)), tried[:, :, 0].argmax(dim=1)]

    def _change(self, model: Model, whole: Features, rest: Features) -> tuple[Tensor, Tensor]:
        """Return the lead of each image's new answer over its old one, and the new answer's index."""
        if model.recipe.task == "embedding":
            moves = self.similarity - (whole.embedding * rest.embedding).sum(dim=1)
            return _SIMILARITY_SCALE * moves, torch.zeros_like(moves)
        before, after = whole.logits.detach().clamp(min=_MIN_LOGIT), rest.logits.clamp(min=_MIN_LOGIT)
        is_barred = torch.ones_like(before, dtype=torch.bool)
        is_barred[:, list(self.protected) or slice(None)] = False
        if model.recipe.task == "multi-label":
            is_barred |= (before >= 0) & bool(self.protected)
            leads, labels = (
                torch.where(before >= 0, -after, after).masked_fill(is_barred, _MIN_LOGIT).max(dim=1)
            )
            return leads.clamp(min=-_MAX_LEAD), labels
        own = before.argmax(dim=1, keepdim=True)
        best, rival = after.masked_fill(is_barred.scatter(1, own, True), _MIN_LOGIT).max(dim=1, keepdim=True)
        others = before.scatter(1, own, _MIN_LOGIT).scatter(1, rival, _MIN_LOGIT).amax(dim=1, keepdim=True)
        support, leads = (
            (before.gather(1, rival) - others).clamp(max=_MAX_SUPPORT),
            best - after.gather(1, own),
        )
        leads = torch.where(leads > 0, leads + _SUPPORT_WEIGHT * support, leads)
        return leads[:, 0].clamp(-_MAX_LEAD, _MAX_LEAD), rival[:, 0]

    def score(self, observed: Observations) -> Tensor:
        return observed.measured[self.name][:, 0]

    def locate(self, observed: Observations) -> Located:
        # A faint perturbation of the whole image breaks under any edit, and more so under the views.
        found = observed.measured[self.name]
        return Located(found[:, 2:], found[:, 1].long(), found[:, 0] > self._view_leads(observed).mean(dim=1))

    def _view_leads(self, observed: Observations) -> Tensor:
        """Return the (N, views) lead of another answer in each view, in the units of the score."""
        if (logs := observed.log_probabilities[:, 1:]).shape[2]:
            return logs[:, :, 1:-1].amax(dim=2) - logs[:, :, 0]
        if (margins := observed.margins).shape[2]:
            return torch.where(margins[:, :1] >= 0, -margins[:, 1:], margins[:, 1:]).amax(dim=2)
        cosines = (observed.embeddings[:, 1:] * observed.embeddings[:, :1]).sum(dim=2)
        return _SIMILARITY_SCALE * (self.similarity - cosines)
