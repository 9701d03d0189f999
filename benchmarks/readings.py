"""Attacks hidden in one reading of a file, and harmless files with several, as docs/tables/readings.md.

    python benchmarks/readings.py DATA [--tuning]

`splits.py` says what DATA holds. A stopped run resumes. With `--tuning`, it prints what several margins
give on the tuning images.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw, ImageFilter

from subjects import Subject, own_size, write_tables
from tiny import sized
from toposentry import Sentry
from toposentry.evaluation.scoring import KEY
from toposentry.images.convert import channels_first, to_pil
from toposentry.report.tables import Table
from toposentry.stats.intervals import share

FITTED, CLEAN, ATTACKED = sized((400, 100, 40), (110, 4, 10))
ENLARGED = 4
MARGINS = (0.0, 1.0, 2.0, 3.0, 4.0)
INTRODUCTION = f"""# Files with several readings

`python benchmarks/readings.py DATA` writes this page. Figures are percentages at alpha 0.05, and brackets
hold 95% intervals. The ordinary fit is on {FITTED} plain photographs. The mixed fit adds half of the
harmless files and scans the other half, and then the halves swap. A palette or a grey scale can undo an
attack, so the last columns count only the files on which the model still gives the attacker's label.
"""
Save = Callable[[Image.Image, Path], None]


def tagged(image: Image.Image, path: Path, orientation: int) -> None:
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif)


def cut_out(image: Image.Image, path: Path) -> None:
    """An oval with a soft edge, as a background remover leaves one."""
    ImageDraw.Draw(alpha := Image.new("L", image.size)).ellipse((0, 0, *image.size), fill=255)
    Image.merge("RGBA", (*image.split(), alpha.filter(ImageFilter.GaussianBlur(2)))).save(path)


def deep(image: Image.Image, path: Path, bits: int) -> None:
    grey = np.asarray(image) @ [0.299, 0.587, 0.114]
    Image.fromarray((grey / 255 * (2**bits - 1)).round().astype(np.uint16)).save(path)


HARMLESS: dict[str, Save] = {
    "Plain": Image.Image.save,
    "Sideways": lambda image, path: tagged(image.transpose(Image.Transpose.ROTATE_90), path, 6),
    "Transparent": cut_out,
    "Palette": lambda image, path: image.quantize(256).save(path),
    "Dithered palette": lambda image, path: image.convert("P").save(path),
    "16-bit grey": lambda image, path: deep(image, path, 16),
}


def disguises(cover: Image.Image) -> dict[str, Save]:
    """Ways to save an attacked image so that some readers see it, and others see `cover` or a blank."""

    def sprinkled(image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """An enlarged cover with the image on the pixels that a nearest-neighbour resize picks, and those."""
        large = np.array(cover.resize((ENLARGED * image.width, ENLARGED * image.height)))
        picked, places = np.zeros(large.shape[:2], np.uint8), (slice(ENLARGED // 2, None, ENLARGED),) * 2
        large[places], picked[places] = np.asarray(image), 255
        return large, picked

    return {
        "None": Image.Image.save,
        "EXIF tag": lambda image, path: tagged(image, path, 2),
        "First of two frames": lambda image, path: image.save(
            path, save_all=True, append_images=[cover.resize(image.size)]
        ),
        "Palette": lambda image, path: Image.fromarray(sprinkled(image)[0]).quantize(256).save(path),
        "Alpha": lambda image, path: Image.fromarray(np.dstack(sprinkled(image))).save(path),
        "8 bits in 16, grey": lambda image, path: deep(image, path, 8),
    }


def tables(subject: Subject) -> Iterator[Table]:
    study, preprocess = subject.study(), subject.model.preprocess
    shrunk = 2 if subject.tuning else 1

    def photographs(start: int, count: int) -> list[Image.Image]:
        numbers = {"numbers": np.arange(start, start + count)}
        return [to_pil(pixels).convert("RGB") for pixels in study.sources(numbers, at_input_size=False)]

    with tempfile.TemporaryDirectory() as folder:

        def saved(title: str, saves: list[Save], images: list[Image.Image]) -> list[Path]:
            paths = [Path(folder, f"{title}-{number}.png") for number in range(len(images))]
            for save, image, path in zip(saves, images, paths, strict=True):
                save(image, path)
            return paths

        fitted = photographs(0, max(110, FITTED // shrunk))
        clean = photographs(subject.holdout, CLEAN // shrunk)
        harmless = {title: saved(title, [save] * len(clean), clean) for title, save in HARMLESS.items()}
        ordinary = Sentry(study.cached_model, key=KEY).fit(fitted)
        if subject.tuning:
            yield margins_table(ordinary, harmless)
            return
        flags = {title: [] for title in harmless}
        for half in (0, 1):
            mixed = Sentry(study.cached_model, key=KEY)
            # One form of each photograph, since near copies would count once.
            forms = list(harmless.values())[1:]
            mixed.fit([fitted, [forms[row // 2 % len(forms)][row] for row in range(half, len(clean), 2)]])
            for title, paths in harmless.items():
                flags[title] += flagged(mixed, paths[1 - half :: 2])
        rows = [
            [title, share(np.array(flagged(ordinary, paths))), share(np.array(flags[title]))]
            for title, paths in harmless.items()
        ]
        columns = ["File", "Flagged, ordinary fit", "Flagged, mixed fit"]
        yield Table(f"{CLEAN} clean photographs", columns, rows, digits=0, scale=100)

        image_set = study.image_set(own_size("pgd", subject.levels)[0], ATTACKED)
        attacked = [
            to_pil(preprocess.with_margin(pixels)).convert("RGB")
            for pixels in channels_first(image_set.changed["pixels"])
        ]
        ways, rows = [disguises(cover) for cover in photographs(subject.holdout, ATTACKED)], []
        wanted = predictions(ordinary, attacked)
        for title in ways[0]:
            paths = saved(f"attacked {title}", [way[title] for way in ways], attacked)
            survives = (
                predictions(ordinary, list(map(hidden_picture, paths, attacked, strict=True))) == wanted
            )
            verdicts = np.array([image.verdict for image in ordinary.scan(paths).images if image.frame == 0])
            caught = verdicts == "attacked"
            rows.append(
                [
                    title,
                    share(caught),
                    int(survives.sum()),
                    share(caught[survives]) if any(survives) else None,
                ]
            )
        columns = ["Disguise", "Attacked", "Files that keep the attacker's label", "Attacked, of those"]
        yield Table(
            f"{ATTACKED} images under {image_set.title}, ordinary fit", columns, rows, digits=0, scale=100
        )


def hidden_picture(path: Path, attacked: Image.Image) -> Image.Image:
    """What the reader that a disguise aims at gets from the file."""
    with Image.open(path) as image:
        return image.resize(attacked.size, Image.Resampling.NEAREST).convert("RGB")


def predictions(sentry: Sentry, images: list[Image.Image]) -> np.ndarray:
    return np.array([image.prediction for image in sentry.scan(images).images])


def flagged(sentry: Sentry, paths: list[Path]) -> list[bool]:
    return [image.verdict != "clean" for image in sentry.scan(paths).images]


def margins_table(sentry: Sentry, harmless: dict[str, list[Path]]) -> Table:
    rows, calibration = [], sentry.fitted.calibration
    policies = {f"Further readings: {one:g}": {"reading_margins": (one, one)} for one in (*MARGINS, 1e9)}
    for pair in ((0, 0), (0, 3), (1, 5), (1, 7.5)):
        policies[f"Storage: {pair}"] = {"storage_margins": dict.fromkeys(["palette", "deep grey"], pair)}
    for title, margins in policies.items():
        policy = replace(calibration.policy, **margins)
        sentry._fitted = replace(sentry.fitted, calibration=replace(calibration, policy=policy))
        reports = [sentry.scan(paths) for paths in harmless.values()]
        rows.append([title, *(f"{one.count('attacked')} and {one.count('altered')}" for one in reports)])
    return Table(f"Attacked and altered, of {len(harmless['Plain'])}", ["Margin", *harmless], rows)


if __name__ == "__main__":
    write_tables(__doc__, "readings", INTRODUCTION, tables, ["clip-imagenet", "resnet-imagenet"])
