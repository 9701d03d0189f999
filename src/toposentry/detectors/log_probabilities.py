"""Keeps the log-probabilities of the few classes that matter for an image, out of perhaps 1,000.

Here `logs` is a tensor of log-probabilities, of shape (N, passes, classes). A pass is one run of the model,
on the image or on one of its views (harmless variations of it). The image's own pass comes first, and so does
its predicted class. The last column merges all the classes that were left out.
"""

import torch
from torch import Tensor

_MAX_CLASSES = 16
# A model may rule a class out with -inf. Clamping to this value avoids computing 0 * inf later.
_MIN_LOG = -1e4


def leading_classes(logits: Tensor) -> Tensor:
    """Return the `logs` of the 16 likeliest classes over all passes, from (n, passes, classes) logits."""
    return narrow_classes(candidate_classes(logits))


def candidate_classes(logits: Tensor) -> Tensor:
    """Return the `logs` of each pass's 16 likeliest classes, from (N, passes, classes) logits.

    The default detector's `fit` may still drop a view, so the final choice of classes is left to
    `narrow_classes`.
    """
    logs = logits.double().log_softmax(dim=2).clamp(min=_MIN_LOG)
    detached, count = logs.detach(), min(_MAX_CLASSES, logs.shape[2])
    is_leading = torch.zeros_like(detached).scatter(2, detached.topk(count).indices, 1).amax(dim=1)
    priorities = is_leading.scatter(1, logits[:, 0].argmax(dim=1, keepdim=True), torch.inf)
    others = torch.full_like(logs[:, :, :1], _MIN_LOG)
    return _keep_classes(torch.cat([logs, others], dim=2), priorities, _MAX_CLASSES * logs.shape[1])


def narrow_classes(logs: Tensor) -> Tensor:
    """Cut `logs` down to the 16 classes that its passes find likeliest."""
    priorities = logs.detach()[:, :, :-1].amax(dim=1)
    priorities[:, 0] = torch.inf
    return _keep_classes(logs, priorities, _MAX_CLASSES)


def _keep_classes(logs: Tensor, priorities: Tensor, count: int) -> Tensor:
    """Keep the `count` classes with the highest `priorities`, and merge the rest into the last column."""
    classes = priorities.topk(min(count, priorities.shape[1])).indices[:, None].expand(-1, logs.shape[1], -1)
    others = logs.scatter(2, classes, _MIN_LOG).logsumexp(dim=2, keepdim=True)
    return torch.cat([logs.gather(2, classes), others], dim=2)
