"""Detection and false-alarm rates of the default detector, as the tables in docs/results.md.

    python benchmarks/detection.py DATA --dataset cifar10

DATA is a folder with `cifar10-test.npz` (keys `images` and `classes`), or with `imagenet-val-3k.zip` and
`imagenet-labels.txt`. Attacked images and measurements are cached in chunks, so a stopped run resumes.
Delete the cache after changing an attack or what the detector measures.
"""

import argparse
import sys
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from toposentry import attack, load_model
from toposentry.arrays import join, take
from toposentry.detectors import DefaultDetector
from toposentry.experiments.cache import Cache
from toposentry.experiments.controls import noisy, recompressed
from toposentry.images import ImageStream
from toposentry.sentry.calibration import calibrate
from toposentry.sentry.measuring import measure
from toposentry.stats import intervals

ALPHA = 0.05
KEY = b"detection benchmark"
CHUNK = 50
# The detector's settings were chosen on this many images at the start of each data set, which are left out.
TUNING = {"cifar10": 2_700, "imagenet": 500}
POOL, ORIGINALS = 2_450, 250
ATTACKS = {"PGD 4/255": ("pgd", 4, 250), "PGD 1/255": ("pgd", 1, 150), "FGSM 4/255": ("fgsm", 4, 250)}
BATCH_SIZES = (10, 100, 1_000)


def load_dataset(data: Path, name: str) -> tuple[np.ndarray, list[str] | Path]:
    if name == "cifar10":
        archive = np.load(data / "cifar10-test.npz")
        return archive["images"][TUNING[name] :][: POOL + ORIGINALS], archive["classes"].tolist()
    with zipfile.ZipFile(data / "imagenet-val-3k.zip") as archive:
        names = sorted(name for name in archive.namelist() if not name.endswith("/"))
        rows = np.random.default_rng(0).permutation(len(names))[TUNING[name] :][: POOL + ORIGINALS]
        images = [np.asarray(Image.open(archive.open(names[row])).convert("RGB")) for row in rows]
    return np.stack(images), data / "imagenet-labels.txt"


def in_chunks(
    cache: Cache, function: Callable[[np.ndarray], dict], recipe: object, images: np.ndarray
) -> dict:
    chunks = np.split(images, range(CHUNK, len(images), CHUNK))
    return join([cache.get(recipe, chunk, partial(function, chunk)) for chunk in chunks])


def measure_groups(model, images: np.ndarray, cache: Cache) -> tuple[dict, dict[str, dict]]:
    """Measurements of the clean pool, and of each attack and harmless change of the images outside it."""
    detector, originals = DefaultDetector(), images[POOL:]

    def attack_chunk(name: str, levels: int, chunk: np.ndarray) -> dict:
        results = attack(model, chunk, attack=name, eps=levels / 255)
        return {key: np.stack([getattr(result, key) for result in results]) for key in ("image", "success")}

    def measure_chunk(chunk: np.ndarray) -> dict:
        batches = measure(model, detector, KEY, ImageStream(chunk), title="", progress=False)
        return join([batch.arrays for batch in batches])

    groups = {}
    for title, (name, levels, count) in ATTACKS.items():
        print(title, file=sys.stderr)
        made = in_chunks(cache, partial(attack_chunk, name, levels), (model.recipe, title), originals[:count])
        groups[f"{title} ({made['success'].mean():.0%} succeed)"] = made["image"][made["success"]]
    groups["Noise ±4/255"] = noisy(originals, 4, seed=0)
    groups["JPEG 75"] = recompressed(originals, 75)

    print("Measuring", file=sys.stderr)
    measured = partial(in_chunks, cache, measure_chunk, (model.recipe, detector.settings.views, KEY))
    return measured(images[:POOL]), {title: measured(group) for title, group in groups.items()}


class Refit:
    """A fit on a random part of the pool. The rest of the pool plays the incoming clean images."""

    def __init__(self, pool: dict, size: int, seed: int) -> None:
        self.random = np.random.default_rng([1, seed])
        fitted, held_out = np.split(self.random.permutation(POOL), [size])
        self.detector = DefaultDetector()
        self.calibration = calibrate(self.detector, take(pool, fitted), seed)
        self.clean = self.scores(take(pool, held_out))

    def scores(self, measured: dict) -> np.ndarray:
        scores = self.detector.score(measured)
        return np.stack([scores.attacked, scores.altered], axis=1)

    def verdicts(self, scores: np.ndarray) -> np.ndarray:
        return np.array([judged.verdict(ALPHA) for judged in self.calibration.judge_images(*scores.T)])

    def batch_verdict(self, scores: np.ndarray, identities: np.ndarray) -> str:
        return self.calibration.judge_batch(*scores.T, identities).verdict(ALPHA)

    def power(self, attacked: np.ndarray, trials: int) -> float:
        """The share of batches of 5 attacked and 95 clean images that are called attacked."""
        draw = partial(self.random.choice, replace=False)
        batches = (np.concatenate([draw(attacked, 5), draw(self.clean, 95)]) for _ in range(trials))
        return np.mean([self.batch_verdict(batch, np.arange(100)) == "attacked" for batch in batches])

    def level(self, size: int, repeats: bool, trials: int) -> float:
        """The share of clean batches that are not called clean.

        With `repeats`, a fifth as many images fill the batch, in uneven numbers of copies.
        """
        alarms = 0
        for _ in range(trials):
            draws = self.random.choice(self.clean, size, replace=False)
            identities = self.random.integers(size // 5, size=size) if repeats else np.arange(size)
            alarms += self.batch_verdict(draws[identities], identities) != "clean"
        return alarms / trials


def share(hits: np.ndarray) -> str:
    interval = intervals.share(hits)
    return f"{100 * np.mean(hits):.1f} ({100 * interval.low:.1f} to {100 * interval.high:.1f})"


def spread(rates: list[float]) -> str:
    low, high = np.quantile(rates, [0.05, 0.95])
    return f"{100 * np.mean(rates):.1f} ({100 * low:.1f} to {100 * high:.1f})"


def print_table(header: list[str], rows: list[list]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print()


def report(pool: dict, groups: dict[str, dict], size: int, refits: int, trials: int) -> None:
    fits = [Refit(pool, size, seed) for seed in range(refits)]
    rows = []
    for title, measured in {"Clean": None, **groups}.items():
        scores = [fit.clean if measured is None else fit.scores(measured) for fit in fits]
        verdicts = [fit.verdicts(values) for fit, values in zip(fits, scores, strict=True)]
        powers = [fit.power(values, trials // 4) for fit, values in zip(fits, scores, strict=True)]
        hits = [[verdict == "attacked" for verdict in verdicts], [verdict != "clean" for verdict in verdicts]]
        first = [share(kind[0]) for kind in hits]
        across = [spread([np.mean(fit_hits) for fit_hits in kind]) for kind in hits]
        rows.append([title, len(verdicts[0]), *first, *across, "" if measured is None else spread(powers)])
    kinds = ["`attacked`", "Not `clean`"]
    print_table(["Images", "n", *kinds, *(f"{kind}, refits" for kind in (*kinds, "5 in 100"))], rows)

    rows = []
    for repeats in (False, True):
        for batch_size in (count for count in BATCH_SIZES if count <= POOL - size):
            levels = np.array([fit.level(batch_size, repeats, trials) for fit in fits])
            title = f"{batch_size:,}{', with repeats' if repeats else ''}"
            rows.append([title, f"{100 * levels.mean():.2f}", f"{np.sum(levels <= ALPHA)} of {refits}"])
    print_table(["Clean batch", "Mean % not `clean`", "Refits that keep 5%"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--dataset", choices=["cifar10", "imagenet"], required=True)
    parser.add_argument("--model", default="timm/vit_base_patch32_clip_224.openai")
    parser.add_argument("--cache", type=Path, default=Path(".cache/detection"))
    parser.add_argument("--fit", type=int, default=1_400, help="clean images in each fit")
    parser.add_argument("--refits", type=int, default=100)
    parser.add_argument("--trials", type=int, default=400, help="clean batches of each size, per refit")
    arguments = parser.parse_args()
    images, labels = load_dataset(arguments.data, arguments.dataset)
    model = load_model(arguments.model, labels=labels)
    pool, groups = measure_groups(model, images, Cache(arguments.cache))
    print(f"{arguments.model} on {arguments.dataset}, {model.recipe.precision}\n")
    report(pool, groups, arguments.fit, arguments.refits, arguments.trials)


if __name__ == "__main__":
    main()
