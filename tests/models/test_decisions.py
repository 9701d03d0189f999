"""Multi-label and embedding outputs, their thresholds, and the classes that a user protects."""

from itertools import product

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from helpers import noise_images, tiny_network
from toposentry import ToposentryError, wrap
from toposentry.models.decisions import LabelSet
from toposentry.models.protected import protected_classes

PIXELS = torch.from_numpy(noise_images(40)).permute(0, 3, 1, 2) / 255
OPTIONS = {"size": 16, "mean": (0, 0, 0), "std": (1, 1, 1), "precision": "float32"}
NAMES = ["cat", "dog", "owl"]


class Head(nn.Module):
    def __init__(self, end, width=3, spread=0.5):
        super().__init__()
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            self.trunk, self.linear, self.end = tiny_network()[:-1].eval(), nn.Linear(12, width), end
            self.linear.weight *= spread / self.linear(self.trunk(PIXELS)).std(dim=0)[:, None]
            self.linear.bias -= self.linear(self.trunk(PIXELS)).mean(dim=0)

    def forward(self, pixels):
        return self.end(self.linear(self.trunk(pixels)))


@pytest.mark.parametrize(
    ("threshold", "expected"),
    [
        (None, [0.5, 0.5, 0.5]),
        (0.55, [0.55, 0.55, 0.55]),
        (np.array([0.45, 0.5, 0.55]), [0.45, 0.5, 0.55]),
        ("0.45, 0.5, 0.55", [0.45, 0.5, 0.55]),
        ({"owl": 0.55}, [0.5, 0.5, 0.55]),
        ({2: 0.55}, [0.5, 0.5, 0.55]),
        ("owl=0.55, cat = 0.45", [0.45, 0.5, 0.55]),
    ],
)
@pytest.mark.parametrize(("end", "outputs"), [(torch.sigmoid, None), (torch.clone, "multi-label")])
@torch.no_grad()
def test_a_label_is_on_when_its_sigmoid_reaches_its_threshold(end, outputs, threshold, expected):
    model = wrap(Head(end), outputs=outputs, threshold=threshold, labels=NAMES, **OPTIONS)
    is_on = (Head(torch.sigmoid)(PIXELS) >= torch.tensor(expected)).numpy()
    wanted = [", ".join(np.array(NAMES)[row]) or "no label" for row in is_on]
    assert len(set(wanted)) > 3
    features = model(PIXELS)
    assert model.rule.names(features.logits) == wanted
    torch.testing.assert_close(features.outputs, model.network(PIXELS))


@pytest.mark.parametrize("end", [torch.sigmoid, torch.clone])
@torch.no_grad()
def test_a_single_output_has_a_threshold_too(end):
    model = wrap(Head(end, 1), threshold=0.55, labels=["safe", "unsafe"], **OPTIONS)
    chances = Head(torch.sigmoid, 1)(PIXELS)[:, 0]
    assert ((chances > 0.5) & (chances < 0.55)).any()
    assert model.rule.names(model(PIXELS).logits) == ["unsafe" if one >= 0.55 else "safe" for one in chances]


def test_a_multi_label_model_may_have_one_label():
    model = wrap(Head(torch.sigmoid, 1), outputs="multi-label", labels=["nudity"], **OPTIONS)
    is_on = model.network(PIXELS)[:, 0] >= 0.5
    assert model.rule.names(model(PIXELS).logits) == ["nudity" if one else "not nudity" for one in is_on]


@pytest.mark.parametrize(
    ("threshold", "message"),
    [
        (70, "between 0 and 1"),
        (float("nan"), "between 0 and 1"),
        ([0.5, 0.5], "2 thresholds for 3"),
        ({"cow": 0.5}, "'cow', which is not a label"),
        ([0.5, [0.5, 0.5], 0.5], "between 0 and 1"),
        ("high", "one number per label"),
        ("0,5", "2 thresholds for 3"),
    ],
)
def test_a_wrong_threshold_is_named(threshold, message):
    with pytest.raises(ToposentryError, match=message):
        wrap(Head(torch.sigmoid), threshold=threshold, labels=NAMES, **OPTIONS)


@torch.no_grad()
def test_bfloat16_neither_saturates_a_sigmoid_nor_decides_a_close_label():
    options, network = OPTIONS | {"precision": "bfloat16"}, Head(torch.sigmoid, spread=0.002)
    assert torch.equal(wrap(network, **options)(PIXELS).logits >= 0, network(PIXELS) >= 0.5)
    network.linear.bias += 9
    torch.testing.assert_close(
        wrap(network, **options)(PIXELS).logits, torch.full((40, 3), 9.0), atol=0.1, rtol=0
    )


def test_every_set_of_labels_has_its_own_index():
    logits = torch.tensor(list(product([-1.0, 1.0], repeat=12)))
    assert len(LabelSet(tuple("abcdefghijkl")).indices(logits).unique()) == len(logits)


@pytest.mark.parametrize(
    ("end", "options"),
    [
        (normalize, {}),
        (torch.clone, {"outputs": "embedding"}),
        (lambda s: {"tokens": s[:, None].expand(-1, 2, -1), "pooled": s}, {"outputs": "embedding"}),
        (lambda s: (s * 0, s), {"outputs": "embedding", "output": 1}),
    ],
)
@torch.no_grad()
def test_an_embedding_model_gives_its_own_output_and_no_classes(end, options):
    features = (model := wrap(Head(end, 8), **OPTIONS, **options))(PIXELS)
    torch.testing.assert_close(features.embedding, normalize(Head(torch.clone, 8)(PIXELS)))
    torch.testing.assert_close(normalize(features.outputs), features.embedding)
    assert (model.labels, features.logits.shape, set(model.rule.names(features.logits))) == (
        (),
        (40, 0),
        {""},
    )


def test_classes_are_protected_by_name_or_index():
    recipe = wrap(Head(torch.clone, 4), labels=["3", "Crane", "owl", "Crane"], **OPTIONS).recipe
    for given, indices in (
        ("owl", (2,)),
        (["crane"], (1, 3)),
        (1, (1, 3)),
        ("3", (0,)),
        ("2", (2,)),
        (np.int64(2), (2,)),
        ("owl, 3", (0, 2)),
        ([], ()),
    ):
        assert protected_classes(recipe, given) == indices
    for given, message in (("owls", "closest are owl"), (9, "cannot protect"), (range(3), "every class")):
        with pytest.raises(ToposentryError, match=message):
            protected_classes(recipe, given)
