"""Log-probabilities of the few classes that matter for an image, so that 1,000 classes need not be kept.

`logs` always has the shape (n, passes, classes). The image's own pass comes first, and so does its own class.
The last column holds all the classes that were left out.
"""

import torch
from torch import Tensor

_MAX_CLASSES = 16
# Keeps a class that the model rules out with -inf from giving 0 * inf.
_FLOOR = -1e4


def leading_classes(logits: Tensor) -> Tensor:
    """Return the `logs` of the 16 likeliest classes over all passes, from (n, passes, classes) logits."""
    return narrowed(candidate_classes(logits))


def candidate_classes(logits: Tensor) -> Tensor:
    """Return the `logs` of each pass's 16 likeliest classes, from (n, passes, classes) logits.

    `fit` may yet drop a view, so the final choice of classes is left to `narrowed`.
    """
    logs = logits.double().log_softmax(dim=2).clamp(min=_FLOOR)
    fixed, most = logs.detach(), min(_MAX_CLASSES, logs.shape[2])
    is_leading = torch.zeros_like(fixed).scatter(2, fixed.topk(most).indices, 1).amax(dim=1)
    ranks = is_leading.scatter(1, logits[:, 0].argmax(dim=1, keepdim=True), torch.inf)
    others = torch.full_like(logs[:, :, :1], _FLOOR)
    return _keep(torch.cat([logs, others], dim=2), ranks, _MAX_CLASSES * logs.shape[1])


def narrowed(logs: Tensor) -> Tensor:
    """Cut `logs` down to the 16 classes that its passes find likeliest."""
    ranks = logs.detach()[:, :, :-1].amax(dim=1)
    ranks[:, 0] = torch.inf
    return _keep(logs, ranks, _MAX_CLASSES)


def _keep(logs: Tensor, ranks: Tensor, count: int) -> Tensor:
    """The classes with the highest (n, classes) `ranks`. The rest join the last column of `logs`."""
    classes = ranks.topk(min(count, ranks.shape[1])).indices[:, None].expand(-1, logs.shape[1], -1)
    others = logs.scatter(2, classes, _FLOOR).logsumexp(dim=2, keepdim=True)
    return torch.cat([logs.gather(2, classes), others], dim=2)
