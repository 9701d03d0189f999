"""Scans, attacks and losses on a GPU, as a section of docs/tables/speed.md.

    make cuda

The models have random weights, so nothing is downloaded. They agree on nothing, so there is no gate, and
every image gets every pass.
"""

import argparse
from collections.abc import Iterator
from functools import partial

import open_clip
import timm
import torch

from pages import write_section
from speed import INTRODUCTION
from speed_topology import embeddings
from timing import duration, heading, median_seconds, row
from tiny import sized
from toposentry import Sentry, attack, wrap
from toposentry.demo.photographs import random_crops
from toposentry.stats import mmd_test
from toposentry.topology import total_persistence_loss

FITTED, SCANNED, ATTACKED, POINTS = sized((300, 1_024, 128, 3_100), (110, 4, 2, 40))


def rows(device: str) -> Iterator[str]:
    layers, width = sized((12, 768), (3, 64))
    tower = open_clip.transformer.VisionTransformer(224, 32, width, layers, width // 64, 4, output_dim=10)
    small = timm.create_model("vit_small_patch14_dinov2", img_size=126, depth=sized(12, 1))
    colours = {"mean": [0.5] * 3, "std": [0.25] * 3}
    model = wrap(tower.to(device).requires_grad_(False), size=224, outputs="logits", **colours)
    second = wrap(small.to(device).requires_grad_(False), size=126, outputs="embedding", **colours)
    pixels = torch.from_numpy(random_crops(FITTED + SCANNED)[0]).permute(0, 3, 1, 2)
    sentry = Sentry(model, second_model=second).fit(pixels[:FITTED], independent=True, screen=False)
    images, points = pixels[FITTED:], embeddings(POINTS).to(device).requires_grad_()
    works = {
        f"The model alone, {SCANNED:,} images": torch.no_grad()(partial(model, images)),
        "`scan` of the same": partial(sentry.scan, images),
        "The model alone, one image": torch.no_grad()(partial(model, images[:1])),
        "`check` of the same": partial(sentry.check, images[0]),
        f"PGD-10, {ATTACKED} images": partial(attack, model, images[:ATTACKED], steps=10),
        f"TP loss and gradient, {POINTS:,} points": lambda: total_persistence_loss(
            points, points[:10]
        ).backward(),
        "`mmd_test` on the same points": partial(mmd_test, *points.detach().chunk(2)),
    }
    yield f"ViT-B/32 in {model.recipe.precision}, and DINOv2-S as the second model, with random weights.\n"
    yield heading("Work", "Time")
    for title, work in works.items():
        work()
        yield row(title, duration(median_seconds(work, 3)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda")
    chosen = parser.parse_args().device
    torch.manual_seed(0)
    print(text := "\n".join(rows(chosen)))
    name = torch.cuda.get_device_name(chosen) if "cuda" in chosen else chosen
    write_section("speed", INTRODUCTION, f"Random weights, on {name}", text)
