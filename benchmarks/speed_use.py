"""Commands and public functions on small and large inputs, and the cost of ten times the usual size."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from speed_models import LABELS, load_second, save_photographs
from speed_topology import TEXTS, embeddings, with_gradient
from timing import AVX2, MISSED, duration, heading, median_seconds, row, with_memory
from tiny import sized
from toposentry import Monitor, Sentry, induced_graph, load_model, prune, stats, topology, wrap
from toposentry.demo.digits import digit_images, trained_model
from toposentry.demo.photographs import MODEL
from toposentry.models.loaders.second_models import DEFAULT
from toposentry.papers.goibert.networks import lenet
from toposentry.report.html import render_html

PHOTOGRAPHS = sized(700, 120)
SECOND = "--second-model", sized(DEFAULT, "none")
_MAX_HELP, _MAX_IMPORTS, _MAX_MEGABYTES = 0.3, 3, 1_024


def process(arguments: list[object], folder: Path, **environment: str) -> tuple[float, float, str]:
    """The seconds, peak megabytes and output of Python with these `arguments`."""
    # Through a small parent, as a direct child would report this process's peak as its own.
    peak = "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
    peak += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    command = [sys.executable, "-S", "-c", peak, sys.executable, *map(str, arguments)]
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode in (0, 1, 3), done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return time.perf_counter() - start, int(done.stdout.split()[-1]) / 1024, done.stdout + done.stderr


def commands(folder: Path) -> Iterator[str]:
    paths = save_photographs(folder / "photographs", PHOTOGRAPHS)
    (folder / "labels.txt").write_text("\n".join(LABELS))
    np.save(folder / "digits.npy", digit_images()[0].permute(0, 2, 3, 1).numpy())
    clip = ["--model", MODEL, "--labels", "labels.txt"]
    digits = ["digits.npy", "--model", f"{trained_model.__module__}:trained_model", "--attack", "pgd:0.125"]

    def run(*arguments: object, **environment: str) -> tuple[float, float, str]:
        return process(["-m", "toposentry", *arguments], folder, **environment)

    def timed(title: str, *arguments: object) -> str:
        taken, memory, _ = run(*arguments)
        return row(title, duration(taken), f"{memory:,.0f}")

    def linked(some: list[Path]) -> str:
        made = tempfile.mkdtemp(dir=folder)
        for path in some:
            Path(made, path.name).symlink_to(path)
        return made

    run("fit", *paths[:110], *clip, *SECOND, "-o", "a.sentry")
    yield "With CLIP ViT-B/32 unless stated, start-up included. With Ray, the memory is the caller's.\n"
    yield heading("Command", "Time", "Peak MB")
    for count in sized((110, 500), [110]):
        yield timed(f"`fit`, {count} images", "fit", *paths[:count], *clip, *SECOND, "-o", "a.sentry")
    for count in sized((64, 700), [10]):
        scan = "scan", "a.sentry", *paths[-count:]
        yield timed(f"`scan`, {count} images", *scan, "--json", "plain.json")
        yield timed("The same with `--ray local`", *scan, "--json", "ray.json", "--ray", "local")
    for count in sized((1, 200), [1]):
        yield timed(f"`watch --once`, {count} of them", "watch", "a.sentry", linked(paths[:count]), "--once")
    for count in sized((1, 32), [1]):
        yield timed(f"`attack`, {count} of them", "attack", *paths[:count], *clip, "-o", f"attacked-{count}")
    for holdout in sized((100, 1_000), [100]):
        sizes = "--holdout", holdout, "--pool", holdout // 2, "--cache", f"cache-{holdout}"
        yield timed(f"`evaluate`, a small CNN, holdout {holdout:,}", "evaluate", *digits, *sizes)
    yield timed("`reproduce clusters`", "reproduce", "clusters", "-o", "clusters")
    yield timed("`demo`", "demo")
    yield timed("`demo --offline`", "demo", "--offline")

    count = sized(200, 10)
    run("scan", "a.sentry", *paths[-count:], "--json", "avx2.json", **AVX2)
    plain, ray, avx2 = (
        np.array([image["verdict"] for image in json.loads((folder / f"{name}.json").read_text())["images"]])
        for name in ("plain", "ray", "avx2")
    )
    yield f"\n- Ray gives {(plain == ray).sum()} of {len(ray)} images the same verdict as one process does."
    yield (
        f"- Of {count} images outside the fit, {(plain[-count:] != 'clean').sum()} are flagged. With AVX2, "
        f"{(avx2 != 'clean').sum()} are, and {(plain[-count:] == avx2).sum()} get the same verdict."
    )


def start_up(folder: Path) -> Iterator[str]:
    paths, program = save_photographs(folder / "photographs", 110)[:110], ["-m", "toposentry"]
    (folder / "labels.txt").write_text("\n".join(LABELS))
    process(
        [*program, "fit", *paths, "--model", MODEL, "--labels", "labels.txt", *SECOND, "-o", "one.sentry"],
        folder,
    )
    scan = [*program, "scan", "one.sentry", paths[-1]]
    log = process(scan, folder, NUMBA_DEBUG_CACHE="1")[2]
    works = {
        "`--help`": [*program, "--help"],
        "Importing torch": ["-c", "import torch"],
        "Importing torch, timm and open_clip": ["-c", "import torch, timm, open_clip"],
        "`scan` of one image, with CLIP and the default second model": scan,
    }
    rounds = [[process(work, folder)[:2] for work in works.values()] for _ in range(sized(3, 1))]
    (helping, importing, _, scanning), memories = np.median(rounds, axis=0).T
    yield heading("Process", "Time", "Times that of importing torch", "Peak MB")
    for title, (taken, memory) in zip(works, np.median(rounds, axis=0), strict=True):
        yield row(title, duration(taken), f"{taken / importing:.2f}", f"{memory:,.0f}")
    yield f"\nThe target for `--help` is {_MAX_HELP} s."
    yield f"Those for `scan` are {_MAX_IMPORTS} times the import of torch, and {_MAX_MEGABYTES:,} MB."
    yield f"It loads {log.count('data loaded')} compiled functions, and compiles {log.count('data saved')}."
    if (
        helping > _MAX_HELP
        or scanning > _MAX_IMPORTS * importing
        or memories[-1] > _MAX_MEGABYTES
        or "data saved" in log
    ):
        MISSED.append("Start-up")


def functions() -> Iterator[str]:
    random, model = np.random.default_rng(0), wrap(lenet(10), size=28, mean=0, std=1)
    digits = digit_images()[0]
    sentry = Sentry(model).fit(digits[: sized(500, 110)])

    def diagrams(count: int) -> list[np.ndarray]:
        return list(np.sort(random.random((count, 300, 2))))

    def graph(count: int) -> tuple[np.ndarray, np.ndarray]:
        return random.integers(count // 4, size=(count, 2)), random.random(count)

    def multiscale(x: torch.Tensor, y: torch.Tensor, max_dim: int) -> torch.Tensor:
        return topology.multiscale_kernel_loss(x, y, sigma=0.05, max_dim=max_dim)

    # A title, its two sizes, and from a size the work.
    works = [
        ("`Sentry.fit`, LeNet, images", (150, 1_500), lambda n: partial(Sentry(model).fit, digits[:n])),
        ("`Sentry.scan`, LeNet, images", (1, 1_500), lambda n: partial(sentry.scan, digits[:n])),
        (
            "`Monitor.observe`, LeNet, images",
            (1, 1_500),
            lambda n: partial(Monitor(sentry).observe, digits[:n]),
        ),
        ("`Report.to_json`, images", (10, 1_500), lambda n: sentry.scan(digits[:n]).to_json),
        ("`render_html`, images", (10, 1_500), lambda n: partial(render_html, sentry.scan(digits[:n]))),
        (
            "`induced_graph`, LeNet, kept per mille",
            (25, 250),
            lambda n: partial(induced_graph, model, share=n / 1e3),
        ),
        (
            "`prune`, side of a layer",
            (100, 2_000),
            lambda n: lambda: prune(torch.nn.Sequential(torch.nn.Linear(n, n)), 0.5),
        ),
        ("`rips_diagrams`, points", (50, 5_000), lambda n: partial(topology.rips_diagrams, embeddings(n))),
        (
            "`multiscale_kernel_loss` and gradient, points",
            (50, 5_000),
            lambda n: partial(with_gradient, multiscale, embeddings(n), 0),
        ),
        (
            "`TopologicalFeatures.exact`, queries against 3,000",
            (1, 2_000),
            lambda n: partial(topology.TopologicalFeatures(embeddings(3_000), TEXTS).exact, embeddings(n)),
        ),
        ("`graph_diagram`, edges", (100, 1_000_000), lambda n: partial(topology.graph_diagram, *graph(n))),
        (
            "`sliced_wasserstein`, diagrams of 300 bars",
            (2, 200),
            lambda n: partial(topology.sliced_wasserstein, diagrams(n)),
        ),
        (
            "`mmd_test`, points in all",
            (40, 8_000),
            lambda n: partial(stats.mmd_test, *embeddings(n).chunk(2)),
        ),
        (
            "`conformal_p_values`, scores",
            (10, 1_000_000),
            lambda n: partial(stats.conformal_p_values, *random.random((2, n))),
        ),
        ("`tail_test`, scores", (10, 1_000_000), lambda n: partial(stats.tail_test, *random.random((2, n)))),
    ]
    yield heading("Function, and what is counted", "Small", "Time", "Large", "Time")
    for title, sizes, make in works:
        cells = []
        for size in sized(sizes, sizes[:1] * 2):
            (work := make(size))()
            cells += [f"{size:,}", duration(median_seconds(work, 0.2))]
        yield row(title, *cells)


def scale(folder: Path) -> Iterator[str]:
    small, clip = trained_model(), load_model(MODEL, labels=LABELS, device="cpu")
    photographs, digits = (
        save_photographs(folder / "photographs", PHOTOGRAPHS),
        digit_images()[0][:, 0].numpy(),
    )
    sentry, clip_sentry = (
        Sentry(small).fit(digits[: sized(1_000, 110)]),
        Sentry(clip, second_model=load_second(clip)).fit(photographs[:110]),
    )
    (many := folder / "many").mkdir()
    files, random = [many / f"{number}.png" for number in range(sized(20_000, 6))], np.random.default_rng(0)
    for path in files:
        Image.fromarray(
            digits[random.integers(len(digits))] ^ random.integers(4, size=(32, 32), dtype=np.uint8)
        ).save(path)
    large = [many / f"{number}.jpg" for number in range(sized(6, 1))]
    for path, source in zip(large, photographs, strict=False):
        grain = random.integers(8, size=(3_000, 4_000, 1), dtype=np.uint8)
        Image.fromarray(np.array(Image.open(source).resize((4_000, 3_000))) ^ grain).save(path, quality=90)

    works = {
        "`ReferenceCloud` and 100 insertions, points": (
            3_000,
            lambda n: partial(
                lambda cloud: topology.ReferenceCloud(cloud).insert(embeddings(100)), embeddings(n)
            ),
        ),
        "TP loss and gradient, points": (
            3_000,
            lambda n: partial(with_gradient, topology.total_persistence_loss, embeddings(n), 0),
        ),
        "`Sentry.scan` with a small CNN, files": (2_000, lambda n: partial(sentry.scan, files[:n])),
        "`Sentry.scan` with CLIP, 12-megapixel files": (
            12,
            lambda n: partial(clip_sentry.scan, (large * n)[:n]),
        ),
    }
    yield heading("Work, and what is counted", "Usual", "Time", "MB", "Ten times", "Time", "MB")
    for title, (usual, make) in works.items():
        make(sized(usual, 2))()
        cells = []
        for size in sized((usual, 10 * usual), (2, 3)):
            taken, memory = with_memory(make(size))
            cells += [f"{size:,}", duration(taken), f"{memory:,.0f}"]
        yield row(title, *cells)
