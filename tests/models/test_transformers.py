import json
import os
import string
from unittest.mock import Mock

import open_clip
import pytest
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from skimage import data as photographs

from helpers import assert_outputs_survive_saving, noise_images, outputs_of
from toposentry import Sentry, ToposentryError, load_model

# The first leaves an odd margin, which libraries split differently.
PHOTOGRAPHS = [photographs.chelsea()[:, :440].copy(), photographs.rocket()]
LABELS = ["cat", "rocket on its launch pad", "dog"]
PROMPTS = [f"a photo of a {label}" for label in LABELS]
TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
VISION = {**TOWER, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}


def save_clip(folder):
    pieces = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {piece: number for number, piece in enumerate([*pieces, "<|startoftext|>", "<|endoftext|>"])}
    text = {**TOWER, "vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53}
    hf.CLIPModel(hf.CLIPConfig(text_config=text, vision_config=VISION)).save_pretrained(folder)
    images = hf.CLIPImageProcessor(size={"shortest_edge": 35}, crop_size=32)
    hf.CLIPProcessor(images, hf.CLIPTokenizer(vocab=vocabulary, merges=[])).save_pretrained(folder)


def save_blip(folder, kind=hf.BlipForImageTextRetrieval):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(" ".join(PROMPTS).split()))]
    text = {**TOWER, "vocab_size": len(words), "bos_token_id": 2, "sep_token_id": 3, "initializer_range": 0.2}
    kind(hf.BlipConfig(text_config=text, vision_config=VISION, initializer_range=0.2)).save_pretrained(folder)
    tokenizer = hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    hf.BlipProcessor(hf.BlipImageProcessor(size={"height": 32, "width": 32}), tokenizer).save_pretrained(
        folder
    )


def save_classifier(folder, **options):
    hf.ViTForImageClassification(hf.ViTConfig(**VISION, num_labels=3)).save_pretrained(folder, **options)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def own_logits(name, **options):
    model = load_model(name, device="cpu", precision="float32", **options)
    return model, torch.cat(
        [model(torch.from_numpy(image).permute(2, 0, 1)[None]).logits for image in PHOTOGRAPHS]
    )


def their_pixels(name):
    processor = hf.AutoImageProcessor.from_pretrained(name)
    return processor([Image.fromarray(image) for image in PHOTOGRAPHS], return_tensors="pt")


def their_inputs(name, padding=True):
    return {
        **their_pixels(name),
        **hf.AutoProcessor.from_pretrained(name)(text=PROMPTS, padding=padding, return_tensors="pt"),
    }


def test_siglips_logits_equal_the_librarys():
    name = "google/siglip-base-patch16-224"
    expected = hf.SiglipModel.from_pretrained(name)(**their_inputs(name, "max_length")).logits_per_image
    torch.testing.assert_close(own_logits(name, labels=LABELS)[1], expected, atol=2e-3, rtol=0)
    assert expected.argmax(dim=1).tolist() == [0, 1]


def test_clips_logits_equal_the_librarys(tmp_path):
    save_clip(tmp_path)
    expected = hf.CLIPModel.from_pretrained(tmp_path)(**their_inputs(tmp_path)).logits_per_image
    torch.testing.assert_close(own_logits(tmp_path, labels=LABELS)[1], expected, atol=1e-4, rtol=0)
    assert expected.std(dim=1).min() > 0.01


def test_blips_logits_equal_the_librarys(tmp_path):
    save_blip(tmp_path)
    expected = hf.BlipForImageTextRetrieval.from_pretrained(tmp_path)(
        **their_inputs(tmp_path), use_itm_head=False
    )[0]
    torch.testing.assert_close(own_logits(tmp_path, labels=LABELS)[1], expected, atol=1e-5, rtol=0)
    assert expected.std(dim=1).min() > 0.001


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "shards"])
def test_a_classifiers_logits_equal_the_librarys(name, tmp_path):
    if name == "shards":
        save_classifier(name := tmp_path, max_shard_size="50KB")
    network = hf.AutoModelForImageClassification.from_pretrained(name)
    expected, (model, logits) = network(**their_pixels(name)).logits, own_logits(name)
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    assert network.config.id2label[2].startswith(model.labels[2])


@pytest.mark.parametrize(
    ("save", "detector"), [(save_clip, "default"), (save_blip, "tpsammd"), (save_classifier, "mmd")]
)
def test_a_saved_sentry_finds_its_model_again(save, detector, tmp_path):
    save(tmp_path / "model")
    sentry = Sentry(load_model(tmp_path / "model", labels=LABELS), detector).fit(noise_images(100))
    sentry.save(tmp_path / "a.sentry")
    incoming = noise_images(6, seed=1)
    assert Sentry.load(tmp_path / "a.sentry").scan(incoming) == sentry.scan(incoming)


def test_a_multi_label_classifier_gives_the_librarys_logits(tmp_path):
    save_classifier(folder := tmp_path / "model")
    change_config(folder, problem_type="multi_label_classification")
    expected = hf.AutoModelForImageClassification.from_pretrained(folder)(**their_pixels(folder)).logits
    assert_outputs_survive_saving(folder, "multi-label", PHOTOGRAPHS, expected, tmp_path)
    torch.testing.assert_close(own_logits(folder)[1], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("build", "embed"),
    [
        (lambda: hf.Dinov2Model(hf.Dinov2Config(**VISION)), lambda output: output.pooler_output),
        (lambda: hf.ViTModel(hf.ViTConfig(**VISION)), lambda output: output.pooler_output),
        (
            lambda: hf.ViTModel(hf.ViTConfig(**VISION), add_pooling_layer=False),
            lambda output: output[0][:, 0],
        ),
        (
            lambda: hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[2, 2])),
            lambda output: output.pooler_output.flatten(1),
        ),
        (
            lambda: hf.CLIPVisionModelWithProjection(hf.CLIPVisionConfig(**VISION, projection_dim=16)),
            lambda output: output.image_embeds,
        ),
    ],
    ids=["dinov2", "vit", "vit without a pooler", "resnet", "clip's tower"],
)
def test_a_backbone_gives_the_librarys_embedding(build, embed, tmp_path):
    (network := build().eval()).save_pretrained(folder := tmp_path / "model")
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    expected = embed(network(**their_pixels(folder)))
    assert_outputs_survive_saving(folder, "embedding", PHOTOGRAPHS, expected, tmp_path)


def test_dinov2_small_gives_the_librarys_embedding():
    name = "facebook/dinov2-small"
    expected = hf.AutoModel.from_pretrained(name)(**their_pixels(name)).pooler_output
    model = load_model(name, device="cpu", precision="float32")
    torch.testing.assert_close(outputs_of(model, PHOTOGRAPHS), expected, atol=2e-3, rtol=0)


def test_clip_without_labels_gives_the_librarys_embedding(tmp_path):
    save_clip(folder := tmp_path / "model")
    expected = hf.CLIPModel.from_pretrained(folder).get_image_features(**their_pixels(folder)).pooler_output
    assert_outputs_survive_saving(folder, "embedding", PHOTOGRAPHS, expected, tmp_path)


def test_missing_weights_are_an_error(tmp_path):
    save_blip(tmp_path / "captions", hf.BlipForConditionalGeneration)
    save_classifier(tmp_path / "headless")
    weights = load_file(path := tmp_path / "headless" / "model.safetensors")
    save_file({name: values for name, values in weights.items() if "classifier" not in name}, path)
    for name in ("captions", "headless"):
        with pytest.raises(ToposentryError, match="lacks"):
            load_model(tmp_path / name, labels=LABELS)


def test_an_older_weights_file_loads_but_never_runs_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save_classifier(tmp_path)
    expected, weights = own_logits(tmp_path)[1], load_file(tmp_path / "model.safetensors")
    torch.save(weights, tmp_path / "pytorch_model.bin")
    (tmp_path / "model.safetensors").unlink()
    torch.testing.assert_close(own_logits(tmp_path)[1], expected)
    torch.save({**weights, "extra": Marker()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ToposentryError, match="cannot load"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_missing_tokenizer_is_an_error(tmp_path):
    save_clip(tmp_path)
    for path in tmp_path.glob("tokenizer*"):
        path.unlink()
    with pytest.raises(ToposentryError, match="tokenizer"):
        load_model(tmp_path, labels=LABELS)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("preprocessor_config.json", {"rescale_factor": 1 / 127.5}, "cannot repeat"),
        ("preprocessor_config.json", {"resample": 0}, "cannot repeat"),
        ("config.json", {"problem_type": "regression"}, "regression"),
        ("config.json", {"quantization_config": {"quant_method": "eetq"}}, "quantised"),
        ("config.json", {"auto_map": {"AutoModelForImageClassification": "mine.MyViT"}}, "its own code"),
        ("config.json", {"_attn_implementation_internal": "someone/kernels"}, "its own code"),
    ],
)
def test_a_checkpoint_that_cannot_be_followed_is_refused(tmp_path, file, change, message):
    save_classifier(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(ToposentryError, match=message):
        load_model(tmp_path)


def change_config(folder, name="config.json", **changes):
    (folder / name).write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


@pytest.fixture
def kernel_requests(monkeypatch):
    """Stands in for each way in which transformers gets a kernel from the Hub."""
    requests = Mock(side_effect=OSError("asked the Hub for a kernel"))
    monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", requests)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", requests)
    return requests


@pytest.mark.parametrize("save", [save_classifier, save_clip])
@pytest.mark.parametrize("file", ["config.json", "config.4.0.0.json"])
def test_flash_attention_never_comes_from_the_hub(tmp_path, kernel_requests, save, file):
    save(tmp_path)
    expected = own_logits(tmp_path, labels=LABELS)[1]
    change_config(tmp_path, file, attn_implementation="flash_attention_2")
    change_config(tmp_path, configuration_files=[file])
    torch.testing.assert_close(own_logits(tmp_path, labels=LABELS)[1], expected)
    kernel_requests.assert_not_called()


def test_a_second_configuration_file_cannot_name_a_kernel(tmp_path, kernel_requests):
    save_classifier(tmp_path)
    change_config(tmp_path, "config.4.0.0.json", attn_implementation="someone/kernels")
    change_config(tmp_path, configuration_files=["config.4.0.0.json"])
    with pytest.raises(ToposentryError, match="its own code"):
        load_model(tmp_path)
    kernel_requests.assert_not_called()


def test_open_clips_text_tower_asks_for_no_kernel_either(tmp_path, kernel_requests):
    text, words = tmp_path / "text", ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "cat", "dog"]
    hf.BertConfig(**TOWER, vocab_size=len(words)).save_pretrained(text)
    hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)}).save_pretrained(tmp_path)
    config = {
        "embed_dim": 16,
        "vision_cfg": {"image_size": 16, "layers": 3, "width": 64, "patch_size": 8},
        "text_cfg": {
            "hf_model_name": str(text),
            "hf_tokenizer_name": str(text),
            "hf_model_pretrained": False,
        },
    }
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    save_file(open_clip.CustomTextCLIP(**config).state_dict(), tmp_path / "open_clip_model.safetensors")
    change_config(text, attn_implementation="flash_attention_2")
    assert own_logits(tmp_path, labels=["cat", "dog"])[1].shape == (2, 2)
    kernel_requests.assert_not_called()
