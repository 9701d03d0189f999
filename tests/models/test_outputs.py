import json
from collections import namedtuple
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import normalize
from typer.testing import CliRunner

from helpers import noise_images, tiny_network
from toposentry import Model, Sentry, ToposentryError, wrap
from toposentry.cli.app import app

PIXELS = torch.from_numpy(noise_images(5)).permute(0, 3, 1, 2) / 255
OPTIONS = {"size": 16, "mean": (0, 0, 0), "std": (1, 1, 1), "precision": "float32"}
Pair = namedtuple("Pair", ["trunk", "logits"])


@dataclass
class Answer:
    trunk: torch.Tensor
    scores: torch.Tensor


class Ending(nn.Module):
    """A classifier with `width` scores, which returns `end(trunk, scores)`."""

    def __init__(self, end, width=5):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.trunk, self.head, self.end = tiny_network()[:-1].eval(), nn.Linear(12, width), end

    def forward(self, pixels):
        return self.end(trunk := self.trunk(pixels), self.head(trunk))

    def chances(self):
        scores = self.head(self.trunk(PIXELS))
        return scores.softmax(1) if scores.shape[1] > 1 else torch.cat([-scores, scores], 1).sigmoid()


def two_heads():
    return Ending(lambda _, s: {"breed": s[:, :2] + 1, "age": s + 1})


@pytest.mark.parametrize(
    ("end", "width"),
    [
        (lambda _, s: s, 5),
        (lambda _, s: s.softmax(1), 5),
        (lambda _, s: s.softmax(1), 2),
        (lambda _, s: s.log_softmax(1), 5),
        (lambda _, s: s[:, :, None, None], 5),
        (lambda t, s: {"trunk": t, "logits": s + 3}, 5),
        (lambda t, s: {"trunk": t, "scores": s}, 5),
        (lambda t, s: (s, t), 5),
        (lambda t, s: (t, s), 5),
        (lambda t, s: [t[:, :, None].expand(-1, -1, 3), {"answer": s}], 5),
        (lambda _, s: (s, s.softmax(1), s.argmax(1)), 5),
        (Pair, 5),
        (Answer, 5),
        (lambda _, s: s.squeeze(), 1),
        (lambda _, s: s.sigmoid().clamp(1e-7, 1 - 1e-7), 1),
        (lambda _, s: s.sigmoid().detach(), 1),
        (lambda _, s: 1 / (1 + (-s).exp()), 1),
    ],
)
def test_outputs_beyond_doubt_need_no_option(end, width):
    network = Ending(end, width)
    torch.testing.assert_close(wrap(network, **OPTIONS)(PIXELS).logits.softmax(1), network.chances())


def test_logits_may_have_a_temperature_or_come_from_a_convolution():
    tempered = Ending(lambda _, s: s / 2.5)
    convolutional = nn.Sequential(nn.Conv2d(3, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    for network in (tempered, convolutional):
        torch.testing.assert_close(wrap(network, **OPTIONS)(PIXELS).logits, network(PIXELS))


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Ending(lambda _, s: (s - 2).sigmoid().detach(), 1), "cannot tell.*--outputs"),
        (Ending(lambda _, s: (s + 1).sigmoid()), "cannot tell.*--outputs"),
        (Ending(lambda t, _: t), "cannot tell.*--outputs"),
        (Ending(lambda _, s: {"image_embeds": s}), "cannot tell.*--outputs"),
        (two_heads(), r"breed of shape \(2, 2\), age of shape \(2, 5\).*--output KEY"),
    ],
)
def test_doubtful_outputs_are_refused(network, message):
    with pytest.raises(ToposentryError, match=message):
        wrap(network, **OPTIONS)


@pytest.mark.parametrize(
    ("network", "options"),
    [
        (Ending(lambda _, s: s.sigmoid() * 0.99999 + 1e-6, 1), {"outputs": "probabilities"}),
        (Ending(lambda _, s: s - 7), {"outputs": "logits"}),
        (Ending(lambda _, s: s - 7), {"labels": list("abcde")}),
        (two_heads(), {"outputs": "logits", "output": "age"}),
        (Ending(lambda _, s: (-s, s)), {"output": 1}),
        (Ending(lambda _, s: (-s, s)), {"output": "-1"}),
        (Ending(lambda _, s: {"heads": (-s, s.softmax(1))}), {"output": "heads.1"}),
    ],
)
def test_what_the_user_states_settles_it(network, options):
    torch.testing.assert_close(
        wrap(network, **OPTIONS, **options)(PIXELS).logits.softmax(1), network.chances()
    )


@pytest.mark.parametrize(
    ("network", "options", "message"),
    [
        (tiny_network(), {"threshold": 0.7}, "add --outputs multi-label"),
        (tiny_network(), {"outputs": "embedding", "labels": ["a", "b"]}, "labels cannot be set"),
        (Ending(lambda _, s: s, 1), {"outputs": "embedding"}, "no embedding"),
        (two_heads(), {"outputs": "embedding"}, "name the embedding"),
        (tiny_network(), {"outputs": "scores"}, "choose from: logits"),
        (tiny_network(), {"outputs": "probabilities"}, "no probabilities"),
        (tiny_network().append(nn.Sigmoid()), {"outputs": "probabilities"}, "do not add up to 1"),
        (tiny_network(), {"output": 0}, "leave output out"),
        (two_heads(), {"output": "colour"}, "no output 'colour', only breed"),
    ],
)
def test_a_statement_that_cannot_hold_is_refused(network, options, message):
    with pytest.raises(ToposentryError, match=message):
        wrap(network, **OPTIONS, **options)


def test_the_commands_take_an_output_beside_the_file_or_as_the_file(tmp_path):
    def run(command, model, *more):
        settings = "--size", "16", "--mean", "0", "--std", "1"
        result = CliRunner().invoke(app, [command, str(images), "--model", model, *settings, *map(str, more)])
        return result.exit_code

    images, stated = tmp_path / "images.npy", ("--outputs", "logits", "--output", "age")
    np.save(images, noise_images(110))
    assert run("fit", f"{__name__}:two_heads", *stated, "-o", tmp_path / "a.sentry") == 0
    assert len(Sentry.load(tmp_path / "a.sentry", two_heads()).model.labels) == 5
    assert run("attack", f"{__name__}:two_heads", *stated, "--attack", "fgsm", "-o", tmp_path / "out") == 0
    assert run("fit", "helpers:tiny_network", "--output", tmp_path / "b.sentry") == 0
    assert run("fit", "helpers:tiny_network") == 2
    assert {path.name for path in tmp_path.iterdir()} == {"images.npy", "a.sentry", "out", "b.sentry"}


def save_as_guessed(path, network, classes):
    """A file whose recipe is that of format 1, which took a model's first output for its logits."""
    recipe = wrap(Ending(lambda _, s: s, classes), **OPTIONS).recipe
    saved = {key: getattr(recipe, key) for key in ("source", "preprocess", "layers", "labels", "precision")}
    sentry = Sentry(Model(network, type(recipe)(**saved, template=None)), "low-confidence")
    sentry.fit(noise_images(110), independent=True).save(path)
    return sentry


@pytest.mark.parametrize(
    ("network", "classes", "message"),
    [
        (Ending(lambda _, s: (s - 2).sigmoid().detach(), 1), 2, "read as logits"),
        (Ending(lambda t, s: (t, s)), 12, "read as logits"),
        (Ending(lambda _, s: s.sigmoid()), 5, "read as logits"),
        (Ending(lambda _, s: normalize(s)), 5, "read as logits"),
    ],
)
def test_an_older_file_of_a_misread_model_is_refused(tmp_path, network, classes, message):
    save_as_guessed(tmp_path / "a.sentry", network, classes)
    with pytest.raises(ToposentryError, match=message):
        Sentry.load(tmp_path / "a.sentry", network)


def test_an_older_file_opens_if_its_guess_is_plausible_or_confirmed(tmp_path):
    shifted, positive = Ending(lambda _, s: s - 1), Ending(lambda _, s: s + 9)
    for network, given in ((shifted, shifted), (positive, wrap(positive, outputs="logits", **OPTIONS))):
        sentry = save_as_guessed(tmp_path / "a.sentry", network, 5)
        assert Sentry.load(tmp_path / "a.sentry", given).scan(PIXELS) == sentry.scan(PIXELS)


def test_an_older_file_with_lines_of_json_for_prompts_is_refused(tmp_path):
    model = wrap(network := tiny_network(), **OPTIONS)
    lines = tuple(json.dumps(["owl", "wren"], indent=0).splitlines())
    saved = model.recipe.source, model.preprocess, replace(model.recipe.layers, embedding=""), lines
    zero_shot = Model(network, type(model.recipe)(*saved, "a {}", "float32"), torch.eye(4))
    Sentry(zero_shot, "low-confidence").fit(noise_images(110), independent=True).save(tmp_path / "a.sentry")
    with pytest.raises(ToposentryError, match="labels file that was misread"):
        Sentry.load(tmp_path / "a.sentry", network)
