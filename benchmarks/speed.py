"""Times and memory, alone and beside the peers, as docs/tables/speed.md.

    make benchmark

Run it on a quiet machine. The exit status is 1 if two answers differ or a target is missed. It needs Linux,
as it reads memory from /proc.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch

import peers
import speed_engines
import speed_guarding
import speed_models
import speed_topology
import speed_use
from pages import write_headline, write_section
from timing import AVX2, MISSED, Pair, duration, heading, row, take_turns

INTRODUCTION = """# Speed

`make benchmark` writes this page. MB is the peak memory beyond what was held at the start, so it leaves out
the weights. For commands it is the peak of the whole process.
"""
PARTS = ("models", "guarding", "engines", "avx2", "topology", "start-up", "commands", "functions", "scale")
HEADLINE = "Precision", "The peer: one pass per image", "toposentry", "Times as fast"


def compare(pairs: Iterable[Pair]) -> Iterator[str]:
    """Time each pair, and yield the lines of their table."""
    yield f"torch-topological and alibi-detect run on torch {peers.call('torch_version')}.\n"
    yield heading("Work", "Peer", "toposentry", "Times as fast", "Target", "Peer, MB", "toposentry, MB")
    for pair in pairs:
        (peer, own), memories = take_turns(pair)
        if peer / own < (pair.target or 0):
            MISSED.append(pair.title)
        ratio, target = (
            f"{peer / own:.{2 if peer < 10 * own else 0}f}",
            f"{pair.target:.3g}" if pair.target else "",
        )
        if pair.headline:
            speeds = [f"{speed_models.FILES / taken:.0f} images/s" for taken in (peer, own)]
            write_headline("speed", HEADLINE, [pair.headline, *speeds, ratio])
        yield row(
            pair.title, duration(peer), duration(own), ratio, target, *(f"{mb:,.0f}" for mb in memories)
        )


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cpu", help="where the models run, such as cuda")
    parser.add_argument(
        "--data", type=Path, help="scan Imagenette from this folder, as `splits.py` describes it"
    )
    arguments = parser.parse_args()
    torch.manual_seed(0)
    instructions = torch.backends.cpu.get_cpu_capability()
    device = torch.cuda.get_device_name(arguments.device) if "cuda" in arguments.device else instructions
    sections = {
        "models": (
            f"Scans and attacks, on {device}",
            compare(speed_models.pairs(folder, arguments.data, arguments.device)),
        ),
        "guarding": (
            f"The cost of guarding, on {device}",
            speed_guarding.costs(folder, arguments.data, arguments.device),
        ),
        "engines": (f"int8 engines, on {instructions}", speed_engines.engines(folder, arguments.data)),
        "topology": ("Topology and statistics", compare(speed_topology.pairs())),
        "start-up": ("Start-up", speed_use.start_up(folder)),
        "commands": ("Commands", speed_use.commands(folder)),
        "functions": ("Functions", speed_use.functions()),
        "scale": ("Ten times the usual size", speed_use.scale(folder)),
    }
    for name in (name for name in PARTS if name in arguments.only):
        if name in sections:
            source = "Imagenette's photographs" if arguments.data else "crops of the built-in photographs"
            title, lines = sections[name][0], [f"The images are {source}.\n"] * (name in PARTS[:3])
            for line in sections[name][1]:
                print(line, flush=True)
                lines.append(line)
            write_section("speed", INTRODUCTION, title, "\n".join(lines))
        elif instructions == "AVX512":
            data = ["--data", arguments.data] * bool(arguments.data)
            subprocess.run(
                [sys.executable, __file__, *data, "--only", *PARTS[:3]], env=os.environ | AVX2, check=True
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    sys.exit(f"missed the target: {'; '.join(MISSED)}" if MISSED else 0)
