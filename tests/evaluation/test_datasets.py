import json

import numpy as np
import pytest

from packing import numbered, pack, table
from toposentry import ToposentryError
from toposentry.evaluation.datasets import open_dataset
from toposentry.images import random_access

FILES = [numbered(number) for number in range(20)]
SHARD = [
    pair for row in range(20) for pair in ((f"{row}.png", FILES[row]), (f"{row}.cls", b"%d" % (row % 2)))
]
NAMES = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["cat", "sea_lion"]}}}})}
CONTAINERS = {
    "zip": pack("zip", SHARD),
    "tar.gz": pack("tar.gz", SHARD),
    "nested": pack("tar", {"a.zip": pack("zip", SHARD[:14]), "b.tar": pack("tar", SHARD[14:])}),
    "table": table({"image": FILES, "label": [0, 1] * 10}, NAMES, row_group_size=3),
}


@pytest.mark.parametrize("window", [300, 1 << 20])
@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_containers_images_are_read_in_any_order(tmp_path, monkeypatch, kind, window):
    monkeypatch.setattr(random_access, "_MAX_WINDOW_BYTES", window)
    (path := tmp_path / "data").write_bytes(CONTAINERS[kind])
    dataset = open_dataset(str(path), tmp_path)
    assert dataset.size == 20
    assert dataset.require_labels().tolist() == [0, 1] * 10
    assert dataset.classes == (["cat", "sea lion"] if kind == "table" else None)
    rows = np.random.default_rng(0).integers(20, size=30).tolist()
    assert [(row, int(pixels.max())) for row, pixels in dataset.read(rows, lambda x: x)] == list(
        zip(rows, rows, strict=True)
    )


def test_a_folder_may_mix_files_and_containers(tmp_path):
    contents = {"a.png": FILES[0], "b.zip": pack("zip", SHARD[2:20]), "c": table({"image": FILES[10:]})}
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    shuffled = list(open_dataset(str(tmp_path), tmp_path).shuffled(lambda pixels: pixels, 0))
    assert sorted((row, pixels.max()) for row, pixels in shuffled) == [(row, row) for row in range(20)]


def test_a_cut_or_changed_container_is_refused(tmp_path):
    (path := tmp_path / "data").write_bytes(CONTAINERS["tar.gz"])
    dataset = open_dataset(str(path), tmp_path)
    path.write_bytes(CONTAINERS["tar.gz"][:300])
    with pytest.raises(ToposentryError, match="changed"):
        list(dataset.read([19], lambda pixels: pixels))
    with pytest.raises(ToposentryError, match="cut short"):
        open_dataset(str(path), tmp_path)
