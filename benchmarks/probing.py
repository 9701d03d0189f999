"""How soon the alarm `probing` rings, and whether harmless near copies ring it, as docs/tables/probing.md.

    python benchmarks/probing.py DATA --videos FOLDER

`splits.py` says what DATA holds, and `near_copies.py` names the videos. The alarm needs no scores, so this
gives it the images directly, without a detector's model passes.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, islice
from pathlib import Path

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image
from torch import Tensor

import splits
import tiny
from near_copies import SERIES, VIDEOS, burst, noisy, saved, video
from pages import argument_parser, write_section
from query_attacks import ATTACKS, LEVELS, queries
from small_cnn import small_cnn
from subjects import RESNET
from tiny import sized
from toposentry import Model
from toposentry.images.convert import from_pil, to_pil
from toposentry.report.tables import Table
from toposentry.sentry.traces import trace_of
from toposentry.serving.probing import ProbingAlarm
from toposentry.stats.intervals import share

QUERIES, SERIES_LENGTH = 30, sized(100, 6)
INTRODUCTION = f"""# Probing

`python benchmarks/probing.py DATA --videos FOLDER` writes this page. Figures are percentages, and brackets
hold 95% intervals. An attack's run is its first {QUERIES} distinct queries, at {LEVELS}/255 where it has a
budget, with four clean images before each. Runs that end sooner are left out. The rival is our own
implementation of Blacklight's fingerprints (Li et al., 2022), which rings at the first match that is not an
exact copy. [Results](../explanation/results.md#probing) says what the figures mean.
"""
# Each case has a title, a data set, a number of runs, and the length of its long stream.
CASES = {
    "cnn-cifar10": ("A small CNN on CIFAR-10", "cifar10", 100, 100_000),
    "cnn-fashion": ("A small CNN on Fashion-MNIST", "fashion-mnist", 100, 100_000),
    "resnet-imagenet": ("ResNet-18 on ImageNet", "imagenet", 20, 3_000),
}
# An attacker who knows the alarm can change each query before sending it.
DISGUISES = {
    "Square, with noise of 2/255": lambda image, random: noisy(image, 2, random),
    "Square, with noise of 8/255": lambda image, random: noisy(image, 8, random),
    "Square, as JPEG 90": lambda image, random: saved(image, quality=90),
    "Square, shifted as in a burst": lambda image, random: next(burst(image, random)),
}
Rings = Callable[[Tensor], bool]


def ours(seed: int) -> Rings:
    alarm = ProbingAlarm()
    return lambda image: alarm.count(trace_of(seed.to_bytes(4), image)) >= 1


def blacklight(seed: int) -> Rings:
    """Quantise in steps of 50, hash every window of 20 values, and match 25 of the 50 highest hashes."""
    random, seen = np.random.default_rng(seed), dict[bytes, set[int]]()
    weights, salt = random.integers(2**63, size=20, dtype=np.uint64), int(random.integers(256))

    def rings(image: Tensor) -> bool:
        values = image.permute(1, 2, 0).numpy().ravel()
        windows = sliding_window_view(((values.astype(np.uint64) + salt) % 256) // 50 + 1, len(weights))
        own = set(np.unique(windows @ weights)[-50:].tolist())
        is_match = values.tobytes() not in seen and any(len(own & other) > 25 for other in seen.values())
        seen[values.tobytes()] = own
        return is_match

    return rings


def ring_rates(runs: Sequence[Sequence[Tensor]], between: Iterator[Tensor] | None = None) -> list:
    """Return the number of `runs`, and the share of them whose own images ring each alarm."""

    def has_rung(rings: Rings, run: Sequence[Tensor], gap: int) -> bool:
        return any([*map(rings, islice(between or (), gap)), rings(image)][-1] for image in run)

    # Other images cannot keep the rival from ringing, so it is spared them.
    rung = (
        [has_rung(alarm(seed), run, gap) for seed, run in enumerate(runs)]
        for alarm, gap in ((ours, 4), (blacklight, 0))
    )
    return [str(len(runs)), *(share(np.array(one)) if one else None for one in rung)]


@dataclass
class Case:
    name: str
    data: Path
    cache: Path
    tuning: bool

    def __post_init__(self) -> None:
        self.title, self.dataset, *sizes = CASES[self.name]
        self.runs, self.length = sized(sizes, (1, 300))
        self.random = np.random.default_rng(0)

    @cached_property
    def model(self) -> Model:
        if self.dataset == "imagenet":
            return tiny.load_model(RESNET, None)
        return small_cnn(self.data, self.dataset, self.cache)

    @cached_property
    def images(self) -> list[Tensor]:
        found = splits.dataset(self.data, self.dataset, tuning=self.tuning).shuffled(
            self.model.preprocess.resize, 0
        )
        return [torch.from_numpy(pixels).permute(2, 0, 1) for _, pixels in islice(found, self.length // 5)]

    def resized(self, frames: Iterable[Image.Image]) -> list[Tensor]:
        return [self.model.preprocess.conform(from_pil(frame)) for frame in frames]

    def series(self, name: str, image: Tensor, length: int) -> list[Tensor]:
        return self.resized(islice(SERIES[name](to_pil(image), self.random), length))

    def attack_runs(self, name: str) -> list[list[Tensor]]:
        made = (queries(name, self.model, image, QUERIES, seed) for seed, image in enumerate(self.images))
        return list(islice((run for run in islice(made, 2 * self.runs) if len(run) == QUERIES), self.runs))

    def traffic(self, clips: Iterable[Sequence[Tensor]]) -> Iterator[Tensor]:
        """Yield the videos, and then images that come once, again and again, or as a harmless series."""
        yield from chain.from_iterable(clips)
        for number, image in enumerate(cycle(self.images[2 * self.runs :])):
            # Each round shows the images in another orientation, so that they are new.
            turns = number // len(self.images[2 * self.runs :])
            image = (image.flip(2) if turns % 8 > 3 else image).rot90(turns, (1, 2))
            kind, length = self.random.integers(5 * len(SERIES)), self.random.integers(2, SERIES_LENGTH)
            if kind < len(SERIES):
                yield from self.series(list(SERIES)[kind], image, length)
            else:
                yield from [image] * (length if kind == len(SERIES) else 1)


def long_stream(case: Case, clips: Iterable[Sequence[Tensor]], runs: Sequence[Sequence[Tensor]]) -> str:
    """Count the false alarms of a long stream, over which some attacks spread their queries evenly."""
    rings, gap, false_alarms, seconds = ours(0), case.length // QUERIES, 0, 0.0
    waiting, rung = deque(zip(*runs, strict=True)), np.zeros(len(runs), bool)
    for number, image in enumerate(islice(case.traffic(clips), case.length)):
        start = time.process_time()
        false_alarms += rings(image)
        seconds += time.process_time() - start
        if number % gap == 0 and waiting:
            rung |= list(map(rings, waiting.popleft()))
    return (
        f"In a stream of {case.length:,} harmless images with the videos, such series and exact repeats, the "
        f"alarm rang {false_alarms} times, and took {1000 * seconds / case.length:.1f} ms of processor "
        f"time per image. Of {len(runs)} runs of Square that sent one query every {gap:,} images of that "
        f"stream, {rung.sum()} rang it."
    )


def section(case: Case, videos: Path | None) -> str:
    others, rows, columns = cycle(case.images[2 * case.runs :]), [], ["Runs", "toposentry", "Blacklight"]
    square = case.attack_runs("Square")
    for name in ATTACKS:
        rows.append([name, *ring_rates(square if name == "Square" else case.attack_runs(name), others)])
    for title, change in DISGUISES.items():
        runs = [case.resized(change(to_pil(query), case.random) for query in run) for run in square]
        rows.append([title, *ring_rates(runs, others)])
    caught = Table(
        f"Attacks that ring within {QUERIES} queries", ["Attack", *columns], rows, digits=0, scale=100
    )

    names = VIDEOS["tuning" if case.tuning else "reported"] if videos else ()
    clips = {
        name: [case.model.preprocess.resize(from_pil(frame)) for frame in video(videos, name)]
        for name in names
    }
    rows = [
        [name, *ring_rates([case.series(name, image, SERIES_LENGTH) for image in case.images[: case.runs]])]
        for name in SERIES
    ]
    rows.append(["Real videos", *ring_rates(list(clips.values()))])
    title = f"Harmless series of {SERIES_LENGTH} copies, and whole videos, that ring"
    quiet = Table(title, ["Series", *columns], rows, digits=0, scale=100)
    return f"{caught.markdown()}\n{quiet.markdown()}\n{long_stream(case, clips.values(), square)}"


def main() -> None:
    parser = argument_parser(__doc__, list(CASES), can_tune=True)
    parser.add_argument("--videos", type=Path, help="a folder that holds the videos, such as /usr")
    arguments = parser.parse_args()
    for name in arguments.only:
        case = Case(name, arguments.data, arguments.cache, arguments.tuning)
        text = section(case, arguments.videos)
        write_section("probing", INTRODUCTION, case.title, text, tuning=case.tuning)


if __name__ == "__main__":
    main()
