import os
import shlex
import subprocess
import sys

import torch

from toposentry.demo.photographs import photograph_setup


def test_the_offline_demo_and_the_command_that_it_suggests(tmp_path):
    def run(*arguments):
        command, environment = [sys.executable, "-m", *arguments], {**os.environ, "HF_HUB_OFFLINE": "1"}
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    demo = run("toposentry", "demo", "--offline", "-o", "my demo")
    assert demo.returncode == 0, demo.stderr
    assert demo.stdout.index("CLEAN") < demo.stdout.index("ATTACKED")
    assert "-pgd.png" in (tmp_path / "my demo" / "report.html").read_text()
    assert run(*shlex.split(demo.stdout.partition("Scan again yourself:")[2])).returncode == 1


def test_clip_knows_the_photographs():
    scene = photograph_setup(24)
    predictions = scene.model(torch.from_numpy(scene.images).permute(0, 3, 1, 2)).logits.argmax(1)
    assert (predictions.cpu().numpy() == scene.labels).mean() > 0.75
