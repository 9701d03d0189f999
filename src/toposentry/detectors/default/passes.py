"""Turns the model's results for images and their views into the default detector's measurements.

The model runs once on an image and once on each of its views, and each of those runs is called a pass.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from toposentry.detectors.default.recovery import earlier_class, earlier_labels
from toposentry.detectors.log_probabilities import candidate_classes
from toposentry.detectors.views import with_views
from toposentry.models import Features, Model

Tensors = Mapping[str, Tensor]
# These measurements have a column for each pass, with the image's own first.
OF_EACH_PASS = "predictions", "embeddings", "logs", "margins"
OF_EACH_IMAGE = "recovered", "on"
_MAX_MARGIN = 1e4


def measure_passes(model: Model, protected: Sequence[int], own: Features, views: Features) -> Tensors:
    """Return what the evidence and the results need of N images' `own` features, and of their `views`."""
    logits, classes = with_views(own.logits, views.logits), list(protected)
    measured = {
        "predictions": model.rule.indices(logits),
        "embeddings": with_views(own.embedding, views.embedding),
    }
    if model.recipe.task == "multi-label":
        margins, is_on = logits[:, :, classes or slice(None)], logits[:, 0] >= 0
        measured |= {"margins": margins, "recovered": earlier_labels(logits), "on": is_on}
    elif model.recipe.task == "single-label":
        measured |= {"logs": candidate_classes(logits), "recovered": earlier_class(logits)}
        if classes:
            others = logits.index_fill(2, torch.tensor(classes), -torch.inf)
            margins = logits[:, :, classes].amax(dim=2, keepdim=True) - others.amax(dim=2, keepdim=True)
            measured["margins"] = margins.clamp(-_MAX_MARGIN, _MAX_MARGIN)
    return measured
