"""Every benchmark, at a tiny size and from an empty cache. These runs measure nothing."""

import io
import re
import runpy
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from toposentry.demo.digits import digit_images

ROOT = Path(__file__).parents[1]
README = (
    "Before.\n<!-- detection -->\n<!-- /detection -->\nBetween.\n<!-- speed -->\n<!-- /speed -->\nAfter.\n"
)


def write_data(folder):
    """Handwritten digits, under the names of the data sets that the benchmarks read."""
    images, labels = (values.numpy() for values in digit_images())
    images, classes = images[:, 0, :, :, None], np.array(list("0123456789"))
    np.savez(folder / "mnist-train.npz", images=images[:1_000, 2:30, 2:30], labels=labels[:1_000])
    np.savez(folder / "mnist-test.npz", images=images[1_000:, 2:30, 2:30], labels=labels[1_000:])
    np.savez(folder / "cifar10-test.npz", images=images[1_000:], labels=labels[1_000:], classes=classes)
    (folder / "imagenet-labels.txt").write_text("\n".join(classes))
    with zipfile.ZipFile(folder / "imagenet-val-3k.zip", "w") as archive:
        for number, image in enumerate(images[1_000:]):
            Image.fromarray(image[:, :, 0]).save(content := io.BytesIO(), "PNG")
            archive.writestr(f"{number}.png", content.getvalue())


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
    ],
)
def test_a_benchmark_writes_its_tables(name, subject, tables, folder):
    run(name, folder, "--only", subject)
    assert len(tables_in((folder / f"docs/tables/{name}.md").read_text())) == tables
    if name == "detection":
        readme = (folder / "README.md").read_text()
        assert tables_in(readme)[0][2][0] == "CLIP ViT-B/32 on ImageNet"
        assert re.fullmatch(r"Before\..*Between\..*After\.\n", readme, re.DOTALL)


def test_tuning_prints_its_table_and_writes_none(folder, capsys):
    run("tuning", folder, "--only", "clip-cifar10")
    assert len(tables_in(capsys.readouterr().out)) == 1
    assert not (folder / "docs/tables/tuning.md").exists()
