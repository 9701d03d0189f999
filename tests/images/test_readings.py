"""Each pipeline that a service might use is the oracle for one reading."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from open_clip import image_transform
from PIL import ExifTags, Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from helpers import noise_images
from toposentry.images import ImageStream
from toposentry.models.preprocess import Preprocess

PREPROCESS = Preprocess((12, 12), (0,) * 3, (1,) * 3, "bicubic")
OPEN_CLIP = image_transform(12, is_train=False, mean=(0,) * 3, std=(1,) * 3)
PIPELINES = {
    "open_clip": lambda image: image,
    "torchvision": lambda image: image.convert("RGB"),
    "transformers": lambda image: Image.fromarray(convert_to_rgb(image, return_numpy=True)),
}
pytestmark = pytest.mark.filterwarnings("ignore:Palette images with Transparency")


def frame_of(source, preprocess=PREPROCESS):
    (frame,) = ImageStream(source).resized_frames(preprocess)
    return frame


def served(image):
    return (OPEN_CLIP(image) * 255).round().byte()


def is_among(pixels, frame):
    return any(torch.equal(pixels, reading) for reading in frame.readings)


@given(
    st.sampled_from(["RGB", "L", "RGBA", "LA", "P", "clear P", "1", "CMYK"]),
    st.integers(1, 8),
    st.sampled_from(list(PIPELINES)),
    st.booleans(),
)
def test_what_any_pipeline_serves_is_a_reading(tmp_path_factory, mode, orientation, pipeline, applies_exif):
    image = Image.fromarray(noise_images(1, 31, 40, channels=4)[0])
    image = (
        image.quantize(16)
        if mode == "clear P"
        else image.convert("RGB").convert(mode)
        if mode == "P"
        else image.convert(mode)
    )
    (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
    image.save(path := tmp_path_factory.getbasetemp() / f"a.{'jpg' if mode == 'CMYK' else 'png'}", exif=exif)
    with Image.open(path) as opened:
        pixels = served(PIPELINES[pipeline](ImageOps.exif_transpose(opened) if applies_exif else opened))
        upright = served(ImageOps.exif_transpose(opened).convert("RGB"))
        for source in (path, opened):
            assert is_among(pixels, frame := frame_of(source))
            assert torch.equal(frame.pixels, upright)


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_an_ordinary_file_has_one_reading(mode, tmp_path):
    Image.fromarray(noise_images(1, 31, 40)[0]).convert(mode).save(tmp_path / "a.png")
    assert not frame_of(tmp_path / "a.png").other_readings


@pytest.mark.parametrize("kind", ["png", "tif", "pgm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 16])
def test_16_bit_files_are_read_by_their_range(kind, bits, tmp_path):
    levels = noise_images(1, 12, 12, channels=1)[0, :, :, 0]
    Image.fromarray(levels.astype(np.uint16) << bits - 8).save(path := tmp_path / f"a.{kind}")
    frame = frame_of(path)
    np.testing.assert_array_equal(frame.pixels[0], levels)
    assert all(reading.max() > 3 for reading in frame.readings)
    if bits == 12:
        assert is_among(torch.from_numpy(levels >> 4).expand(3, -1, -1), frame)


def save_deep_png(path, values):
    def chunk(kind, content):
        return (
            struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))
        )

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = struct.pack(">IIBBBBB", values.shape[1], len(values), 16, 2, 0, 0, 0)
    path.write_bytes(
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize("options", [None, {"byteorder": "<"}, {"byteorder": ">"}, {"compression": "zlib"}])
@pytest.mark.parametrize("bits", [8, 12, 16])
def test_16_bit_colour_is_read_by_its_range_too(options, bits, tmp_path):
    values = (levels := noise_images(1, 12, 12)[0]).astype(np.uint16) << bits - 8
    if options is None:
        save_deep_png(tmp_path / "a", values)
    else:
        tifffile.imwrite(tmp_path / "a", values, photometric="rgb", **options)
    np.testing.assert_array_equal(frame_of(tmp_path / "a").pixels.permute(1, 2, 0), levels)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turned_tiff_is_also_read_as_it_is_stored(orientation, tmp_path):
    stored, tags = noise_images(1, 12, 12)[0], [(ExifTags.Base.Orientation, "H", 1, orientation)]
    tifffile.imwrite(tmp_path / "a.tif", stored, extratags=tags)
    frame = frame_of(tmp_path / "a.tif")
    np.testing.assert_array_equal(frame.pixels.permute(1, 2, 0), Image.open(tmp_path / "a.tif"))
    np.testing.assert_array_equal(frame.other_readings["EXIF orientation ignored"].permute(1, 2, 0), stored)


def test_a_drawing_that_lies_in_the_alpha_channel_is_read_on_white():
    drawing = np.zeros((12, 12, 4), np.uint8)
    drawing[3:9, 3:9, 3] = 255
    for source in (drawing, Image.fromarray(drawing)):
        frame = frame_of(source)
        np.testing.assert_array_equal(frame.pixels[0], 255 - drawing[:, :, 3])
        assert not frame.other_readings


def test_an_array_of_the_input_size_is_read_with_and_without_the_crop():
    cropping = Preprocess((12, 12), (0,) * 3, (1,) * 3, crop_fraction=0.75)
    tensor = torch.from_numpy(array := noise_images(1, 12, 12)[0]).permute(2, 0, 1)
    cropped = frame_of(Image.fromarray(array), cropping)
    assert not cropped.other_readings
    assert not torch.equal(cropped.pixels, tensor)
    for source, expected in (
        (array, [cropped.pixels, tensor]),
        (tensor, [tensor, cropped.pixels]),
        (tensor / 255, [tensor]),
    ):
        assert torch.equal(torch.stack(frame_of(source, cropping).readings), torch.stack(expected))


def test_longdouble_pixels_are_read(tmp_path):
    np.save(tmp_path / "a.npy", (levels := noise_images(1, 12, 12)).astype(np.longdouble) / 255)
    np.testing.assert_array_equal(frame_of(tmp_path).pixels.permute(1, 2, 0), levels[0])


def test_every_frame_of_a_gif_counts_as_a_palette(tmp_path):
    first, *rest = map(Image.fromarray, noise_images(3))
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest)
    first.save(tmp_path / "b.png")
    storages = [frame.storage for frame in ImageStream(tmp_path).frames(lambda pixels: pixels)]
    assert storages == ["palette"] * 3 + [""]


@pytest.mark.parametrize("slope", [0, 1], ids=["blank cover", "ramp"])
def test_a_palette_file_that_hides_a_second_picture_counts_as_no_palette(slope, tmp_path):
    large = slope * np.arange(64, dtype=np.uint8)[:, None, None] + np.zeros((64, 64, 3), np.uint8)
    Image.fromarray(large).quantize(256).save(tmp_path / "a.png")
    large[2::4, 2::4] = 180 + noise_images(1)[0] // 8
    Image.fromarray(large).quantize(256).save(tmp_path / "b.png")
    frames = ImageStream(tmp_path).resized_frames(Preprocess((16, 16), (0.5,) * 3, (0.5,) * 3))
    assert [frame.storage for frame in frames] == ["palette", ""]
