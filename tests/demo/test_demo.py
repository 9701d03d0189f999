import shlex

import torch
from typer.testing import CliRunner

from toposentry.cli.app import app
from toposentry.demo.photographs import photograph_setup


def test_the_offline_demo_and_the_command_that_it_suggests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("toposentry.models.loaders.loading.find_checkpoint", None)
    demo = CliRunner().invoke(app, ["demo", "--offline", "-o", "my demo"])
    assert demo.exit_code == 0, demo.stderr
    assert demo.stdout.index("CLEAN") < demo.stdout.index("ATTACKED")
    assert "-pgd.png" in (tmp_path / "my demo" / "report.html").read_text()
    program, *words = shlex.split(demo.stdout.partition("Scan again yourself:")[2])
    assert (program, CliRunner().invoke(app, words).exit_code) == ("toposentry", 1)


def test_clip_knows_the_photographs():
    scene = photograph_setup(24)
    predictions = scene.model(torch.from_numpy(scene.images).permute(0, 3, 1, 2)).logits.argmax(1)
    assert (predictions.cpu().numpy() == scene.labels).mean() > 0.75
