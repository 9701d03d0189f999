"""Second models for the digits' network. They are linear or random, and so need no training run."""

from functools import cache

import torch
from torch import nn
from torch.nn.functional import one_hot

from toposentry import wrap
from toposentry.demo.digits import digit_images


def features(seed=1, side=32):
    """Random features of the digit's 8 x 8 thumbnail."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        layers = nn.AvgPool2d(side // 8), nn.Flatten(), nn.Linear(64, 256), nn.ReLU()
        return nn.Sequential(*layers).requires_grad_(False)


def extractor(seed=1, side=32):
    return wrap(features(seed, side), size=side, mean=0.5, std=0.25, outputs="embedding", precision="float32")


@cache
def _class_weights():
    images, labels = digit_images()
    vectors = extractor()(images[:1_000]).outputs.double()
    gram = vectors.T @ vectors + torch.eye(256)
    return torch.linalg.solve(gram, vectors.T @ one_hot(labels[:1_000]).double()).T.float()


def classifier(order=range(10)):
    """A classifier with the digits' own classes, in this order."""
    head = nn.Linear(256, 10, bias=False).requires_grad_(False)
    head.weight.copy_(10 * _class_weights()[list(order)])
    options = {"size": 32, "mean": 0.5, "std": 0.25, "precision": "float32"}
    return wrap(nn.Sequential(*features(), head), labels=[str(digit) for digit in order], **options)
