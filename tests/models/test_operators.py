from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import gelu, linear, scaled_dot_product_attention

from toposentry import Model, load_model, prune, wrap
from toposentry.compute.hardware import has_onednn
from toposentry.demo.photographs import random_crops
from toposentry.models.backends.fast_cpu import int8
from toposentry.models.backends.fast_cpu.elementwise import gate_, softmax_
from toposentry.models.backends.fast_cpu.operators import FastOperators
from toposentry.models.loaders.second_models import DEFAULT, load_second_model

pytestmark = pytest.mark.skipif(not has_onednn(), reason="needs an x86 processor")
PHOTOGRAPHS = torch.from_numpy(random_crops(6)[0]).permute(0, 3, 1, 2)


def error(found, expected):
    return float((found.float() - expected).detach().norm() / expected.detach().norm())


def variant(model, **recipe):
    return Model(model.network, replace(model.recipe, **recipe), model.class_vectors)


def product(inputs, weight, bias=None):
    return int8.decode(int8.multiply(inputs, int8.Int8Weight.of(weight), bias))


@given(st.integers(1, 20), st.sampled_from([16, 48, 768]), st.sampled_from([1e-12, 1, 1e12]))
def test_an_int8_product_is_close_at_any_scale(rows, width, scale):
    torch.manual_seed(rows)
    inputs, weight, bias = torch.randn(rows, width) * scale, torch.randn(40, width), torch.randn(40) * scale
    assert error(product(int8.encode(inputs), weight, bias), linear(inputs, weight, bias)) < 0.02


def test_the_largest_products_do_not_overflow():
    """Both rows rotate to equal values, which all get the highest code."""
    row = torch.zeros(1, 64)
    row[0, :4] = 1
    assert (int8.encode(row).codes == 255).all()
    assert error(product(int8.encode(row), row), row @ row.T) < 0.02


def test_a_huge_channel_does_not_take_all_the_levels():
    torch.manual_seed(0)
    inputs, weight = torch.randn(9, 768), torch.randn(40, 768)
    inputs[:, 5], weight[:, 5] = 100, 0
    plain = (inputs * 1.27).round() / 1.27 @ weight.T
    assert (
        error(product(int8.encode(inputs), weight), inputs @ weight.T) < error(plain, inputs @ weight.T) / 2.5
    )


@given(st.integers(1, 130), st.sampled_from([-1e4, -3, 0, 50]), st.sampled_from([0.1, 30]))
def test_softmax_and_the_gate_are_torch_s_to_one_rounding(width, centre, spread):
    torch.manual_seed(width)
    values = (centre + spread * torch.randn(2, 3, width)).bfloat16()
    values[0, 1, 0] = torch.nan
    wide, options = values.float(), {"rtol": 0.005, "atol": 1e-20, "equal_nan": True}
    torch.testing.assert_close(softmax_(values.clone(), 0.3).float(), (0.3 * wide).softmax(dim=2), **options)
    torch.testing.assert_close(gate_(values, 1.7).float(), wide * (1.7 * wide).sigmoid(), **options)


def test_zero_stays_zero_and_nan_stays_in_its_row():
    inputs = torch.zeros(2, 32)
    inputs[1, 7] = torch.nan
    found = product(int8.encode(inputs), torch.ones(3, 32))
    assert not found[0].any()
    assert found[1].isnan().all()


@pytest.mark.parametrize(
    ("numbers", "function"),
    [((1.702, 0), lambda x: x * (1.702 * x).sigmoid()), ((1.5957691, 0.0713548), gelu)],
)
def test_the_fused_steps_match_torch(numbers, function):
    torch.manual_seed(0)
    inputs, norm, eye = 3 + 2 * torch.randn(9, 64), nn.LayerNorm(64), torch.eye(64)
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    active = int8.activate(int8.multiply(int8.encode(inputs, norm), int8.Int8Weight.of(eye), None), *numbers)
    assert error(product(active, eye), function(norm(inputs))) < 0.02


@pytest.mark.parametrize(("arithmetic", "bound"), [("float32", 1e-5), ("bfloat16", 0.02)])
def test_outputs_and_gradients_match_plain_torch(arithmetic, bound):
    torch.manual_seed(0)
    patches, layer = nn.Conv2d(3, 32, 4, 4).requires_grad_(False), nn.Linear(32, 96).requires_grad_(False)
    images, weights = torch.randn(2, 3, 12, 8, requires_grad=True), {}

    def run():
        heads = layer(patches(images).flatten(2).mT).view(2, 6, 3, 4, 8).permute(2, 0, 3, 1, 4)
        outputs = scaled_dot_product_attention(*heads, scale=2.0)
        return outputs, torch.autograd.grad(outputs.square().sum(), images)[0]

    with FastOperators(weights, arithmetic):
        found = run()
    assert len(weights) == 2
    assert max(map(error, found, run(), strict=False)) < bound


@torch.no_grad()
def test_changed_and_pruned_weights_are_not_stale():
    torch.manual_seed(0)
    network, inputs, weights = nn.Sequential(nn.Linear(32, 32)), torch.randn(4, 32), {}
    for change in (lambda: None, network[0].weight.neg_, lambda: prune(network, 0.8)):
        change()
        with FastOperators(weights, "bfloat16"):
            found = network(inputs)
        assert error(found, network(inputs)) < 0.02


@torch.no_grad()
def test_clip_in_int8_is_near_float32_and_alike_in_any_batch(clip):
    exact, embed_views = (
        clip(PHOTOGRAPHS).embedding,
        variant(clip, precision="bfloat16", int8_views=True).embed_views,
    )
    together = embed_views(PHOTOGRAPHS).embedding
    assert 0.005 < (together - exact).norm(dim=1).max() < 0.08
    assert (embed_views(PHOTOGRAPHS[2:3]).embedding - together[2]).norm() < 1e-4


@torch.no_grad()
def test_a_corner_is_the_whole_image_without_its_other_patches(clip):
    tower = clip.network
    kept = [0, *(1 + np.arange(49).reshape(7, 7)[:6, :6].ravel())]
    tokens = super(type(tower), tower)._embeds(clip.backend.inputs(PHOTOGRAPHS[:2], clip.preprocess))[:, kept]
    expected = tower._pool(tower.transformer(tokens))[0] @ tower.proj
    torch.testing.assert_close(
        clip.embed_views(PHOTOGRAPHS[:2], 6 / 7).embedding,
        nn.functional.normalize(expected),
        atol=1e-4,
        rtol=0,
    )


def test_a_gradient_passes_straight_through_int8(clip):
    pixels, model = (PHOTOGRAPHS[:2] / 255).requires_grad_(), variant(clip, int8_views=True)
    found = model.embed_views(pixels)
    assert error(found.embedding, model.embed_views(pixels.detach()).embedding) < 0.06
    gradients = (
        torch.autograd.grad(one.logits[:, 0].sum(), pixels)[0].flatten(1) for one in (found, clip(pixels))
    )
    assert torch.cosine_similarity(*gradients).min() > 0.85


@given(st.sampled_from([1, 3]), st.integers(1, 2), st.booleans(), st.sampled_from([1e-9, 1, 1e9]))
def test_an_int8_convolution_is_close_and_alike_in_any_batch(side, stride, is_last, scale):
    torch.manual_seed(side)
    layer = nn.Conv2d(32, 24, side, stride, side // 2).requires_grad_(False)
    maps = torch.randn(3, 32, 9, 8).relu() * torch.tensor([1, scale, 0]).view(3, 1, 1, 1)
    maps = (maps.contiguous(memory_format=torch.channels_last) if is_last else maps).requires_grad_()
    with FastOperators({}, "int8"):
        found, alone, signed = layer(maps), layer(maps[:1]), layer(maps - 1)
    expected, upstream = layer(maps), torch.randn_like(found)
    assert 1e-4 < error(found[0], expected[0]) < 0.03
    assert max(map(error, found, expected, strict=True)) < 0.03
    assert found.stride() == expected.stride()
    torch.testing.assert_close(alone[0], found[0])
    assert torch.equal(signed, layer(maps - 1))
    assert error(*(torch.autograd.grad(one, maps, upstream)[0] for one in (found, expected))) < 1e-5


@torch.no_grad()
def test_a_nan_passes_through_an_int8_convolution():
    maps = torch.rand(2, 32, 4, 4)
    maps[1, 0, 0, 0] = torch.nan
    with FastOperators({}, "int8"):
        assert nn.Conv2d(32, 4, 1)(maps).isnan().flatten(1).any(dim=1).tolist() == [False, True]


@torch.no_grad()
def test_your_own_module_gets_int8_views_only_by_default_and_keeps_its_own_pass():
    loaded = load_model("timm/resnet18.a1_in1k", precision="float32")
    options = {"size": 224, "mean": loaded.preprocess.mean, "std": loaded.preprocess.std}
    exact, model = wrap(loaded.network, precision="float32", **options), wrap(loaded.network, **options)
    assert not exact.recipe.int8_views
    assert model.recipe.int8_views == (model.recipe.precision == "float32")
    model = variant(exact, int8_views=True)
    assert torch.equal(model(PHOTOGRAPHS).logits, exact(PHOTOGRAPHS).logits)
    assert 0.005 < error(model.embed_views(PHOTOGRAPHS).embedding, exact(PHOTOGRAPHS).embedding) < 0.08


class Unusual(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.head, self.body = (
            head,
            nn.Sequential(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU()),
        )
        self.last = nn.Linear(32, 5)

    def forward(self, images):
        return self.head(self.body(images).amax(dim=(2, 3)), self.last)


@torch.no_grad()
@pytest.mark.parametrize(
    "head",
    [
        lambda x, last: torch.autocast("cpu", torch.bfloat16)(last)(x).float(),
        lambda x, last: last(x) + linear(x, last.weight[0])[:, None],
        lambda x, last: last(x) + linear(x, last.weight, last.bias[None]),
        lambda x, last: last(x) + linear(x, last.weight, last.bias[:1]),
        lambda x, last: last(x) + last(x[:0]).sum(),
    ],
    ids=["autocast", "vector weight", "row bias", "scalar bias", "empty batch"],
)
def test_unusual_calls_in_your_own_module_keep_their_meaning_in_int8(head):
    torch.manual_seed(0)
    model = variant(
        wrap(Unusual(head), size=96, mean=0.5, std=0.25, outputs="logits", precision="float32"),
        int8_views=True,
    )
    assert error(model.embed_views(PHOTOGRAPHS).logits, model(PHOTOGRAPHS).logits) < 0.05


@torch.no_grad()
def test_a_negative_value_in_one_image_changes_no_other():
    maps, layer = torch.rand(2, 32, 4, 4), nn.Conv2d(32, 4, 1)
    maps[1, 0, 0, 0] = -1
    with FastOperators({}, "int8"):
        torch.testing.assert_close(layer(maps), torch.cat([layer(maps[:1]), layer(maps[1:])]))


@torch.no_grad()
def test_the_default_second_model_runs_in_int8_near_float32(clip):
    assert not load_second_model(DEFAULT, clip).recipe.int8_views
    second = load_second_model(DEFAULT, variant(clip, is_precision_named=False))
    assert 0.005 < error(second.embed_views(PHOTOGRAPHS).embedding, second(PHOTOGRAPHS).embedding) < 0.15


def test_threads_get_their_number_back(clip):
    """A pass limits each of its threads to one core, which would not show in a process with one thread."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch.inference_mode():
            clip(PHOTOGRAPHS)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
