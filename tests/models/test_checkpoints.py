import json
from unittest.mock import Mock

import open_clip
import pytest
import timm
import torch
from huggingface_hub import close_session, constants
from huggingface_hub.errors import GatedRepoError
from PIL import Image
from safetensors.torch import save_file
from skimage import data as photographs
from timm.models._hub import save_for_hf

from helpers import CIFAR_CLASSES, RESNET, assert_outputs_survive_saving, noise_images, save_small_clip
from toposentry import Model, Sentry, ToposentryError, load_model
from toposentry.demo.photographs import MODEL

PHOTOGRAPHS = [photographs.chelsea(), photographs.rocket(), photographs.astronaut()[::16, ::16].copy()]


def logits_of(model):
    return torch.cat([model(torch.from_numpy(image).permute(2, 0, 1)[None]).logits for image in PHOTOGRAPHS])


@pytest.mark.parametrize("name", [MODEL, "timm/resnet50_clip.openai"])
@torch.no_grad()
def test_zero_shot_logits_equal_open_clips(name):
    model = load_model(name, labels=CIFAR_CLASSES, device="cpu", precision="float32")
    clip, transform = open_clip.create_model_from_pretrained(f"hf-hub:{name}")
    tokens = open_clip.get_tokenizer(f"hf-hub:{name}")([f"a photo of a {label}" for label in CIFAR_CLASSES])
    inputs = torch.stack([transform(Image.fromarray(image)) for image in PHOTOGRAPHS])
    expected = clip.eval().get_logits(inputs, tokens)[0]
    torch.testing.assert_close(logits_of(model), expected, atol=2e-3, rtol=0)
    # A pass that records gradients takes another route through the activation.
    pixels = model.preprocess.resize(torch.from_numpy(PHOTOGRAPHS[0]).permute(2, 0, 1)[None]) / 255
    with torch.enable_grad():
        torch.testing.assert_close(model(pixels.requires_grad_()).logits, expected[:1], atol=2e-3, rtol=0)


@torch.no_grad()
def test_classifier_logits_equal_timms(resnet):
    network = timm.create_model(f"hf-hub:{RESNET}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.fromarray(image)) for image in PHOTOGRAPHS]))
    torch.testing.assert_close(logits_of(resnet), expected, atol=1e-3, rtol=0)
    assert "cat" in resnet.labels[expected[0].argmax()] or resnet.labels[expected[0].argmax()] == "tabby"


def test_layers_are_found(clip, resnet):
    assert clip.recipe.layers.hidden == "transformer.resblocks.3"
    assert (resnet.recipe.layers.embedding, resnet.recipe.layers.hidden) == ("fc:input", "layer2.0")


@pytest.fixture
def folder(tmp_path):
    """A tiny open_clip checkpoint."""
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 56, "layers": 3, "width": 64, "patch_size": 8},
        "text_cfg": {"width": 16, "heads": 2, "layers": 1},
    }
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CLIP(**config).state_dict(), tmp_path / "model" / "open_clip_model.safetensors")
    return tmp_path / "model"


def test_a_folder_is_found_again_or_named_anew(folder, tmp_path):
    sentry = Sentry(load_model(folder, labels=["cat", "dog"])).fit(noise_images(100))
    sentry.save(tmp_path / "a.sentry")
    incoming = noise_images(3, seed=1)
    assert Sentry.load(tmp_path / "a.sentry").scan(incoming) == sentry.scan(incoming)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(ToposentryError, match="is gone"):
        Sentry.load(tmp_path / "a.sentry")
    assert Sentry.load(tmp_path / "a.sentry", moved).scan(incoming) == sentry.scan(incoming)
    for options, message in (({"labels": ["cat", "fox"]}, "labels"), ({"template": "a {}"}, "template")):
        with pytest.raises(ToposentryError, match=message):
            Sentry.load(tmp_path / "a.sentry", load_model(moved, **{"labels": ["cat", "dog"], **options}))


def test_missing_weights_are_an_error_rather_than_random(folder):
    weights = folder / "open_clip_model.safetensors"
    save_file({"logit_scale": torch.ones(())}, weights)
    with pytest.raises(ToposentryError, match="cannot load"):
        load_model(folder, labels=["cat", "dog"])
    weights.rename(folder / "open_clip_pytorch_model.bin")
    with pytest.raises(ToposentryError, match="safetensors"):
        load_model(folder, labels=["cat", "dog"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": "logits"}, "needs class names"),
        ({"labels": ["cat"]}, "at least two"),
        ({"labels": "absent.txt"}, "cannot read the labels file"),
        ({"labels": ["a", "b"], "template": "a photo"}, "has no {}"),
        ({"labels": ["a", "b"], "size": 32}, "own preprocessing"),
        ({"device": "abacus"}, "cannot use device"),
        ({"precision": "int3"}, "unknown precision"),
    ],
)
def test_bad_options_are_refused(folder, options, message):
    with pytest.raises(ToposentryError, match=message):
        load_model(folder, **options)


def test_clip_has_no_threshold_for_each_label(folder):
    with pytest.raises(ToposentryError, match="only rank the labels"):
        load_model(folder, labels=["cat", "dog"], outputs="multi-label")


def test_a_download_survives_a_timeout_of_decades(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    # An open connection would be used again, and only a new one fails.
    close_session()
    assert len(load_model(RESNET).labels) == 1_000


def test_an_unknown_model_is_refused(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ToposentryError, match="cannot find the model"):
        load_model("nobody/no-such-model")


@pytest.mark.parametrize("step", ["snapshot_download", "hf_hub_download"])
def test_a_gated_model_is_called_gated(folder, monkeypatch, step):
    def refuse(*_, **__):
        raise GatedRepoError("403", response=Mock(headers={}))

    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: folder)
    monkeypatch.setattr(f"huggingface_hub.{step}", refuse)
    with pytest.raises(ToposentryError, match=r"is gated; accept its terms.*HF_TOKEN"):
        load_model("someone/private-eye", labels=["cat", "dog"])


def test_open_clips_own_tower_gives_the_fitted_scores_and_is_left_alone(folder, tmp_path):
    sentry = Sentry(load_model(folder, labels=["cat", "dog"], precision="float32")).fit(
        noise_images(110, 56, 56)
    )
    sentry.save(tmp_path / "a.sentry")
    visual, incoming = open_clip.create_model(f"local-dir:{folder}").visual, noise_images(3, 56, 56, seed=1)

    def state():
        modules = [(type(module), module.training) for module in visual.modules()]
        return modules, [(weight.requires_grad, weight.stride()) for weight in visual.parameters()]

    before = state()
    assert Sentry.load(tmp_path / "a.sentry", visual).scan(incoming) == sentry.scan(incoming)
    assert state() == before
    with pytest.raises(ToposentryError, match="corner"):
        Model(visual, sentry.model.recipe, sentry.model.class_vectors).embed_views(
            torch.rand(1, 3, 56, 56), 6 / 7
        )


def save_timm(folder, classes, **config):
    network = timm.create_model("test_resnet", num_classes=classes)
    network.pretrained_cfg["input_size"] = (3, 48, 48)
    save_for_hf(network, folder, model_config=config, safe_serialization=True)


@torch.no_grad()
def test_a_timm_checkpoint_without_classes_gives_timms_embedding(tmp_path):
    save_timm(folder := tmp_path / "model", 0)
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(Image.fromarray(image)) for image in PHOTOGRAPHS]))
    assert_outputs_survive_saving(folder, "embedding", PHOTOGRAPHS, expected, tmp_path)
    with pytest.raises(ToposentryError, match="no classifier head"):
        load_model(folder, outputs="logits")


@torch.no_grad()
def test_clip_without_labels_gives_open_clips_embedding(folder, tmp_path):
    clip, transform = open_clip.create_model_from_pretrained(f"local-dir:{folder}")
    inputs = torch.stack([transform(Image.fromarray(image)) for image in PHOTOGRAPHS])
    expected = clip.eval().encode_image(inputs, normalize=False)
    assert_outputs_survive_saving(folder, "embedding", PHOTOGRAPHS, expected, tmp_path)


def test_timms_label_names_may_be_a_mapping_with_gaps(tmp_path):
    save_timm(tmp_path, 4, label_names={3: "owl", 0: "wren", 1: "rook"})
    assert load_model(tmp_path).labels == ("wren", "rook", "2", "owl")


def test_opening_a_clip_sentry_builds_no_text_tower(tmp_path, monkeypatch):
    save_small_clip(tmp_path / "clip")
    sentry = Sentry(load_model(tmp_path / "clip", labels=["cat", "dog"])).fit(noise_images(110))
    sentry.save(tmp_path / "a.sentry")
    monkeypatch.setattr(open_clip, "create_model", Mock(side_effect=AssertionError))
    assert Sentry.load(tmp_path / "a.sentry").scan(noise_images(3, seed=1)) == sentry.scan(
        noise_images(3, seed=1)
    )
