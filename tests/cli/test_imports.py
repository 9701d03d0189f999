"""A command imports only the parts of the project that it uses."""

import json
import subprocess
import sys

import numpy as np

UNUSED = ["toposentry.attacks", "toposentry.papers", "toposentry.evaluation", "matplotlib", "ray"]
FIT_AND_SCAN = """
import json, sys
from pathlib import Path
import torch
from torch import nn
from toposentry.cli.app import app

def network():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(784, 8), nn.ReLU(), nn.Linear(8, 3)
    return nn.Sequential(*layers)

for line in (
    "fit images.npy --model __main__:network --size 16 --mean 0.5,0.5,0.5 --std 0.25,0.25,0.25 -o a.sentry",
    "scan a.sentry images.npy --model __main__:network --json report.json --csv report.csv",
):
    app(line.split(), standalone_mode=False)
Path("modules.json").write_text(json.dumps(list(sys.modules)))
"""


def test_fit_and_scan_import_no_attacks_experiments_plots_or_ray(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(100, 16, 16, 3), dtype="uint8")
    np.save(tmp_path / "images.npy", images)
    run = subprocess.run([sys.executable, "-c", FIT_AND_SCAN], cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, (tmp_path / "report.json").exists()) == (0, True), run.stderr
    assert len(json.loads((tmp_path / "report.json").read_text())["images"]) == 100
    modules = json.loads((tmp_path / "modules.json").read_text())
    assert [name for name in UNUSED if name in modules] == []
