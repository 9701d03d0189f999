"""One table of backends goes through one contract, with the digit CNN behind each."""

import pickle
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn.functional import normalize
from typer.testing import CliRunner

import fixed_digits
from exports import assert_same_features, export_onnx, export_program, export_pt2
from helpers import RESNET, save_images
from toposentry import Sentry, ToposentryError, load_model, wrap
from toposentry.cli.app import app

SHAPE = (2, 1, 32, 32)
SCALE = {"mean": 0.3, "std": 0.3}


def in_numpy(network, inputs):
    return network(torch.from_numpy(np.asarray(inputs))).numpy()


def with_features(network, inputs):
    return {"scores": network(inputs), "features": network[:12](inputs), "early": network[:4](inputs)}


@dataclass
class Kind:
    """`make` turns a network and a folder into what the user gives, which is a path or an object."""

    make: object
    has_gradients: bool
    has_features: bool = True
    options: tuple = ()

    def open(self, network, folder, **options):
        folder.mkdir(exist_ok=True)
        given, options = self.make(network.eval(), folder), SCALE | dict(self.options) | options
        if isinstance(given, type(folder)):
            return load_model(given, device="cpu", **options), None
        return wrap(given, size=32, precision="float32", **options), given


KINDS = {
    "module": Kind(lambda network, _: network, True),
    "onnx": Kind(lambda network, folder: export_onnx(network, folder / "net.onnx", SHAPE), False),
    "pt2": Kind(lambda network, folder: export_pt2(network, folder / "net.pt2", SHAPE), True),
    "program": Kind(lambda network, _: export_program(network, (3, 1, 32, 32), is_dynamic=False), True),
    "unlifted": Kind(lambda network, _: export_program(network, SHAPE).module(), True),
    "numpy": Kind(lambda network, _: partial(in_numpy, network), False, has_features=False),
    "function": Kind(
        lambda network, _: partial(with_features, network),
        True,
        options=(("output", "scores"), ("embedding", "features"), ("hidden", "early")),
    ),
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def digit_network(task="single-label"):
    network = fixed_digits.network()[:]
    return {"single-label": network, "multi-label": nn.Sequential(*network, nn.Sigmoid())}.get(
        task, network[:12]
    )


@pytest.fixture(scope="module")
def pixels(digits):
    return torch.from_numpy(digits.images[500:507]).permute(0, 3, 1, 2) / 255


@each_kind
def test_it_gives_the_modules_features_and_gradients_and_says_which_it_has(kind, digits, pixels, tmp_path):
    model, _ = kind.open(digit_network(), tmp_path)
    backend = model.backend
    assert backend.has_gradients == kind.has_gradients
    assert backend.has_embedding == backend.has_hidden_layers == kind.has_features
    parts = ("outputs", "embedding", "hidden") if kind.has_features else ("outputs",)
    for rows in (slice(None), slice(3, 4)):
        assert_same_features(model, digits.model, pixels[rows], parts=parts)
    assert model.embed_views(pixels).hidden.shape == (7, 0)
    inputs = pixels.clone().requires_grad_()
    if not kind.has_gradients:
        with pytest.raises(ToposentryError, match="no gradient"):
            model(inputs)
        return
    found, expected = (
        torch.autograd.grad(one.logits[:, 0].sum() + one.embedding.sum() + one.hidden.sum(), inputs)
        for one in (model(inputs), digits.model(inputs))
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("task", ["single-label", "multi-label", "embedding"])
@pytest.mark.parametrize("name", ["onnx", "pt2", "numpy"])
def test_fit_save_load_scan_check_and_pickle(name, task, digits, tmp_path):
    network, incoming = digit_network(task), digits.images[500:506]
    model, given = KINDS[name].open(network, tmp_path, outputs="embedding" if task == "embedding" else None)
    assert model.recipe.task == task
    sentry = Sentry(model, key=b"tests").fit(digits.images[:110])
    sentry.save(tmp_path / "a.sentry")
    loaded, report = Sentry.load(tmp_path / "a.sentry", given, device="cpu"), sentry.scan(incoming)
    assert loaded.scan(incoming) == report == pickle.loads(pickle.dumps(loaded)).scan(incoming)
    result = loaded.check(incoming[2])
    expected = network((torch.from_numpy(incoming[2:3]).permute(0, 3, 1, 2) / 255 - 0.3) / 0.3).detach()
    np.testing.assert_allclose(result.outputs, expected[0], atol=1e-4)
    assert result.score == pytest.approx(report.images[2].score, rel=1e-2, abs=1e-2)
    if task == "embedding":
        np.testing.assert_allclose(result.embedding, normalize(expected)[0], atol=1e-4)


@each_kind
def test_other_weights_are_refused(kind, digits, tmp_path):
    model, given = kind.open(digit_network(), tmp_path)
    Sentry(model, "low-confidence").fit(digits.images[:100]).save(tmp_path / "a.sentry")
    assert Sentry.load(tmp_path / "a.sentry", given, device="cpu").model.recipe == model.recipe
    retrained = pickle.loads(pickle.dumps(digit_network()))
    retrained[-1].weight.data[3] *= 1.2
    _, other = kind.open(retrained, tmp_path)
    with pytest.raises(ToposentryError, match=r"another model.*(weights differ|other outputs)"):
        Sentry.load(tmp_path / "a.sentry", other, device="cpu")


@pytest.mark.parametrize("name", ["onnx", "pt2"])
def test_an_export_gives_the_verdicts_of_its_original(name, sentry, digits, clean, attacked, tmp_path):
    exported = Sentry(KINDS[name].open(digit_network(), tmp_path)[0], key=b"tests").fit(digits.images[:400])
    for images in (clean[:40], attacked):
        found, expected = ([image.verdict for image in one.scan(images).images] for one in (exported, sentry))
        assert np.mean(np.array(found) == expected) >= 0.95


@pytest.mark.parametrize("export", [export_onnx, export_pt2], ids=["onnx", "pt2"])
@pytest.mark.parametrize("architecture", ["resnet18", "vit", "convnext"])
def test_an_export_gives_the_features_of_its_original(architecture, export, tmp_path):
    torch.manual_seed(0)
    network = {
        "resnet18": lambda: timm.create_model(f"hf-hub:{RESNET}", pretrained=True),
        "vit": lambda: timm.create_model("test_vit", img_size=64, depth=6),
        "convnext": lambda: timm.create_model("test_convnext", ls_init_value=0.5),
    }[architecture]().eval()
    path = export(network, tmp_path / f"net.{export.__name__[7:]}", (2, 3, 64, 64), is_dynamic=False)
    original = wrap(network, size=64, precision="float32", **SCALE)
    exported, pixels = load_model(path, device="cpu", **SCALE), torch.rand(3, 3, 64, 64)
    assert_same_features(exported, original, pixels)
    torch.testing.assert_close(
        exported(pixels).token_distances, original(pixels).token_distances, atol=1e-2, rtol=0
    )


def numpy_digits():
    return partial(in_numpy, digit_network())


@pytest.mark.parametrize("name", ["onnx", "pt2", "numpy"])
def test_the_commands_fit_and_find_the_model_again(name, digits, tmp_path):
    def run(*words):
        return CliRunner().invoke(app, [*map(str, words)])

    save_images(clean := tmp_path / "clean", digits.images[:110])
    save_images(incoming := tmp_path / "incoming", digits.images[:3])
    is_file, file = name != "numpy", tmp_path / "a.sentry"
    model = KINDS[name].make(digit_network(), tmp_path) if is_file else f"{__name__}:numpy_digits"
    size = () if is_file else ("--size", 32)
    fitted = run("fit", clean, "--model", model, *size, "--mean", 0.3, "--std", 0.3, "-o", file)
    assert fitted.exit_code == 0, fitted.output
    scan = "scan", file, incoming, "--json", "-"
    if is_file:
        assert '"p_value"' in run(*scan).stdout
        model = model.rename(model.with_stem("moved"))
    refused = run(*scan)
    assert refused.exit_code == 2
    assert "--model" in refused.output
    assert '"p_value"' in run(*scan, "--model", model).stdout
