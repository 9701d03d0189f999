"""What the default detector adds to the model's own pass, in a batch and for one image."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from speed_models import FITTED, load_second, photographs, read_pixels
from subjects import RESNET
from timing import MISSED, Pair, duration, heading, row, seconds, take_turns
from tiny import sized
from toposentry import Model, Sentry, attack, load_model
from toposentry.demo.photographs import MODEL

CLEAN, ATTACKED, CHECKED = sized((256, 24, 30), (8, 4, 2))
_MAX_ADDED, _MAX_CHECK = 0.7, 2


def examined(sentry: Sentry, images: torch.Tensor) -> float:
    return float(
        np.mean([image.evidence["view_insertion"] is not None for image in sentry.scan(images).images])
    )


@torch.no_grad()
def costs(folder: Path, data: Path | None, device: str) -> Iterator[str]:
    paths, labels = photographs(folder, data, FITTED + CLEAN)
    yield "The added cost is in units of the model's own pass, and no file is decoded. For CLIP on clean"
    yield f"traffic, its target is {_MAX_ADDED}, and that of a `check` is {_MAX_CHECK} times as long.\n"
    columns = "Model", "Traffic", "Examined in full", "The model, per image", "Added cost"
    yield heading(*columns, "One image, the model", "Median `check`", "Times as long")
    for title, name in sized({"CLIP ViT-B/32": MODEL, "ResNet-18": RESNET}, {"CLIP": MODEL}).items():
        model = load_model(name, default_labels=labels, device=device)
        pixels = torch.stack(list(map(model.preprocess.resize, read_pixels(paths))))
        # Without a crop margin, an image at the input size has one reading, as a file of another size has.
        model = Model(
            model.backend,
            replace(model.recipe, preprocess=replace(model.preprocess, crop_fraction=1.0)),
            model.class_vectors,
        )
        sentry, clean = Sentry(model, second_model=load_second(model)).fit(pixels[:FITTED]), pixels[FITTED:]
        results = attack(model, clean[:ATTACKED], steps=3)
        attacked = torch.stack([torch.from_numpy(np.array(one.image)).permute(2, 0, 1) for one in results])
        for traffic, images in {"Clean": clean, "All attacked": attacked}.items():
            share, parts = examined(sentry, images), images.split(128)
            sides = ([partial(run, part) for part in parts] for run in (model, sentry.scan))
            alone, guarded = take_turns(Pair(title, *sides))[0]
            ones = [
                (seconds(partial(model, one)), seconds(partial(sentry.check, one)))
                for one in images[:CHECKED].split(1)
            ]
            (single, checked), added = np.median(ones, axis=0), guarded / alone - 1
            if name == MODEL and images is clean:
                MISSED.extend(
                    ["The added cost"] * (added > _MAX_ADDED)
                    + ["`check`"] * int(checked > _MAX_CHECK * single)
                )
            cells = (
                f"{share:.0%}",
                duration(alone / len(images)),
                f"{added:.2f}",
                duration(single),
                duration(checked),
            )
            yield row(title, traffic, *cells, f"{checked / single:.2f}")
