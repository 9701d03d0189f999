"""How a prediction changes from an image to its views.

`logs` is always (n, passes, classes) log-probabilities: the image's own pass first, and its own class first.
`shares` weighs the views, and adds up to 1.
"""

import torch
from torch import Tensor

_MOST_CLASSES = 16
# Keeps a class that the model rules out with -inf from giving 0 * inf.
_FLOOR = -1e4


def leading_classes(logits: Tensor) -> Tensor:
    """`logs` of the classes that any pass finds likeliest, and last of all the others as one."""
    return narrowed(candidate_classes(logits))


def candidate_classes(logits: Tensor) -> Tensor:
    """`logs` of every pass's likeliest classes, and last of all the others as one.

    `fit` may yet drop a view, so the final choice of classes is left to `narrowed`.
    """
    logs = logits.double().log_softmax(dim=2).clamp(min=_FLOOR)
    fixed, most = logs.detach(), min(_MOST_CLASSES, logs.shape[2])
    is_leading = torch.zeros_like(fixed).scatter(2, fixed.topk(most).indices, 1).amax(dim=1)
    ranks = is_leading.scatter(1, logits[:, 0].argmax(dim=1, keepdim=True), torch.inf)
    others = torch.full_like(logs[:, :, :1], _FLOOR)
    return _keep(torch.cat([logs, others], dim=2), ranks, _MOST_CLASSES * logs.shape[1])


def narrowed(logs: Tensor) -> Tensor:
    """Cut `logs` down to the 16 classes that its passes find likeliest, and last all the others as one."""
    ranks = logs.detach()[:, :, :-1].amax(dim=1)
    ranks[:, 0] = torch.inf
    return _keep(logs, ranks, _MOST_CLASSES)


def _keep(logs: Tensor, ranks: Tensor, count: int) -> Tensor:
    """The classes with the highest (n, classes) `ranks`. The rest join the last column of `logs`."""
    classes = ranks.topk(min(count, ranks.shape[1])).indices[:, None].expand(-1, logs.shape[1], -1)
    others = logs.scatter(2, classes, _FLOOR).logsumexp(dim=2, keepdim=True)
    return torch.cat([logs.gather(2, classes), others], dim=2)


def divergence(logs: Tensor, shares: Tensor) -> Tensor:
    """The Kullback-Leibler divergence, both ways added, between the prediction and the views' mean."""
    own, views = logs[:, 0], (logs[:, 1:] + shares.log()[:, None]).logsumexp(dim=1)
    return ((own.exp() - views.exp()) * (own - views)).sum(dim=1).clamp(min=0)


def odds_drop(logs: Tensor, shares: Tensor) -> Tensor:
    """How far the log-odds of the predicted class fall in the views.

    Iterative attacks overshoot, so this is large even where the wrong class survives the views.
    """
    odds = logs[:, :, 0] - logs[:, :, 1:].logsumexp(dim=2)
    return odds[:, 0] - odds[:, 1:] @ shares
