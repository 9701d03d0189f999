import json

import numpy as np
import open_clip
import pytest
import timm
import torch
from huggingface_hub import constants
from PIL import Image
from safetensors.torch import save_file
from skimage import data as photographs

from helpers import CIFAR_CLASSES, RESNET, noise_images
from toposentry import Sentry, ToposentryError, load_model
from toposentry.experiments.photographs import MODEL
from toposentry.models.labels import read_labels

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
        "vision_cfg": {"image_size": 16, "layers": 3, "width": 64, "patch_size": 8},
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
        ({}, "needs class names"),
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


def test_an_unknown_model_is_refused(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ToposentryError, match="cannot find the model"):
        load_model("nobody/no-such-model")


def test_label_files_as_editors_save_them(tmp_path):
    (tmp_path / "labels").write_bytes("\ufeff cat \r\n\r\ncafe\u0301\tau  lait\r\ncat\r\n".encode())
    assert read_labels(tmp_path / "labels") == ("cat", "caf\u00e9 au lait", "cat")
    assert read_labels(np.array(["a", "b"])) == ("a", "b")
    for encoding in ("utf-16", "utf-16-le"):
        (tmp_path / "labels").write_text("cat\ndog", encoding=encoding)
        with pytest.raises(ToposentryError, match="UTF-8"):
            read_labels(tmp_path / "labels")
