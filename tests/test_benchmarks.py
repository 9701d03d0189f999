"""Every benchmark, at a tiny size and from an empty cache. These runs measure nothing."""

import importlib
import io
import os
import re
import runpy
import sys
import zipfile
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from onnxruntime import InferenceSession
from PIL import Image
from typer.testing import CliRunner

from helpers import save_small_clip
from serving.served import in_thread
from toposentry.cli.app import app
from toposentry.demo.digits import digit_images
from toposentry.demo.photographs import MODEL
from toposentry.stats import mmd_test
from toposentry.topology import total_persistence_loss

ROOT = Path(__file__).parents[1]
README = (
    "Before.\n<!-- detection -->\n<!-- /detection -->\nBetween.\n<!-- attacks -->\n<!-- /attacks -->\n"
    "<!-- speed -->\n<!-- /speed -->\nAfter.\n"
)


def write_data(folder):
    """Handwritten digits, under the names of the data sets that the benchmarks read."""
    images, labels = (values.numpy() for values in digit_images())
    images, classes = images[:, 0, :, :, None], np.array(list("0123456789"))
    np.savez(folder / "mnist-train.npz", images=images[:1_000, 2:30, 2:30], labels=labels[:1_000])
    np.savez(folder / "mnist-test.npz", images=images[1_000:, 2:30, 2:30], labels=labels[1_000:])
    np.savez(folder / "cifar10-test.npz", images=images[1_000:], labels=labels[1_000:], classes=classes)
    for name, file in (("imagenet", "imagenet-val-3k.zip"), ("imagenette", "imagenette-val.zip")):
        (folder / f"{name}-labels.txt").write_text("\n".join(classes))
        with zipfile.ZipFile(folder / file, "w") as archive:
            for number, image in enumerate(images[1_000:]):
                Image.fromarray(image[:, :, 0]).save(content := io.BytesIO(), "PNG")
                archive.writestr(f"{labels[1_000 + number]}/{number}.png", content.getvalue())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmarks")
    write_data(folder)
    (folder / "README.md").write_text(README)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOPOSENTRY_TINY", str(folder))
        patch.syspath_prepend(ROOT / "benchmarks")
        patch.chdir(folder)
        yield folder


def run(name, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(ROOT / f"benchmarks/{name}.py", run_name="__main__")


def tables_in(text):
    """Each table's rows of entries, which must be as many in every row as in the heading."""
    found = [
        [line[2:-2].split(" | ") for line in table.splitlines()]
        for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE)
    ]
    assert all(len(rows) > 2 and len(set(map(len, rows))) == 1 for rows in found)
    assert not re.search(r"\bnan\b", text)
    return found


@pytest.mark.parametrize(
    ("name", "subject", "tables"),
    [
        ("detection", "clip-imagenet", 4),
        ("ablation", "clip-imagenet", 2),
        ("evasion", "clip-imagenet", 4),
        ("readings", "clip-imagenet", 2),
        ("streams", "clip-imagenet", 2),
        ("rates", "lenet-mnist", 5),
        ("goibert", "mnist", 6),
        ("vu", "ViT-B/32 on ImageNet", 4),
    ],
)
def test_a_benchmark_writes_its_tables(name, subject, tables, folder, monkeypatch):
    monkeypatch.setattr("toposentry.papers.goibert.ablation.DRAWS", 1)
    run(name, folder, "--only", subject)
    assert len(tables_in((folder / f"docs/tables/{name}.md").read_text())) == tables
    if name == "detection":
        readme = (folder / "README.md").read_text()
        assert tables_in(readme)[0][2][0] == "CLIP ViT-B/32 on ImageNet"
        assert re.fullmatch(r"Before\..*Between\..*After\.\n", readme, re.DOTALL)


def test_the_benchmark_of_deployed_models_writes_its_tables(folder):
    sections = "multi-imagenette", "embedding-dino", "exported-resnet", "protect-clip", "recovered"
    run("deployed", folder, "--only", *sections)
    assert len(tables_in((folder / "docs/tables/deployed.md").read_text())) == len(sections) + 1


def test_the_benchmark_of_the_second_model_writes_its_tables(folder):
    parts = "", ":informed", ":file", ":ablation", ":cost"
    with pytest.MonkeyPatch.context() as patch:
        labelled = importlib.import_module("splits")._labelled
        patch.setattr(
            "splits._labelled", lambda data, name, part: labelled(data, name.removeprefix("fashion-"), part)
        )
        run("second_model", folder, "--only", *(f"clip-cifar10{part}" for part in parts), "cnn-fashion:rare")
    assert len(tables_in((folder / "docs/tables/second-model.md").read_text())) == 5


def test_the_benchmark_of_everyday_attacks_writes_its_tables(folder):
    parts = "attacks", "harmless", "locating", "weak"
    run("everyday", folder, "--only", *(f"resnet-imagenet:{part}" for part in parts))
    assert len(tables_in((folder / "docs/tables/everyday-attacks.md").read_text())) == 5
    (rows,) = tables_in(re.split("<!-- /?attacks -->", (folder / "README.md").read_text())[1])
    assert ["Rescaling", "n/a"] in [row[:2] for row in rows]


def test_the_benchmark_of_probing_writes_its_tables(folder):
    run("probing", folder, "--only", "resnet-imagenet")
    assert len(tables_in((folder / "docs/tables/probing.md").read_text())) == 2


def test_the_benchmark_of_rescaling_writes_its_table(folder):
    run("rescaling", folder, "--only", "resnet-imagenet")
    assert len(tables_in((folder / "docs/tables/rescaling.md").read_text())) == 1


def test_tuning_prints_its_table_and_writes_none(folder, capsys):
    run("tuning", folder, "--only", "lenet-mnist")
    assert len(tables_in(capsys.readouterr().out)) == 1
    assert not (folder / "docs/tables/tuning.md").exists()


def in_place_of_the_peers(name, *arguments):
    """The peers need an environment of their own, so the product's functions answer for them."""
    if name == "loss_and_gradient":
        x, y, max_dim = arguments
        loss = total_persistence_loss(x := x.detach().requires_grad_(), y, max_dim=max_dim)
        return loss.detach(), torch.autograd.grad(loss, x)[0]
    if name == "mmd_statistic":
        return mmd_test(*arguments[:2], permutations=arguments[2], bandwidth=arguments[3]).statistic
    if name == "run_openvino":
        return torch.from_numpy(InferenceSession(arguments[0]).run(None, {"images": arguments[1].numpy()})[0])
    return torch.__version__


def in_this_process(arguments, folder, **environment):
    """A new process takes seconds. Slow commands have tests of their own, and only show their help."""
    words = [str(word) for word in arguments[2:] if word not in ("--ray", "local")]
    words += ["--help"] * (not words or words[0] in ("demo", "evaluate", "reproduce"))
    with chdir(folder):
        result = CliRunner().invoke(app, words)
    assert result.exit_code in (0, 1, 3), result.output
    return 1.0, 1.0, result.output


def test_the_speed_benchmark_writes_its_tables(folder, monkeypatch):
    (scratch := folder / "scratch").mkdir()
    save_small_clip(folder / MODEL)
    (scratch / "timm").symlink_to(folder / "timm")
    monkeypatch.setattr("peers.call", in_place_of_the_peers)
    monkeypatch.setattr("speed_use.process", in_this_process)
    monkeypatch.setattr(
        sys,
        "argv",
        ["speed", "--only", *(part for part in importlib.import_module("speed").PARTS if part != "avx2")],
    )
    runpy.run_path(ROOT / "benchmarks/speed.py")["main"](scratch)
    run("speed_cuda", "--device", "cpu")
    assert len(tables_in((folder / "docs/tables/speed.md").read_text())) == 9
    assert tables_in((folder / "README.md").read_text())[-1][2][0].startswith("Both in")


@contextmanager
def in_a_thread(file, model):
    """A new process takes seconds, and the command has tests of its own."""
    with chdir(file.parent), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(file.parent)
        with in_thread(file, model, max_mb=1) as client:
            yield client.port, os.getpid()


def test_the_service_benchmark_finds_every_answer_right(folder, monkeypatch):
    monkeypatch.setattr("service.running", in_a_thread)
    monkeypatch.setattr(sys, "argv", ["service", str(folder)])
    sys.modules["service"].main()
    speeds, answers, _ = tables_in((folder / "docs/tables/service.md").read_text())
    assert speeds[3][3] == "32 of 32 (100.0%)"
    assert answers[-1][2:] == ["260", "260"]
