"""Images a second through `fit`, `scan` and `attack`, beside the model's own passes in its own library.

    python benchmarks/throughput.py [--model NAME]

The images are JPEG files made from the demo's photographs, 224 pixels a side or 12 megapixels.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import open_clip
import torch
from PIL import Image

from toposentry import Sentry, attack, load_model
from toposentry.experiments.photographs import MODEL, random_crops


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def save(folder: Path, images: list[Image.Image]) -> list[Path]:
    folder.mkdir()
    for number, image in enumerate(images):
        image.save(folder / f"{number}.jpg", quality=90)
    return sorted(folder.iterdir())


@torch.no_grad()
def plain_passes(network: torch.nn.Module, transform: Callable, paths: list[Path]) -> None:
    for start in range(0, len(paths), 32):
        network(torch.stack([transform(Image.open(path)) for path in paths[start : start + 32]]))


def run(folder: Path, name: str) -> None:
    crops = [Image.fromarray(crop) for crop in random_crops(228)[0]]
    clean, small = save(folder / "clean", crops[:100]), save(folder / "small", crops[100:])
    large = save(folder / "large", [crop.resize((4000, 3000)) for crop in crops[100:132]])
    model = load_model(name, labels=["cat", "dog"], device="cpu")
    peer, transform = open_clip.create_model_from_pretrained(f"hf-hub:{name}")
    sentry = Sentry(model).fit(clean)
    sentry.save(folder / "a.sentry")
    plain_passes(peer.visual.eval(), transform, small[:32])

    def command(*paths: Path) -> None:
        arguments = [sys.executable, "-m", "toposentry", "scan", folder / "a.sentry", "--device=cpu", *paths]
        assert subprocess.run(arguments, capture_output=True).returncode in (0, 1, 3)

    works = {
        "open_clip in float32, one pass an image": (128, lambda: plain_passes(peer.visual, transform, small)),
        "`Sentry.fit`": (100, lambda: Sentry(model).fit(clean)),
        "`Sentry.scan`": (128, lambda: sentry.scan(small)),
        "`Sentry.scan`, 12 megapixels": (32, lambda: sentry.scan(large)),
        "`Sentry.check`, one by one": (16, lambda: [sentry.check(path) for path in small[:16]]),
        "`attack`, PGD with 10 steps": (16, lambda: attack(model, small[:16])),
        "`toposentry scan`, with start-up": (128, lambda: command(*small)),
        "`toposentry scan` of one image": (1, lambda: command(small[0])),
    }
    print(f"{name}, {model.recipe.precision}, {torch.get_num_threads()} threads\n")
    print("| Work | Images | Seconds | Images a second |\n| --- | --- | --- | --- |")
    for title, (count, work) in works.items():
        taken = seconds(work)
        print(f"| {title} | {count} | {taken:.1f} | {count / taken:.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="an open_clip model on the Hugging Face Hub")
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), parser.parse_args().model)
