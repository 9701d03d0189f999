import hashlib
import json
import sys

import pyarrow as pa
import pytest

from packing import classes, faults, numbered, read, table
from toposentry.images import limits

FILES = [numbered(number) for number in range(5)]
STORED = [{"bytes": content, "path": "a.png"} for content in FILES]


@pytest.mark.parametrize(
    "column",
    [
        STORED,
        pa.array(FILES, pa.binary()),
        pa.array(FILES, pa.large_binary()),
        pa.array(FILES, pa.binary_view()),
        pa.array(FILES).dictionary_encode(),
    ],
    ids=["struct", "binary", "large", "view", "dictionary"],
)
def test_each_row_is_named_by_its_number(tmp_path, column):
    columns = {"id": range(5), "x": column, "box": [[0.5] * 4] * 5, "image": ["a.png"] * 5}
    (path := tmp_path / "a.parquet").write_bytes(table(columns, row_group_size=2))
    found, stream = read(path)
    assert found == [(f"{path}[{row}]", row) for row in range(5)]
    assert stream.total == stream.done == 5


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}])
def test_every_image_of_a_row_is_read_and_notes_are_not(options):
    columns = {
        "left": STORED[:1],
        "views": [STORED[1:3]],
        "turns": [[{"text": "hello", "data": FILES[3]}, {"text": "bye", "data": None}]],
        "files": pa.array([[("a.png", FILES[4])]], pa.map_(pa.string(), pa.binary())),
        "sha256": [hashlib.sha256().digest()],
        "caption": [b"a cat " * 99],
    }
    found, stream = read(table(columns, **options))
    places = ["left", "views[0]", "views[1]", "turns[0].data", "files[0].value"]
    assert found == [(f"images[0][0].{place}", number) for number, place in enumerate(places)]
    assert not stream.unreadable


def test_a_cell_without_an_image_is_a_named_error_and_no_path_is_followed(tmp_path):
    (path := tmp_path / "private.png").write_bytes(numbered(9))
    cells = [None, {"bytes": None, "path": str(path)}, {"bytes": b"hello"}, {"bytes": b""}, STORED[4]]
    found, stream = read(table({"image": cells}))
    assert found == [("images[0][4]", 4)]
    for row, cause in enumerate(["no image", "not followed", "text", "empty"]):
        assert cause in faults(stream)[f"images[0][{row}]"]
    found, stream = read(table({"images": [[FILES[1], None], []], "blob": [b"\0" * 99, None]}))
    assert list(faults(stream)) == ["images[0][0].images[1]", "images[0][0].blob", "images[0][1]"]


def test_labels_are_read_with_their_names():
    names = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "dog"]}}}})}
    assert classes(table({"x": FILES[:3], "label": [1, 0, -1]}, names)) == [
        (1, "dog"),
        (0, "cat"),
        (None, None),
    ]
    assert classes(table({"x": FILES[:1], "label": ["cat"]}, {"huggingface": "["})) == [(None, "cat")]


def test_a_report_in_a_scanned_folder_is_skipped(tmp_path, sentry, clean):
    (tmp_path / "report.parquet").write_bytes(sentry.scan(clean[:3]).to_parquet())
    (tmp_path / "a.png").write_bytes(FILES[0])
    _, stream = read(tmp_path)
    assert (stream.skipped, stream.unreadable) == ([str(tmp_path / "report.parquet")], [])


@pytest.mark.parametrize(
    "columns", [{"image": ["a.png"]}, {"values": [[1, 2, 3]]}, {"x": FILES[:1], "image_2": [[[1], [2]]]}]
)
def test_images_in_another_form_are_refused(columns):
    assert "may hold images" in faults(read(table(columns))[1])["images[0]"]


def test_a_damaged_row_group_costs_only_its_own_rows():
    content = table({"image": FILES}, row_group_size=2, compression="none", write_statistics=False)
    start = content.index(FILES[2]) - 4
    found, stream = read(content[:start] + b"\xff\xff\xff\x7f" + content[start + 4 :])
    assert [number for _, number in found] == [0, 1, 4]
    assert list(faults(stream)) == ["images[0][2]", "images[0][3]"]
    assert "cut short" in faults(read(content[:-1])[1])["images[0]"]


def test_a_table_that_repeats_one_large_value_is_stopped(monkeypatch):
    monkeypatch.setattr(limits, "FREE_BYTES", 4 << 20)
    large = FILES[1] + bytes(1 << 20)
    for column in ([large] * 30, [[large] * 30]):
        found, stream = read(table({"image": column}, compression="zstd", dictionary_pagesize_limit=2 << 20))
        assert len(found) < 4
        assert "expands past the limit" in faults(stream)["images[0]"]


def test_without_pyarrow_the_error_names_the_extra(monkeypatch):
    content = table({"image": FILES})
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert "extra 'parquet'" in faults(read(content)[1])["images[0]"]


def test_no_damage_to_a_tables_footer_loses_a_row_or_crashes_the_reader():
    content = table({"image": FILES[:3]}, store_schema=False, write_statistics=False)
    for at in range(len(content) - 8 - int.from_bytes(content[-8:-4], "little"), len(content)):
        found, stream = read([content[:at] + bytes([content[at] ^ 4]) + content[at + 1 :], FILES[4]])
        assert len(found) == 4 or stream.unreadable, at
