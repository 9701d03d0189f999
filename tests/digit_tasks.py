"""The digits' network as a multi-label model and as an embedding model."""

import torch
from torch import nn

from toposentry import wrap
from toposentry.demo.digits import trained_model

GROUPS = {"even": [0, 2, 4, 6, 8], "high": [5, 6, 7, 8, 9], "loop": [0, 6, 8, 9]}


class Tagger(nn.Module):
    """Gives the log-odds of each group of digits, or their sigmoids."""

    def __init__(self, sigmoid=False):
        super().__init__()
        self.network, self.sigmoid = trained_model().network, sigmoid

    def forward(self, pixels):
        logs = self.network(pixels).float()
        sides = [(logs[:, group], logs[:, sorted({*range(10)} - {*group})]) for group in GROUPS.values()]
        logits = torch.stack([inside.logsumexp(1) - outside.logsumexp(1) for inside, outside in sides], dim=1)
        return logits.sigmoid() if self.sigmoid else logits


def wrap_digits(network, **options):
    preprocess = trained_model().preprocess
    usual = {"size": preprocess.size, "mean": preprocess.mean, "std": preprocess.std, "precision": "float32"}
    return wrap(network, **usual | options)


def normalised(images):
    return trained_model().preprocess.normalise(torch.from_numpy(images).permute(0, 3, 1, 2))


def tagger(**options):
    return wrap_digits(Tagger(), outputs="multi-label", labels=list(GROUPS), **options)


def embedder():
    return wrap_digits(trained_model().network[:-1], outputs="embedding")
