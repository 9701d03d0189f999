"""The tables of docs/speed.md.

    make benchmark

The exit status is 1 if two answers differ or a target is missed. Linux only, as it reads memory from /proc.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from itertools import chain
from pathlib import Path

import torch

import peers
import speed_models
import speed_topology
import speed_use
from timing import AVX2, compare

PARTS = ("models", "topology", "avx2", "commands", "functions", "scale")


def main(folder: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu", help="where the models run, such as cuda")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    hardware = torch.cpu.get_capabilities()["cpu_name"], torch.backends.cpu.get_cpu_capability()
    card = f", {torch.cuda.get_device_name(arguments.device)}" if "cuda" in arguments.device else ""
    print(f"\n{', '.join(hardware)}, {torch.get_num_threads()} threads{card}, torch {torch.__version__}")

    groups = {"models": speed_models.pairs(folder, arguments.device), "topology": speed_topology.pairs()}
    chosen = [pairs for name, pairs in groups.items() if name in arguments.only]
    if chosen:
        print(f"torch-topological and alibi-detect run on torch {peers.call('torch_version')}")
    holds = compare(chain(*chosen)) if chosen else True
    if "avx2" in arguments.only and torch.backends.cpu.get_cpu_capability() == "AVX512":
        subprocess.run([sys.executable, __file__, "--only", "models"], env=os.environ | AVX2, check=True)
    if "commands" in arguments.only:
        holds &= speed_use.commands(folder)
    if "functions" in arguments.only:
        speed_use.functions()
    if "scale" in arguments.only:
        speed_use.scale(folder)
    return holds


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
