"""The files in `heic` are lossy encodings of `RAMP`, made for these tests."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from packing import faults, read
from toposentry.images import ImageStream, files
from toposentry.models.preprocess import Preprocess

FOLDER = Path(__file__).parent / "heic"
Y, X = np.mgrid[:32, :48]
RAMP = np.stack([X * 4, Y * 6, 200 - X * 2 - Y])


def frames(name):
    return list(ImageStream(FOLDER / name).frames(lambda pixels: pixels))


def readings(name):
    (frame,) = ImageStream(FOLDER / name).resized_frames(Preprocess((32, 32), (0.5,) * 3, (0.5,) * 3))
    return {name: pixels.numpy() for name, pixels in {"": frame.pixels, **frame.other_readings}.items()}


def assert_close(pixels, expected):
    assert pixels.shape == expected.shape
    assert np.abs(np.asarray(pixels).astype(int) - expected).mean() < 2


@pytest.mark.parametrize("name", ["plain", "rotated", "alpha", "premultiplied", "ten-bit", "ten-bit-grey"])
def test_the_usual_reading_is_the_upright_picture(name):
    (frame,) = frames(f"{name}.heic")
    assert_close(frame.pixels, RAMP[:1] if "grey" in name else RAMP)


def test_a_rotated_file_is_also_read_with_its_exif_tag_applied():
    assert list(readings("plain.heic")) == [""]
    found = readings("rotated.heic")
    assert_close(found["EXIF orientation applied"], np.rot90(found[""], -1, (1, 2)))


def test_a_transparent_file_is_also_read_on_white_and_black():
    found = readings("alpha.heic")
    assert found["on white"][:, :, :12].min() > 250
    assert found["on black"][:, :, :12].max() < 5


def test_every_image_of_a_file_is_a_frame_and_the_primary_one_is_first(monkeypatch):
    expected = RAMP, RAMP[:, :16, :24], 255 - RAMP
    for frame, pixels in zip(frames("three.heic"), expected, strict=True):
        assert_close(frame.pixels, pixels)
    monkeypatch.setattr(files, "MAX_PIXELS", 3_000)
    assert "3,456 pixels" in read(FOLDER / "three.heic")[1].unreadable[0].reason


def test_a_file_that_is_cut_anywhere_is_unreadable():
    content = (FOLDER / "plain.heic").read_bytes()
    found, stream = read([content[:size] for size in range(12, len(content), 9)])
    assert not found
    assert len(faults(stream)) == stream.total


def test_pillow_is_left_as_it_was():
    frames("plain.heic")
    assert "HEIF" not in Image.OPEN
