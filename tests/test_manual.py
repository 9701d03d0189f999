"""The manual's snippets and the examples, run as they are written."""

import io
import json
import re
import runpy
import shlex
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest
import torch
import torchvision
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

from helpers import RESNET, save_images, save_small_clip
from toposentry import Sentry, load_model
from toposentry.cli.app import app
from toposentry.demo.photographs import MODEL, random_crops

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
SNIPPET = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# These take minutes or need a cluster, and have tests of their own. Here only their options are checked.
SLOW = {"evaluate", "reproduce", "serve", "--ray", "--evade", "evading/"}


def page_name(page):
    return page.relative_to(ROOT).as_posix()


def snippet_with(text, page):
    """Return the one snippet of a page that holds `text`."""
    (found,) = (snippet for _, snippet in SNIPPET.findall((DOCS / page).read_text()) if text in snippet)
    return found


def small_models():
    """Save a small random CLIP and a ResNet for 32 pixels, in folders that the snippets' model names find."""
    save_small_clip(Path(MODEL))
    Path(RESNET).mkdir()
    config = json.loads(Path(hf_hub_download(RESNET, "config.json")).read_text())
    config["pretrained_cfg"]["input_size"] = [3, 32, 32]
    Path(RESNET, "config.json").write_text(json.dumps(config))
    Path(RESNET, "model.safetensors").symlink_to(hf_hub_download(RESNET, "model.safetensors"))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("manual"))
        patch.syspath_prepend(folder)
        small_models()
        images = np.stack([Image.fromarray(crop).resize((40, 40)) for crop in random_crops(200)[0]])
        for name, rows in {
            "clean": images[:130],
            "incoming": images[130:142],
            "spare": images[142:158],
        }.items():
            save_images(Path(name), rows)
        save_images(Path("examples"), 255 - images[158:170])
        save_images(Path("photos"), images)
        np.savez("clean.npz", images=images[:40])
        Path("labels.txt").write_text("".join(f"{number} cats\n" for number in range(60)))
        network = torchvision.models.resnet18(num_classes=10)
        torch.save(network.state_dict(), "weights.pt")
        save_file(torchvision.models.resnet18(num_classes=10).state_dict(), "start.safetensors")
        source = snippet_with("def build", "how-to/guard-your-model.md")
        Path("my_model.py").write_text(source.replace("size=224", "size=32"))
        Path("my_detector.py").write_text(snippet_with("class BlurDrift", "how-to/own-detector.md"))
        Sentry(load_model(MODEL, labels="labels.txt")).fit("clean").save("pets.sentry")
        yield {"network": network}


def run_command(line):
    program, *words = shlex.split(line, comments=True)
    if program != "toposentry":
        assert (
            program in ("curl", "export", "make", "pip", "python3.14", "source")
            or (ROOT / words[0]).is_file()
        )
        return
    if SLOW & set(words):
        words.append("--help")
    elif words[0] == "watch":
        words += ["--once", "--settle", "0"]
    result = CliRunner().invoke(app, words)
    assert result.exit_code in ((0, 1, 3) if words[0] in ("scan", "watch") else (0,)), (
        f"{line}\n{result.output}"
    )


@pytest.mark.parametrize("page", [page for page in PAGES if SNIPPET.search(page.read_text())], ids=page_name)
def test_the_snippets_run(page, workspace, capsys):
    fitted, names = Path("pets.sentry").read_bytes(), dict(workspace)
    try:
        for language, text in SNIPPET.findall(page.read_text()):
            if language == "python":
                exec(text, names)
            else:
                for line in text.replace("\\\n", "").splitlines():
                    run_command(line)
    finally:
        Path("pets.sentry").write_bytes(fitted)
    if page.name == "tutorial.md":
        assert capsys.readouterr().out.startswith("attacked\n")


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_the_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("listing", ["docs/index.md", "zensical.toml"])
def test_every_page_is_listed(listing):
    text = (ROOT / listing).read_text()
    names = {page.relative_to(DOCS).as_posix() for page in DOCS.rglob("*.md")} - {"index.md"}
    assert set(re.findall(r"[\w/-]+\.md", text)) - {"index.md"} == names


def test_the_reference_of_the_commands_is_current():
    writer = runpy.run_path(DOCS / "write_commands.py")
    assert writer["PAGE"].read_text() == writer["page_text"](), "run `make docs`"


@pytest.mark.parametrize("package", ["toposentry", "toposentry.models"])
def test_the_python_reference_has_every_exported_name(package):
    """These two packages are listed name by name. The others are listed whole."""
    listed = set()
    for path in re.findall(r"^::: (.*)", (DOCS / "reference/python.md").read_text(), re.MULTILINE):
        listed |= {path.rpartition(".")[2], *getattr(resolve_name(path), "__all__", ())}
    assert set(resolve_name(package).__all__) <= listed


def test_the_layout_is_the_import_contract():
    (contract,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]["contracts"]
    section = (ROOT / "CONTRIBUTING.md").read_text().partition("## Layout")[2]
    rows = re.findall(r"^\| (`.*?`) \|", section, re.MULTILINE)
    assert [row.replace("`", "").replace(",", " |") for row in rows] == contract["layers"]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("own_module", "attacked batch: attacked"),
        ("own_detector", r"(?s)loaded BlurDrift flags [1-9].*PGD 32/255 +BlurDrift"),
    ],
)
def test_an_example_runs(name, pattern, capsys):
    runpy.run_path(ROOT / f"examples/{name}.py", run_name="__main__")
    assert re.search(pattern, capsys.readouterr().out)


def test_training_with_the_loss_lowers_it(capsys):
    runpy.run_path(ROOT / "examples/training_loss.py")
    without, trained = map(float, re.findall(r"TP loss (\S+)", capsys.readouterr().out))
    assert trained < without / 2


def test_the_web_service_holds_an_attacked_upload(sentry, clean, attacked, tmp_path):
    service, statuses = runpy.run_path(ROOT / "examples/web_service.py")["make_app"](sentry, 0.05), []
    plainest = min(clean[:20], key=lambda image: -sentry.check(image).p_value)
    for content in (
        *(path.read_bytes() for path in save_images(tmp_path, [plainest, attacked[0]])),
        b"hello",
    ):
        request = {"CONTENT_LENGTH": str(len(content)), "wsgi.input": io.BytesIO(content)}
        service(request, lambda status, _: statuses.append(status[:3]))
    assert statuses == ["200", "202", "415"]
