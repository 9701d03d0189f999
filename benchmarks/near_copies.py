"""Harmless series of near copies: bursts, a fixed camera, real video, and a popular picture."""

import gzip
import io
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

# Debian's packages opencv-doc and python3-imageio hold these. The first of each row is from a fixed camera.
VIDEOS = {
    "tuning": ("vtest.avi", "Megamind.avi", "box.mp4.gz"),
    "reported": ("tree.avi", "cup.mp4.gz", "cockatoo.mp4", "realshort.mp4"),
}
Random = np.random.Generator


def saved(image: Image.Image, kind: str = "JPEG", **options: int) -> Image.Image:
    image.save(content := io.BytesIO(), kind, **options)
    return Image.open(content).convert(image.mode)


def noisy(image: Image.Image, levels: float, random: Random) -> Image.Image:
    values = np.asarray(image)
    return Image.fromarray(
        (values + random.normal(0, levels, values.shape)).round().clip(0, 255).astype("u1")
    )


def burst(image: Image.Image, random: Random) -> Iterator[Image.Image]:
    """A camera in the hand: shifts of up to 1% of the side, small changes of exposure, noise and JPEG."""
    while True:
        across, down = random.uniform(-0.01, 0.01, 2) * image.size
        moved = image.rotate(random.normal(0, 0.2), Image.Resampling.BICUBIC, translate=(across, down))
        yield saved(
            noisy(ImageEnhance.Brightness(moved).enhance(random.normal(1, 0.02)), 2, random), quality=92
        )


def still(image: Image.Image, random: Random) -> Iterator[Image.Image]:
    """A camera on a tripod, whose frames differ only by noise. Half of these cameras save JPEG files."""
    levels, quality = random.uniform(1, 5), int(random.integers(70, 96) * (random.random() < 0.5))
    while True:
        frame = noisy(image, levels, random)
        yield saved(frame, quality=quality) if quality else frame


def reposts(image: Image.Image, random: Random) -> Iterator[Image.Image]:
    """One picture, after each person's app has resized it, saved it again, or tinted it."""
    while True:
        copy, scale = image, random.uniform(0.6, 1.5)
        if random.random() < 0.5:
            copy = copy.resize([round(side * scale) for side in copy.size], Image.Resampling.LANCZOS)
        if random.random() < 0.3:
            gains = random.normal(1, 0.05, len(copy.getbands()))
            copy = copy.point([min(255, round(level * gain)) for gain in gains for level in range(256)])
        yield saved(copy, ("JPEG", "WEBP")[random.integers(2)], quality=int(random.integers(50, 98)))


def memes(image: Image.Image, random: Random) -> Iterator[Image.Image]:
    """One picture with a new caption each time, saved without loss."""
    font = ImageFont.load_default(max(6, image.height // 12))
    while True:
        words = "".join(random.choice(list("abcdefghijklmnopqrstuvwxyz    "), random.integers(5, 20)))
        colour = ("white", "yellow", "red", "black")[random.integers(4)]
        ImageDraw.Draw(copy := image.copy()).text((image.width // 8, image.height * 0.8), words, colour, font)
        yield copy


SERIES = {"Burst": burst, "Fixed camera": still, "Reposts": reposts, "Captions": memes}


def video(folder: Path, name: str) -> list[Image.Image]:
    """Return the frames of the video called `name`, somewhere under `folder`. This needs ffmpeg."""
    content = next(folder.rglob(name)).read_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "video")).write_bytes(gzip.decompress(content) if ".gz" in name else content)
        options = ["-v", "quiet", "-fps_mode", "passthrough", "-frames:v", "400"]
        subprocess.run(["ffmpeg", "-i", file, *options, f"{scratch}/%05d.bmp"], check=True)
        return [Image.open(frame).convert("RGB") for frame in sorted(Path(scratch).glob("*.bmp"))]
