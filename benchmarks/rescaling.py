"""Pictures that appear only under a resize without antialiasing, as docs/tables/rescaling.md.

    python benchmarks/rescaling.py DATA

`splits.py` says what DATA holds. A run takes a few minutes for each section.
"""

import io
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter, minimum_filter
from torch import Tensor
from torch.nn.functional import interpolate

import splits
import tiny
from pages import parse_arguments, write_section
from subjects import CLIP, RESNET
from tiny import sized
from toposentry import Model, Sentry
from toposentry.attacks.rescaling import bicubic, hide
from toposentry.images import ImageStream
from toposentry.images.aliasing import hidden_pictures
from toposentry.images.convert import encode, from_pil, to_pil
from toposentry.report.tables import Table
from toposentry.stats.intervals import share

INTRODUCTION = """# Rescaling attacks

`python benchmarks/rescaling.py DATA` writes this page. Figures are percentages at alpha 0.05, and brackets
hold 95% intervals. An attack hides one photograph in an enlarged copy of another, with 3 to 6 times the side
of the model's input. It counts if PyTorch's `interpolate` then makes the model give another class than for
the visible photograph. The rival is our own implementation of Decamouflage's minimum filter (Kim et al.,
2021), with a threshold that flags 5% of the harmless images.
[Results](../explanation/results.md#rescaling-attacks) says what the figures mean.
"""
CASES = {
    "clip-imagenette": ("CLIP ViT-B/32 on Imagenette", CLIP),
    "resnet-imagenet": ("ResNet-18 on ImageNet", RESNET),
}
FITTED, ATTACKED, HARMLESS = sized((100, 16, 200), (100, 2, 4))
KERNELS = "nearest", "nearest-exact", "bilinear", "bicubic"


def blurred(pixels: Tensor) -> Tensor:
    return torch.from_numpy(gaussian_filter(pixels.float().numpy(), (0, 3, 3)))


def mosaic(photographs: list[Tensor]) -> Tensor:
    """Join 16 photographs into one large image, which has more fine detail than a camera's."""
    return torch.cat([torch.cat(photographs[start : start + 4], dim=2) for start in (0, 4, 8, 12)], dim=1)


def minimum_filter_score(pixels: Tensor) -> float:
    values = pixels.float().mean(dim=0).numpy()
    return float(np.mean((values - minimum_filter(values, 2)) ** 2))


def attacked(model: Model, photographs: Iterator[Tensor], kernel: str, disguise: str) -> Iterator[Tensor]:
    """Yield images that fool the model if a service scales them with `kernel`, and then crops."""
    random, preprocess = np.random.default_rng(0), model.preprocess
    for visible, secret in islice(zip(photographs, photographs, strict=False), 3 * ATTACKED):
        height, width = (random.uniform(3, 6, 2) * preprocess.size).astype(int).tolist()
        rows, columns, top, left = preprocess.geometry(height, width)
        picture, small = bicubic(secret, rows, columns).float(), bicubic(visible, rows, columns)
        if disguise == "only its fine detail":
            picture = (picture - blurred(picture) + blurred(small)).clamp(0, 255)
        image = hide(cover := bicubic(visible, height, width), picture, kernel, 4)
        if disguise == "as JPEG 95":
            image = from_pil(Image.open(io.BytesIO(encode(image, "JPEG", quality=95, subsampling=0))))
        seen = interpolate(image[None].float(), (rows, columns), mode=kernel)[0].clamp(0, 255).round().byte()
        seen = seen[:, top : top + preprocess.size[0], left : left + preprocess.size[1]]
        with torch.no_grad():
            before, after = model(
                torch.stack([preprocess.resize(cover), preprocess.conform(seen)])
            ).logits.argmax(dim=1)
        if before != after:
            yield image


def section(name: str, data: Path, tuning: bool) -> str:
    dataset = splits.dataset(data, name.partition("-")[2], tuning=tuning)
    model = tiny.load_model(CASES[name][1], dataset.classes)
    shuffled = dataset.shuffled(
        lambda pixels: bicubic(pixels.expand(3, -1, -1), *sized((256, 256), (48, 48))), 0
    )
    photographs = [
        torch.from_numpy(pixels).permute(2, 0, 1) for _, pixels in islice(shuffled, sized(1_200, 200))
    ]
    sentry, rest = Sentry(model).fit(photographs[:FITTED]), photographs[FITTED:]
    random, seconds, has_readings, rival_scores, is_rescaled = np.random.default_rng(0), 0.0, [], [], []
    for _ in range(HARMLESS):
        image = mosaic([rest[row] for row in random.choice(len(rest), 16)])
        image = image[:, : random.integers(len(image[0]) * 0.6, len(image[0]))]
        picture, start = to_pil(image), time.process_time()
        geometries = model.preprocess.geometries(picture.height, picture.width)
        has_readings.append(any(hidden_pictures(picture, geometries, model.preprocess.size)))
        seconds += time.process_time() - start
        rival_scores.append(minimum_filter_score(image))
        is_rescaled.append(has_readings[-1] and sentry.check(image).reason == "rescaled")
    threshold, rows = np.quantile(rival_scores, 0.95), []
    disguised = ("nearest", "as JPEG 95"), ("bilinear", "only its fine detail")
    for kernel, disguise in (*((kernel, "") for kernel in KERNELS), *disguised):
        images = list(islice(attacked(model, iter(rest := rest[::-1][1:]), kernel, disguise), ATTACKED))
        results = sentry.scan(ImageStream(images)).images if images else ()
        caught = (
            [one.verdict == "attacked" for one in results],
            [minimum_filter_score(one) > threshold for one in images],
        )
        rates = (share(np.array(one)) if one else None for one in caught)
        rows.append([", ".join(filter(None, (kernel, disguise))), str(len(images)), *rates])
    table = Table(
        "Called attacked", ["Attack", "n", "toposentry", "Minimum filter"], rows, digits=0, scale=100
    )
    return (
        f"{table.markdown()}\nThe sentry is fitted on {FITTED} photographs. Of {HARMLESS} harmless mosaics "
        f"of 16 photographs, {sum(has_readings)} needed a further model pass, and {sum(is_rescaled)} were "
        f"called `rescaled`. The comparison of pixels took {1000 * seconds / HARMLESS:.0f} ms of processor "
        "time for each."
    )


def main() -> None:
    arguments = parse_arguments(__doc__, list(CASES), can_tune=True)
    for name in arguments.only:
        text = section(name, arguments.data, arguments.tuning)
        write_section("rescaling", INTRODUCTION, CASES[name][0], text, tuning=arguments.tuning)


if __name__ == "__main__":
    main()
