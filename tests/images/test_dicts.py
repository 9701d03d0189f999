"""Records in the forms that Hugging Face's and WebDataset's loaders yield."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from packing import classes, faults, numbered, read
from toposentry import ToposentryError

FORMS = {
    "PIL": lambda content: Image.open(io.BytesIO(content)),
    "bytes": bytes,
    "stored": lambda content: {"bytes": content, "path": "a.png"},
    "array": lambda content: np.array(Image.open(io.BytesIO(content))),
    "grey tensor": lambda content: torch.tensor(np.array(Image.open(io.BytesIO(content)))[:, :, 0]),
}


@pytest.mark.parametrize("key", ["image", "anything"])
@pytest.mark.parametrize("form", FORMS)
def test_records_give_their_images_and_labels_alone_or_in_batches(form, key):
    notes = {
        "file_name": __file__,
        "image_id": 3,
        "has_image": True,
        "objects": {"bbox": [[0.0, 1.0, 2.0, 3.0]]},
    }
    rows = [{"label": number + 1, key: FORMS[form](numbered(number)), **notes} for number in range(6)]
    batch = {name: [row[name] for row in rows] for name in rows[0]}
    can_collate = form != "PIL" and (form, key) != ("grey tensor", "anything")
    for given in (rows, tuple(rows), batch, [batch], *[DataLoader(rows, 3)] * can_collate):
        assert read(given)[0] == [(f"images[{number}]", number) for number in range(6)]
        assert classes(given) == [(number + 1, None) for number in range(6)]


def test_a_webdataset_sample_gives_its_images_and_its_class():
    sample = {"__key__": "0", "__url__": __file__, "jpg": numbered(1), "b.png": numbered(2), "cls": b"7"}
    assert classes(sample | {"txt": b"a cat " * 99, "json": b"{}"}) == [(7, None)] * 2
    assert classes(DataLoader([(numbered(1), b"7")], None, collate_fn=lambda pair: pair)) == [(7, None)]


def test_a_mask_is_no_image():
    record = {"image": Image.new("RGB", (9, 8)), "annotation": Image.new("L", (9, 8), 5)}
    assert read(record)[0] == [("images[0]", 0)]


def test_a_gap_is_a_named_error_beside_the_other_rows(tmp_path):
    (path := tmp_path / "a.png").write_bytes(numbered(2))
    cells = [
        numbered(1),
        None,
        b"hello",
        *({"bytes": None, "path": str(one)} for one in ("none.png", tmp_path, path)),
    ]
    found, stream = read([{"image": cell} for cell in cells])
    assert found == [("images[0]", 1), (str(path), 2)]
    assert list(faults(stream)) == [f"images[{number}]" for number in range(1, 5)]


def test_a_record_without_an_image_is_refused():
    for first in (numbered(1), {"image": numbered(1)}):
        with pytest.raises(ToposentryError, match="does not exist"):
            read([first, {"image": "absent.png"}])
    with pytest.raises(ToposentryError, match=r"no image in a dict with the keys \[text, label\]"):
        read([{"image": numbered(1)}, {"text": "hello", "label": 1}])
