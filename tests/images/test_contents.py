"""Files that are not what their name or first bytes suggest."""

import io
import os
import struct
import subprocess
from unittest.mock import Mock

import numpy as np
import pytest
from PIL import EpsImagePlugin, Image, ImageFile

from helpers import noise_images
from toposentry.images import ImageStream
from toposentry.images.sources import survey_file

pytestmark = pytest.mark.filterwarnings("ignore:IM image format")
GREY = noise_images(1, channels=1)[0, :, :, 0]
NAMES = ["upload", "notes.txt", ".DS_Store", "._a", "Thumbs.db", "desktop.ini", "a.sentry"]
EPS = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 16 16\n%%EndComments\nshowpage\n%%EOF\n"
SVG = '<svg xmlns="http://www.w3.org/2000/svg"><rect width="9" height="9"/></svg>'
IM_HEADER = b"Image type: Greyscale image\nImage size (x*y): 16*16\n\x1a"


def read(path, content):
    path.write_bytes(content)
    stream = ImageStream.part([survey_file(path)])
    return list(stream.frames(lambda pixels: pixels)), stream


def reason(path, content):
    frames, stream = read(path, content)
    assert not frames
    assert not stream.skipped
    return stream.unreadable[0].reason


def encoded(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("header", "step"),
    [
        (b"Comment: a line of text\n" * 900 + IM_HEADER, -1),
        (b"* a line of text\n" * 900 + b"width 16\nheight 16\npixel n8\n\x0c", 1),
    ],
    ids=["IM", "IMT"],
)
def test_images_that_begin_like_text_are_read(tmp_path, header, step):
    for name in NAMES:
        (frame,), _ = read(tmp_path / name, header + GREY[::step].tobytes())
        np.testing.assert_array_equal(frame.pixels[0], GREY)


DRAWINGS = {
    "EPS": (EPS, "PostScript"),
    "EPS behind comments": (b"% a line of text\n" * 900 + EPS, "PostScript"),
    "PAM": (b"P7\n" + b"# text\n" * 900 + b"WIDTH 2\nHEIGHT 2\nDEPTH 1\nMAXVAL 255\nENDHDR\nabcd", "PAM"),
    "SVG": (SVG.encode(), "SVG"),
    "SVG behind comments": (("<!-- <html> -->\n" * 900 + SVG).encode(), "SVG"),
    "SVG in UTF-16": (SVG.encode("utf-16"), "SVG"),
    "SVG with a prefix": (b'<a:svg xmlns:a="http://www.w3.org/2000/svg"/>', "SVG"),
    "SVG that is not XML": (b'\n<?xml version="1.0"?>' + SVG.encode(), "SVG"),
    "pixels behind text": (b"a line of text\n" * 900 + GREY.tobytes(), "supported image format"),
}


@pytest.mark.parametrize("kind", DRAWINGS)
def test_no_name_makes_an_unsupported_image_text(tmp_path, kind):
    content, word = DRAWINGS[kind]
    assert all(word in reason(tmp_path / name, content) for name in NAMES)


@pytest.mark.parametrize(
    "content",
    [
        b"Name: Ada\nDate: Monday\n",
        b"width 16\nheight 16\npixel n8\n",
        b"width unknown\n",
        b"BMW,Audi,Fiat\n" * 9,
        b"P1 is the first priority.\n",
        b"%!TEX program = xelatex\n",
        b"Draw with <svg>, or begin a file with\n%!PS\n",
        f"<!doctype html><html><body>{SVG}</body></html>".encode(),
        b"<annotation><name>cat</name></annotation>",
        "[.ShellClassInfo]\r\n".encode("utf-16"),
        "café\f\n".encode("latin-1"),
    ],
)
def test_ordinary_text_is_skipped(tmp_path, content):
    assert read(tmp_path / "notes", content)[1].skipped == [str(tmp_path / "notes")]


def test_a_file_of_two_formats_is_refused(tmp_path):
    tiff = encoded(Image.fromarray(GREY), "TIFF").ljust(2048, b"\0")
    assert "TIFF and PCD" in reason(tmp_path / "a.tif", tiff + b"PCD_IPI".ljust(2048, b"\0"))


def test_unsupported_or_damaged_containers_are_named(tmp_path):
    files = {
        "HEIC image": b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic",
        "video; save its frames": b"\0\0\0\x18ftypisom\0\0\0\0isommp41",
        "cut short or damaged": b"PAR1\x15\x04\x15\x10PAR1",
        "PDF document": b"%PDF-1.4\n",
        "HDF5 file": b"\x89HDF\r\n\x1a\n\0\0\0\0",
    }
    for words, content in files.items():
        assert words in reason(tmp_path / "upload", content)


def test_no_file_starts_a_program(tmp_path, monkeypatch):
    started = Mock(side_effect=OSError)
    monkeypatch.setattr(subprocess, "Popen", started)
    monkeypatch.setattr(os, "system", started)
    monkeypatch.setattr(EpsImagePlugin, "gs_binary", "gs")
    # One grey layer of 16 x 16, whose data is declared to be a JPEG.
    fields = {(3, 60): b"\1\0", (3, 20): b"\0\x10", (3, 30): b"\0\x10", (3, 120): b"\5", (8, 10): EPS}
    iptc = b"".join(struct.pack(">3BH", 0x1C, *tag, len(value)) + value for tag, value in fields.items())
    assert Image.open(io.BytesIO(iptc)).format == "IPTC"
    for content in (EPS, iptc):
        assert reason(tmp_path / "a.jpg", content)
    stream = ImageStream(Image.open(io.BytesIO(EPS)))
    assert not list(stream.frames(lambda pixels: pixels))
    started.assert_not_called()


def gif(*sides):
    """Each frame is a square of that side, with next to no data."""
    frames = (b"," + struct.pack("<4HB", 0, 0, side, side, 0) + b"\2\2\x44\1\0" for side in sides)
    return (
        b"GIF89a" + struct.pack("<2H3B", sides[0], sides[0], 0x80, 0, 0) + bytes(6) + b"".join(frames) + b";"
    )


def test_the_pixel_limit_holds_for_all_frames_before_the_large_ones_are_decoded(tmp_path, monkeypatch):
    page = Image.new("1", (4_000, 4_000))
    pages = {"save_all": True, "append_images": [page] * 6, "compression": "group4"}
    files = gif(*[4_000] * 6), gif(1, *[4_000] * 6), encoded(Image.new("1", (8, 8)), "TIFF", **pages)
    load = ImageFile.ImageFile.load

    def load_small(image):
        assert image.width < 100
        return load(image)

    monkeypatch.setattr(ImageFile.ImageFile, "load", load_small)
    for content in files:
        assert "pixels, over the limit" in reason(tmp_path / "upload", content)


def test_a_large_page_with_small_ones_is_within_the_limit(tmp_path):
    pages = {"save_all": True, "append_images": [Image.new("1", (8, 8))] * 99}
    assert len(read(tmp_path / "a.tif", encoded(Image.new("1", (1_000, 1_000)), "TIFF", **pages))[0]) == 100
