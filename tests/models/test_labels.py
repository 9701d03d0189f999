import numpy as np
import pytest

from toposentry import ToposentryError
from toposentry.models.labels import read_labels

BIRDS = ("wren", "barn owl", "rook")


def read(folder, name, text):
    (folder / name).write_text(text)
    return read_labels(folder / name)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '["wren", "barn owl", "rook"]'),
        ("a.json", '{"2": "rook", "0": "wren", "1": "barn owl"}'),
        ("a.json", '{"barn owl": 1, "rook": 2, "wren": 0}'),
        ("a.json", '{"model_type": "vit", "id2label": {"1": "barn owl", "0": "wren", "2": "rook"}}'),
        (
            "a.json",
            '{"0": ["n11111111", "wren"], "1": ["n11111112", "barn owl"], "2": ["n11111110", "rook"]}',
        ),
        ("a.json", '[{"id": 2, "name": "rook"}, {"id": 0, "name": "wren"}, {"id": 1, "name": "barn owl"}]'),
        ("a.txt", "{0: 'wren',\n 1: 'barn owl',\n 2: 'rook'}"),
        ("a.txt", "1: barn owl\n0: wren\n2: rook\n"),
        ("a.txt", "# Garden birds\n1. wren\n2. barn owl\n3. rook\n"),
        ("a.txt", "index name\n0 wren\n1 barn owl\n2 rook\n"),
        ("a.txt", "0\twren\n1\tbarn owl\n2\trook\n"),
        ("a.txt", "wren,0\nrook,2\nbarn owl,1\n"),
        ("a.txt", "n11111111 wren, jenny wren\nn11111112 barn owl, Tyto alba\nn11111110 rook\n"),
        ("a.txt", "n11111111 wren, jenny wren\nn11111112 barn owl, Tyto alba\nn11111110 rook, corvid\n"),
        ("a.txt", '"wren"\n"barn owl"\n"rook"\n'),
        ("a.txt", "wren, barn owl, rook\n"),
        ("a.csv", "Class name\nwren\nbarn owl\nrook\n"),
        ("a.csv", '0,wren\n1,"barn\nowl"\n2,rook\n'),
        ("a.csv", ",0\n0,wren\n1,barn owl\n2,rook\n"),
        ("a.csv", "label,name\n1,barn owl\n0,wren\n2,rook\n"),
        ("a.csv", ",class_id,label\n0,2,rook\n1,0,wren\n2,1,barn owl\n"),
        ("a.csv", 'Birds;;\n;;\nNr;Vogel;\n0;"wren";\n1;"barn owl";\n2;"rook";\n;;\n'),
        ("a.csv", "name,count,family\nwren,40,small\nbarn owl,7,owls\nrook,12,crows\n"),
    ],
)
def test_each_form_gives_the_same_names(tmp_path, name, text):
    assert read(tmp_path, name, text) == BIRDS


@pytest.mark.parametrize(
    "names",
    [
        ("wren, jenny wren", "barn owl, Tyto alba"),
        ("0", "1", "2"),
        ("1 star", "2 stars", "3 stars"),
        ("30 km/h", "50 km/h", "stop"),
        ("7 iron", "putter", "driver"),
        ("0-17", "18-64", "65+"),
        ("[unknown]", "label", "name"),
        ("label", "bottle"),
    ],
)
def test_plain_names_that_resemble_another_form_are_kept(tmp_path, names):
    assert read(tmp_path, "a.txt", "\n".join(names)) == names


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "0 wren\n2 rook\n5 owl", r"numbers \(0, 2, 5"),
        ("a.txt", "0 wren\n1 rook\nowl\n3 jay", "'owl' is not"),
        ("a.json", '{"2": "rook", "1": "wren"}', "nor do they count up from 1"),
        ("a.json", '["wren",\n"rook"', "not valid JSON"),
        ("a.json", '["wren", null, "rook"]', "None is not a class name"),
        ("a.json", '{"model_type": "vit",\n"size": 3}', "has no id2label"),
        ("a.csv", "id,english,french\n0,wren,troglodyte\n1,rook,corbeau", "which column"),
        ("a.csv", "wren,small\nrook,large", "which column"),
        ("a.csv", "id,name\n0,wren\n1,\n2,rook", "not a class name"),
        ("a.csv", "id,name\n0,wren\n1,owl,barn\n2,rook", "does not have 2 columns"),
        ("a.csv", "id,name\n", "only one row"),
        ("a.csv", "id\n0\n1\n", "none of names"),
        ("a.yaml", "names:\n  - wren\n  - rook", "not read"),
    ],
)
def test_an_ambiguous_file_is_refused(tmp_path, name, text, message):
    with pytest.raises(ToposentryError, match=f"{message}.*JSON list"):
        read(tmp_path, name, text)


def test_mappings_in_python_are_put_in_order():
    assert read_labels({2: "rook", 0: "wren", 1: "barn owl"}) == BIRDS
    assert read_labels({"barn owl": 1, "rook": 2, "wren": 0}) == BIRDS
    assert read_labels({"1": 0, "10": 1, "2": 2}) == ("1", "10", "2")


def test_label_files_as_editors_save_them(tmp_path):
    (tmp_path / "labels").write_bytes("\ufeff cat \r\n\r\ncafe\u0301\tau  lait\r\ncat\r\n".encode())
    assert read_labels(tmp_path / "labels") == ("cat", "caf\u00e9 au lait", "cat")
    assert read_labels(np.array(["a", "b"])) == ("a", "b")
    for encoding in ("utf-16", "utf-16-le"):
        (tmp_path / "labels").write_text("cat\ndog", encoding=encoding)
        with pytest.raises(ToposentryError, match="UTF-8"):
            read_labels(tmp_path / "labels")
