import json
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from pyautoattack.autopgd_base import APGDAttack, APGDAttack_targeted
from pyautoattack.square import SquareAttack
from torch import nn
from torch.nn.functional import cross_entropy

from helpers import noise_images, save_images, tiny_network
from toposentry import ToposentryError, attack, wrap
from toposentry.attacks import save_attacks
from toposentry.attacks.registry import ATTACKS
from toposentry.attacks.settings import AttackSettings, whole_levels
from toposentry.images import ImageStream


def predictions(model, images):
    logits = model(torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2)).logits
    return [model.labels[index] for index in logits.argmax(1)]


# The attacks without a budget, and the transfer attack, are in test_everyday.py.
@pytest.mark.parametrize(
    "name", [name for name in ATTACKS if ATTACKS[name].has_budget and name != "transfer"]
)
def test_every_attack_keeps_the_contract(digits, clean, name):
    steps = {"apgd": 10, "autoattack": 5, "square": 300, "cw": 30, "deepfool": 10, "boundary": 300}
    steps = (
        steps | {"hopskipjump": 3, "nes": 300, "simba": 150, "universal": 40, "robust-universal": 40}
    ).get(name)
    # Every image that survives AutoAttack's first parts would cost 5,000 queries.
    levels = (
        76 if name in ("autoattack", "targeted", "embedding", "nes", "universal", "robust-universal") else 25
    )
    # Boundary shortens the Euclidean distance and is cut to the budget at the end, so a small one undoes it.
    eps = f"{(levels := 153 if name in ('boundary', 'hopskipjump') else levels)}/255"
    results = attack(digits.model, clean[:40], attack=name, eps=eps, steps=steps)
    images = np.stack([result.image for result in results])
    assert images.dtype == np.uint8
    assert np.abs(images.astype(int) - clean[:40]).max() == levels
    before, after = predictions(digits.model, clean[:40]), predictions(digits.model, images)
    assert [(result.original_prediction, result.prediction) for result in results] == list(
        zip(before, after, strict=True)
    )
    assert [result.success for result in results] == list(np.array(before) != np.array(after))
    assert np.mean([result.success for result in results]) > (0.6 if name == "boundary" else 0.3)
    # Carlini and Wagner's change of variables puts black infinitely far away.
    assert name == "cw" or images[clean[:40] == 0].any()


@pytest.mark.parametrize("name", ["pgd", "minimal", "cw", "deepfool"])
def test_black_can_be_spared(digits, clean, name):
    results = attack(digits.model, clean[:12], attack=name, eps=0.5, steps=30, spare_black=True)
    assert not np.stack([result.image for result in results])[clean[:12] == 0].any()
    assert np.mean([result.success for result in results]) > 0.5


@pytest.mark.parametrize(("name", "steps"), [("minimal", 60), ("deepfool", 20)])
def test_minimal_attacks_stop_near_the_boundary(digits, clean, name, steps):
    results = attack(digits.model, clean[:8], attack=name, eps=0.99, steps=steps)
    images = np.stack([result.image for result in results])
    assert all(result.success for result in results)
    best = digits.model(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.topk(2).values
    assert 0.01 < (best[:, 0] - best[:, 1]).median() < 1.5


@pytest.mark.parametrize(
    ("name", "steps", "slack"),
    [("minimal", 100, 3), ("deepfool", 20, 2), ("cw", 200, 7), ("boundary", 3_000, 20)],
)
def test_minimal_attacks_find_the_distance_to_a_linear_boundary(name, steps, slack):
    """That distance is the logits' gap over the length of its gradient. All distances are in levels.

    Boundary starts over 200 levels away and walks back at random, so it ends further out than the others.
    """
    images = np.random.default_rng(0).integers(80, 176, (12, 4, 4, 1), np.uint8)
    normal = np.linspace(-8, 8, 16)
    layer = torch.nn.Linear(16, 2, bias=False)
    layer.weight.data = torch.tensor(np.array([normal, -normal])).float()
    model = wrap(torch.nn.Sequential(torch.nn.Flatten(), layer), size=4, mean=0.5, std=1, precision="float32")
    results = attack(model, images, attack=name, eps=0.99, steps=steps)
    assert all(result.success for result in results)
    moved = np.stack([result.image for result in results]).astype(int) - images
    shortest = np.abs(images.reshape(12, 16) @ normal) / np.linalg.norm(normal)
    excess = np.linalg.norm(moved.reshape(12, 16), axis=1) - shortest
    assert 0 < excess.min() <= np.median(excess) < slack


def test_an_attack_that_cannot_spare_black_says_so(digits, clean):
    with pytest.raises(ToposentryError, match="square cannot spare"):
        attack(digits.model, clean[:1], attack="square", spare_black=True)


@pytest.mark.parametrize("name", ["apgd", "autoattack", "square", "cw"])
def test_libraries_take_mixed_sizes_and_two_names_and_leave_no_trace(name):
    network = tiny_network()
    with torch.no_grad():
        # Close to a tie between the two names, so that every attack ends soon.
        network[-1].bias -= network.eval()(torch.rand(8, 3, 16, 16) * 4 - 2).mean(0)
    model = wrap(network.train(), size=16, mean=0.5, std=0.25, labels=list("abab"))
    images, state = [*noise_images(2, 20, 30), noise_images(1)[0]], torch.get_rng_state()
    with torch.inference_mode():
        results = attack(model, images, attack=name, eps=0.3, steps=400 if name == "cw" else 20)
    assert [result.image.shape for result in results] == [image.shape for image in images]
    assert any(result.success for result in results)
    # What a library counts as a success is one in the saved file, and a failure is the original.
    assert [result.success for result in results] == [
        (r.image != i).any() for r, i in zip(results, images, strict=True)
    ]
    assert network.training
    assert all(parameter.grad is None for parameter in network.parameters())
    assert torch.equal(state, torch.get_rng_state())


def test_autoattack_goes_on_to_its_later_parts(digits, clean, monkeypatch):
    monkeypatch.setattr(APGDAttack, "perturb", lambda _, images, classes: images)
    assert all(
        result.success for result in attack(digits.model, clean[:4], attack="autoattack", eps=0.3, steps=10)
    )
    monkeypatch.setattr(APGDAttack_targeted, "perturb", lambda _, images, classes: images)
    monkeypatch.setattr(SquareAttack, "perturb", lambda _, images, classes: images)
    assert all(
        result.success for result in attack(digits.model, clean[:4], attack="autoattack", eps=0.3, steps=10)
    )


def test_carlini_wagner_changes_less_than_pgd(digits, clean):
    cw, pgd = (attack(digits.model, clean[:8], attack=name, eps=0.2, steps=60) for name in ("cw", "pgd"))
    sizes = [np.linalg.norm([r.image.astype(int) for r in results] - clean[:8]) for results in (cw, pgd)]
    assert np.mean([result.success for result in cw]) > 0.5
    assert sizes[0] < sizes[1] / 2


def test_a_missing_library_gives_the_command(digits, clean, monkeypatch):
    monkeypatch.setitem(sys.modules, "foolbox", None)
    with pytest.raises(ToposentryError, match=r'pip install "foolbox>=.*" "pyautoattack>=.*"$'):
        attack(digits.model, clean[:1], attack="cw")


def test_fgsm_is_the_sign_of_the_cross_entropys_gradient():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 5)).double()
    images = noise_images(3)
    pixels = (torch.from_numpy(images).permute(0, 3, 1, 2).double() / 255).requires_grad_()
    logits = network(pixels)
    cross_entropy(logits, logits.argmax(1)).backward()
    expected = (images + 3 * pixels.grad.sign().permute(0, 2, 3, 1).numpy()).clip(0, 255)
    model = wrap(network, size=16, mean=(0, 0, 0), std=(1, 1, 1), precision="float32")
    with torch.inference_mode():
        found = [result.image for result in attack(model, images, attack="fgsm", eps="3/255")]
    assert np.mean(found != expected) < 1e-3


def test_images_keep_their_own_size_unless_asked():
    model = wrap(tiny_network(), size=16, mean=0.5, std=0.25)
    images = [noise_images(1, 20, 30)[0], noise_images(1, 9, 9, channels=1)[0]]
    assert [result.image.shape for result in attack(model, images)] == [(20, 30, 3), (9, 9, 3)]
    assert [result.image.shape for result in attack(model, images, at_input_size=True)] == [(16, 16, 3)] * 2


def test_the_seed_decides_the_random_start(digits, clean):
    first, again, other = (attack(digits.model, clean[0], seed=seed, steps=3)[0].image for seed in (0, 0, 1))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


def test_the_folder_is_lossless_and_keeps_images_of_one_name_apart(digits, clean, tmp_path):
    sources = [*save_images(tmp_path / "a", clean[:3]), *save_images(tmp_path / "b", clean[3:6])]
    settings, folder = AttackSettings("pgd", 20, 10, at_input_size=False, seed=0), tmp_path / "out"
    save_attacks(digits.model, ImageStream(sources), settings, folder)
    rows = json.loads((folder / "manifest.json").read_text())["images"]
    for row, result in zip(rows, attack(digits.model, sources, eps=20 / 255), strict=True):
        np.testing.assert_array_equal(Image.open(folder / row["path"]), result.image[:, :, 0])
        assert (row["source"], row["success"]) == (result.source, result.success)
    with pytest.raises(ToposentryError, match="not empty"):
        save_attacks(digits.model, ImageStream(sources), settings, folder)


def test_budgets_are_floored_to_whole_levels():
    assert [whole_levels(level / 255) for level in range(1, 255)] == list(range(1, 255))
    assert [whole_levels(eps) for eps in ("4/255", "4 / 255", "0.03", "0.0157", 0.1)] == [4, 4, 7, 4, 25]
    for eps in ("4", "0", "0.001", "-4/255", "1/0", "nan", "four"):
        with pytest.raises(ToposentryError, match="such as 4/255"):
            whole_levels(eps)
