import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

from helpers import noise_images, tiny_network
from toposentry import Sentry, ToposentryError, attack, wrap
from toposentry.compute import hardware
from toposentry.compute.hardware import choose_precision
from toposentry.papers.goibert.networks import lenet

PIXELS = torch.from_numpy(noise_images(5)).permute(0, 3, 1, 2) / 255
OPTIONS = {"size": 16, "mean": 0.5, "std": 0.25, "precision": "float32"}


def test_features_equal_the_modules_own():
    network = tiny_network()
    features = wrap(network, **OPTIONS)(PIXELS)
    inputs = (PIXELS - 0.5) / 0.25
    torch.testing.assert_close(features.logits, network.eval()(inputs))
    torch.testing.assert_close(features.embedding, normalize(network[:-1](inputs)))
    torch.testing.assert_close(features.hidden, network[:4](inputs).flatten(1))


def test_named_layers_are_used():
    network = tiny_network().eval()
    features = wrap(network, embedding="8", hidden="4", **OPTIONS)(PIXELS)
    torch.testing.assert_close(features.embedding, normalize(features.logits))
    torch.testing.assert_close(features.hidden, network[:5]((PIXELS - 0.5) / 0.25).flatten(1))


def test_a_large_map_is_averaged():
    network, pixels = tiny_network().eval(), torch.rand(2, 3, 32, 32)
    features = wrap(network, **OPTIONS | {"size": 32})(pixels)
    torch.testing.assert_close(features.hidden, network[:4]((pixels - 0.5) / 0.25).mean((2, 3)))


def test_a_softmax_at_the_end_is_undone():
    plain, squashed = (
        wrap(tiny_network().append(last), **OPTIONS) for last in (nn.Identity(), nn.Softmax(1))
    )
    torch.testing.assert_close(squashed(PIXELS).logits, plain(PIXELS).logits.log_softmax(1))


@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid()])
def test_a_single_output_is_two_classes(last):
    network = tiny_network().append(nn.Linear(4, 1)).eval()
    expected = network((PIXELS - 0.5) / 0.25).sigmoid()[:, 0]
    torch.testing.assert_close(
        wrap(network.append(last), **OPTIONS)(PIXELS).logits.softmax(1)[:, 1], expected
    )


def test_the_module_is_left_as_it_was_found():
    network = tiny_network()
    network[7].eval()
    before = copy.deepcopy(network)
    model = wrap(network, **{**OPTIONS, "precision": "bfloat16"})
    Sentry(model).fit(noise_images(100)).scan(noise_images(2, seed=1))
    attack(model, noise_images(2))
    torch.testing.assert_close(network.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [part.training for part in network.modules()] == [part.training for part in before.modules()]
    assert all(weight.requires_grad and weight.grad is None for weight in network.parameters())
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in network.modules())


def test_bfloat16_is_close_to_float32_but_really_used():
    exact, half = (
        wrap(tiny_network(), **{**OPTIONS, "precision": name})(PIXELS) for name in ("fp32", "bf16")
    )
    # This network's classes are all close calls, whose logits come from a pass in float32.
    assert 0 < (exact.embedding - half.embedding).abs().max() < 0.02


@pytest.mark.parametrize(
    ("flag", "expected"), [("avx2", "float32"), ("avx512_bf16", "bfloat16"), ("amx_bf16", "bfloat16")]
)
def test_bfloat16_is_chosen_only_where_native(monkeypatch, flag, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {flag: True})
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    monkeypatch.setattr(hardware, "has_native_bfloat16", hardware.has_native_bfloat16.__wrapped__)
    assert choose_precision("auto", torch.device("cpu")) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 4}, "failed on images of shape"),
        ({"mean": (0.5, 0.5)}, "one value a channel"),
        ({"hidden": "convolution"}, "no layer 'convolution'"),
        ({"labels": ["a", "b"]}, "2 labels for a model with 4 classes"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ToposentryError, match=message):
        wrap(tiny_network(), **{**OPTIONS, **options})


def test_a_thin_network_keeps_its_second_map_whole():
    network, pixels = lenet(10), torch.rand(2, 1, 28, 28)
    model = wrap(network, size=28, mean=0, std=1, precision="float32")
    torch.testing.assert_close(model(pixels).hidden, network[:4](pixels).flatten(1))
