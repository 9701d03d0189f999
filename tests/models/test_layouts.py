import pytest
import timm
import torch
import transformers as hf
from timm.models.mlp_mixer import Affine, ResBlock
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d, normalize

from toposentry import wrap


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def features_and_activations(network, size, layer):
    model = wrap(
        network, size=size, mean=(0,) * 3, std=(1,) * 3, hidden=layer, embedding=layer, precision="fp32"
    )
    pixels, seen = torch.rand(2, 3, *size), []
    features = model(pixels, [layer])
    with network.get_submodule(layer).register_forward_hook(lambda _, __, output: seen.append(output)):
        network.eval()(pixels)
    return features, seen[0][0] if isinstance(seen[0], tuple) else seen[0]


@pytest.mark.parametrize("size", [(32, 48), (48, 32), (32, 32), (40, 40), (40, 48)])
@pytest.mark.parametrize("axis", [1, 3])
def test_channels_are_found_whatever_the_sizes(size, axis):
    network = nn.Sequential(
        nn.Conv2d(3, 32, 1),
        Step(lambda maps: maps.relu().movedim(1, axis).contiguous()),
        Step(lambda maps: maps.movedim(axis, 1).amax((2, 3))),
        nn.Linear(32, 3),
    )
    features, maps = features_and_activations(network, size, "1")
    maps = maps.movedim(axis, 1)
    torch.testing.assert_close(features.hidden, maps.mean((2, 3)))
    torch.testing.assert_close(features.embedding, normalize(maps.mean((2, 3))))
    torch.testing.assert_close(features.taps[0], adaptive_avg_pool2d(maps, 8).flatten(1))


@pytest.mark.parametrize("layer", ["patch_embed", "layers.0.blocks.0", "layers.1.blocks.0"])
def test_a_swin_map_need_not_be_square(layer):
    shape = {"embed_dim": 32, "depths": (1, 1), "num_heads": (2, 2), "window_size": 4}
    network = timm.models.SwinTransformer(img_size=(32, 128), num_classes=3, **shape)
    features, maps = features_and_activations(network, (32, 128), layer)
    torch.testing.assert_close(features.hidden, maps.mean((1, 2)))


def test_convnext_has_both_layouts():
    network = timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(32, 32, 32, 32), num_classes=3)
    for layer, positions in (
        ("stages.0.blocks.0", (2, 3)),
        ("stages.0.blocks.0.mlp", (1, 2)),
        ("stem.1", (2, 3)),
    ):
        features, maps = features_and_activations(network, (128, 128), layer)
        torch.testing.assert_close(features.hidden, maps.mean(positions))


@pytest.mark.parametrize(("size", "has_token"), [((16, 16), True), ((16, 32), True), ((16, 24), False)])
def test_tokens_give_their_class_token_only_if_there_is_one(size, has_token):
    shape = {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2, "num_classes": 3}
    pooling = "token" if has_token else "avg"
    network = timm.models.VisionTransformer(size, class_token=has_token, global_pool=pooling, **shape)
    features, tokens = features_and_activations(network, size, "blocks.0")
    torch.testing.assert_close(features.hidden, tokens[:, 0] if has_token else tokens.mean(1))


def test_a_mixers_tokens_are_not_taken_for_channels():
    network = timm.models.MlpMixer(
        3, 64, num_blocks=2, embed_dim=24, mlp_ratio=4, block_layer=ResBlock, norm_layer=Affine
    )
    features, tokens = features_and_activations(network, (64, 64), "blocks.1")
    torch.testing.assert_close(features.hidden, tokens.mean(1))


def test_merged_tokens_are_averaged():
    config = hf.SwinConfig(image_size=(32, 48), embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=2)
    network = hf.SwinForImageClassification(config)
    features, tokens = features_and_activations(network, (32, 48), "swin.encoder.layers.1.blocks.0")
    torch.testing.assert_close(features.hidden, tokens.mean(1))
