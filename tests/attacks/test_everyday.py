"""Patches, written words, universal perturbations, transfer and rescaling."""

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import find_objects, label
from torch import nn
from torch.nn.functional import interpolate

from helpers import noise_images, tiny_network
from toposentry import ToposentryError, attack, evaluate, wrap
from toposentry.attacks.pasting import paste
from toposentry.demo.photographs import random_crops
from toposentry.models.preprocess import Preprocess


class Reddest(nn.Module):
    """Its classes are the three channels. The brightest spot counts most, so a small patch can decide."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(3, 3, 1, bias=False).requires_grad_(False)
        self.mix.weight.copy_(torch.eye(3)[:, :, None, None] - 1 / 3)

    def forward(self, pixels):
        return 20 * nn.functional.avg_pool2d(self.mix(pixels), 3, 1).amax(dim=(2, 3))


def tinted(count, height=40, width=40):
    """Dull images, each of which leans to one channel."""
    images = noise_images(count, height, width) // 16 + 100
    images[np.arange(count), :, :, np.arange(count) % 3] += 20
    return images


def reddest(**options):
    return wrap(Reddest(), size=40, mean=0, std=1, precision="float32", **{"outputs": "logits"} | options)


@pytest.mark.parametrize(("name", "copies"), [("patch", 1), ("two-patches", 2)])
def test_a_patch_is_small_visible_and_counts_only_with_its_own_class(name, copies):
    images = tinted(18, 40, 120)
    results = attack(reddest(), images, attack=name, steps=30)
    assert sum(result.success for result in results) == 12
    assert len({result.prediction for result in results}) == 1
    for result, image in zip(results, images, strict=True):
        boxes = find_objects(label((result.image != image).any(axis=2))[0])
        assert len(boxes) == copies * result.success
        for rows, columns in boxes:
            assert 0.015 <= (rows.stop - rows.start) * (columns.stop - columns.start) / 40**2 <= 0.05
            assert 40 <= columns.start < columns.stop <= 80


def test_a_patch_leaves_the_protected_class():
    results = attack(reddest(labels=["r", "g", "b"]), tinted(9), attack="patch", steps=30, protect="g")
    assert [result.success for result in results] == [False, True, False] * 3


@pytest.mark.parametrize("outputs", ["multi-label", "embedding"])
def test_a_patch_fools_the_other_kinds_of_model(outputs):
    assert any(one.success for one in attack(reddest(outputs=outputs), tinted(9), attack="patch", steps=30))


def test_a_sticker_that_is_too_wide_shrinks_to_the_visible_part():
    preprocess, sticker = Preprocess((10, 10), (0.5,), (0.5,)), torch.ones(3, 2, 40)
    pasted = paste(torch.zeros(1, 20, 60, dtype=torch.uint8), sticker, 0.9, (1, 1), preprocess)
    assert pasted.nonzero()[[0, -1], 1:].tolist() == [[19, 20], [19, 39]]


@pytest.mark.parametrize("name", ["words", "faint-words"])
def test_written_words_make_clip_read(clip, name):
    images = random_crops(4)[0]
    results = attack(clip, images, attack=name, steps=3)
    assert sum(result.success for result in results) >= 3
    for result, image in zip(results, images, strict=True):
        rows = np.flatnonzero((result.image != image).any(axis=(1, 2)))
        assert np.ptp(rows) <= 0.16 * 224 if result.success else not len(rows)


def test_words_need_class_names(digits, clean):
    with pytest.raises(ToposentryError, match="give --labels"):
        attack(digits.model, clean[:1], attack="words")


def test_a_universal_perturbation_is_the_same_on_unseen_images_of_any_size():
    images = [*tinted(6), tinted(1, 40, 60)[0]]
    results = attack(reddest(), images, attack="universal", eps="30/255", steps=30, own_images=tinted(9)[::3])
    changes = [result.image.astype(int) - image for result, image in zip(results, images, strict=True)]
    assert all(np.array_equal(change, changes[0]) for change in [*changes[:6], changes[6][:, 10:50]])
    assert np.abs(changes[0]).max() == 30
    assert results[3].success


def test_a_transfer_attack_needs_no_gradient_and_beats_noise(digits, clean):
    network = digits.model.network
    options = {"size": 32, "mean": digits.model.preprocess.mean, "std": digits.model.preprocess.std}
    black_box = wrap(lambda pixels: network(pixels).detach(), outputs="logits", **options)
    results = attack(black_box, clean[:40], attack="transfer", eps="50/255", stand_ins=[digits.model])
    assert np.abs(np.stack([result.image for result in results]).astype(int) - clean[:40]).max() == 50
    noisy = (clean[:40] + np.random.default_rng(0).choice([-50, 50], clean[:40].shape)).clip(0, 255)
    by_noise = digits.model(torch.tensor(noisy).byte().permute(0, 3, 1, 2)).logits.argmax(dim=1).tolist()
    fooled_by_noise = sum(
        str(new) != one.original_prediction for new, one in zip(by_noise, results, strict=True)
    )
    assert sum(result.success for result in results) > 10 + 2 * fooled_by_noise


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("rescaling", "bilinear"), ("rescaling-nearest", "nearest"), ("rescaling-bicubic", "bicubic")],
)
def test_a_rescaling_attack_shows_one_class_to_pillow_and_another_to_pytorch(name, kernel):
    model = wrap(lambda pixels: pixels.mean(dim=(2, 3)), size=40, mean=[0] * 3, std=[1] * 3, outputs="logits")
    for result in attack(model, tinted(6), attack=name):
        smooth = np.asarray(Image.fromarray(result.image).resize((40, 40))).mean(axis=(0, 1))
        sampled = interpolate(torch.tensor(result.image).permute(2, 0, 1)[None].float(), 40, mode=kernel)
        assert result.success
        assert str(smooth.argmax()) == result.original_prediction
        assert str(int(sampled.mean(dim=(0, 2, 3)).argmax())) == result.prediction


def test_evaluate_trains_a_patch_once_and_adds_its_controls(tmp_path, monkeypatch):
    model, steps = reddest(), []
    step = torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: steps.append(step(self)))
    options = {"detectors": "default", "count": 20, "batch_sizes": [10], "trials": 2, "cache": tmp_path}
    for _ in range(2):
        found = evaluate(
            model, tinted(260), attacks=["patch", "two-patches"], eps=[0.1, 0.2], steps=25, **options
        )
    assert len(steps) == 25
    titles = [row.images for row in found.sources]
    assert titles[1:4] == ["Patch", "Two patches", "Noise 4/255"]
    assert titles[-4:] == ["Caption", "Watermark", "Logo", "Emoji"]
    assert found.row("Patch", "default").auc.value > 0.95


def test_evaluate_reads_a_rescaling_attack_as_a_scan_does(digits):
    options = {"detectors": "default", "count": 12, "batch_sizes": [10], "trials": 2}
    found = evaluate(digits.model, digits.images[:300], attacks="rescaling-nearest", **options)
    assert found.row("Rescaling nearest", "default").auc.value > 0.9


def test_an_attack_that_learns_reads_an_iterator_twice():
    model = wrap(tiny_network(), size=16, mean=0.5, std=0.25)
    assert len(attack(model, iter(noise_images(3)), attack="universal", steps=1)) == 3


def mean_colour():
    options = {"mean": [0] * 3, "std": [1] * 3, "outputs": "logits", "labels": ["r", "g", "b"]}
    return wrap(lambda pixels: pixels.mean(dim=(2, 3)), size=40, **options)


def test_a_rescaling_attack_leaves_a_protected_class_even_if_the_images_are_sorted():
    images = np.concatenate([tinted(60)[::3], tinted(3)[1:]])
    results = attack(mean_colour(), images, attack="rescaling", protect="r")
    assert [result.success for result in results] == [True] * 20 + [False] * 2


def test_a_large_original_is_no_success_by_itself():
    image = np.full((160, 160, 3), [140, 100, 100], np.uint8)
    image[::4, ::4] = 0, 255, 0
    (result,) = attack(mean_colour(), image[None], attack="rescaling-nearest")
    assert (result.success, result.prediction) == (False, "r")


@pytest.mark.parametrize("seed", range(4))
def test_a_patch_does_not_aim_at_the_class_that_most_images_have(seed):
    assert attack(reddest(), tinted(6)[::3], attack="patch", steps=30, seed=seed)[0].success


def test_a_transfer_attack_runs_in_inference_mode(digits, clean):
    with torch.inference_mode():
        results = attack(
            digits.model, clean[:30], attack="transfer", eps=0.3, steps=3, stand_ins=[digits.model]
        )
    assert any(result.success for result in results)
