"""Bytes and binary files are read exactly as the same file on disk is."""

import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from helpers import noise_images
from packing import Trickle, faults, numbered, pack, png, read, table
from toposentry import ToposentryError
from toposentry.images import EncodedImage, ImageStream, limits
from toposentry.models.preprocess import Preprocess


def just_written(content, make=io.BytesIO):
    (file := make()).write(content)
    return file


FORMS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "memoryview": memoryview,
    "BytesIO": io.BytesIO,
    "just written": just_written,
    "spooled": lambda content: just_written(content, tempfile.SpooledTemporaryFile),
    "temporary": lambda content: just_written(content, tempfile.NamedTemporaryFile),
    "stream": Trickle,
    "named": lambda content: EncodedImage("images[0]", content),
}


def assert_same_readings(path, given):
    preprocess = Preprocess((16, 16), (0.5,) * 3, (0.5,) * 3)
    on_disk, in_memory = (list(ImageStream(one).resized_frames(preprocess)) for one in (path, given))
    assert on_disk
    for expected, frame in zip(on_disk, in_memory, strict=True):
        assert (frame.path, frame.frame, frame.storage) == ("images[0]", expected.frame, expected.storage)
        assert list(frame.other_readings) == list(expected.other_readings)
        assert all(map(torch.equal, frame.readings, expected.readings, strict=True))


@pytest.mark.parametrize("form", FORMS)
def test_every_form_has_the_readings_of_the_file(tmp_path, form):
    (path := tmp_path / "a.png").write_bytes(png(noise_images(1, 40, 50, channels=4)[0]))
    assert_same_readings(path, FORMS[form](path.read_bytes()))


def test_real_files_have_the_same_readings_as_bytes(data):
    heic = (Path(__file__).parent / "heic").iterdir()
    for path in [*(data / "formats").rglob("*.*"), *heic]:
        assert_same_readings(path, path.read_bytes())


def test_bytes_get_the_score_of_the_file(tmp_path, sentry, clean):
    (path := tmp_path / "a.png").write_bytes(png(clean[0]))
    assert sentry.check(path.read_bytes()).score == sentry.check(path).score


@pytest.mark.parametrize(
    "content",
    [numbered(5), pack("zip", {"a.png": numbered(5)}), table({"x": [numbered(5)]})],
    ids=["png", "zip", "table"],
)
def test_a_file_is_left_open_and_where_it_was(content):
    (file := io.BytesIO(content)).seek(7)
    assert [number for _, number in read(file)[0]] == [5]
    assert file.tell() == 7


def test_a_buffer_may_be_reused():
    def reusing(buffer):
        for number in range(9):
            buffer[:] = numbered(number)
            yield buffer

    assert [number for _, number in read(reusing(bytearray()))[0]] == list(range(9))


def test_a_file_that_cannot_give_bytes_is_refused(tmp_path):
    class Upload:
        async def read(self):
            return b""

    with (tmp_path / "a").open("wb") as writing, (tmp_path / "a").open() as text:
        cases = [
            (writing, "not open for reading"),
            (text, "text mode"),
            (io.StringIO(), "holds text"),
            (Upload(), "await"),
        ]
        for file, message in cases:
            with pytest.raises(ToposentryError, match=message):
                read(file)
    with pytest.raises(ToposentryError, match="closed"):
        read(writing)


def test_a_stream_that_fails_or_never_ends_is_unreadable(monkeypatch):
    class Lost:
        def read(self, size):
            raise ConnectionResetError(104, "Connection reset")

    class Endless:
        def read(self, size):
            return b"a" * size

    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2 << 20)
    found, stream = read([Lost(), Endless(), numbered(3)])
    assert found == [("images[2]", 3)]
    assert faults(stream)["images[0]"] == "Connection reset"
    assert "limit of 2 MiB" in faults(stream)["images[1]"]


def test_an_encoded_image_is_never_skipped_or_expanded():
    np.save(array := io.BytesIO(), noise_images(2))
    members = {"a.png": numbered(1)}
    contents = {
        "empty": b"",
        "text": b"hello",
        "damaged": b"\0\0\0\1Bud1",
        "zip archive": pack("zip", members),
        "tar archive": pack("tar", members),
        "compressed": pack("tar.gz", members),
        "Parquet": table({"image": [numbered(1)]}),
        "NumPy": array.getvalue(),
    }
    found, stream = read([EncodedImage(".DS_Store", content) for content in contents.values()])
    assert (found, stream.skipped, stream.total) == ([], [], len(contents))
    for cause, file in zip(contents, stream.unreadable, strict=True):
        assert cause in file.reason


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"junk", "it is text"),
        (b"", "it is empty"),
        (numbered(1)[:-30], "cannot read images"),
        (pack("zip", {"a.png": numbered(1), "b.png": numbered(2)}), "one image and got 2"),
        (pack("tar", {"a.png": numbered(1), "b.png": b"\x89PNG"}), "b.png"),
        (pack("zip", {"notes.txt": b"hello"}), "no images"),
    ],
    ids=["text", "empty", "cut", "two members", "a bad member", "no image"],
)
def test_check_gives_no_verdict_unless_there_is_exactly_one_image(sentry, content, message):
    with pytest.raises(ToposentryError, match=message):
        sentry.check(content)
