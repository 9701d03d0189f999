"""Every image that is given becomes a row or a named error."""

import io
import zipfile
import zlib
from itertools import count

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader, Dataset, default_collate

from helpers import noise_images
from packing import ARCHIVES, Trickle, pack, png, table
from toposentry import ToposentryError
from toposentry.images import EncodedImage, ImageStream

IMAGES = noise_images(8, 8, 9)
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)


class Items(Dataset):
    def __init__(self, items):
        self.items = list(items)

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]


def read(images):
    stream = ImageStream(images)
    frames = list(stream.frames(lambda pixels: pixels))
    assert not stream.unreadable
    assert not stream.skipped
    return frames


def saved(path, pixels):
    Image.fromarray(pixels).save(path)
    return path


def saved_array(path, pixels):
    np.save(path.with_suffix(".npy"), pixels[None])
    return path.with_suffix(".npy")


# Each makes one image from its pixels and a free path. Grey images are smaller, so that none is a mask.
FORMS = {
    "array": lambda _, pixels: pixels,
    "batch": lambda _, pixels: pixels[None],
    "tensor": lambda _, pixels: torch.from_numpy(pixels).permute(2, 0, 1) / 255,
    "grey array": lambda _, pixels: pixels[1:, :, 0],
    "grey tensor": lambda _, pixels: torch.from_numpy(pixels[1:, :, 0]) / 255,
    "PIL": lambda _, pixels: Image.fromarray(pixels),
    "path": saved,
    "name": lambda path, pixels: str(saved(path, pixels)),
    "array file": saved_array,
    "bytes": lambda _, pixels: png(pixels),
    "binary file": lambda _, pixels: io.BytesIO(png(pixels)),
    "stream": lambda _, pixels: Trickle(png(pixels)),
    "encoded": lambda _, pixels: EncodedImage("upload", png(pixels)),
    "stored": lambda _, pixels: {"bytes": png(pixels), "path": None},
    "record": lambda _, pixels: {"id": "a", "image": Image.fromarray(pixels), "label": 1},
    "record with a path": lambda path, pixels: {"image": str(saved(path, pixels))},
    "record with any key": lambda _, pixels: {"other view": pixels},
}
LABELS = [3, "sea lion", np.int64(1), torch.tensor(2), 0.5, np.eye(5)[1], {"class": 1}]
COLLATES = {
    "list": list,
    "tuple": tuple,
    "nested": lambda batch: [batch],
    "iterator": iter,
    "with a label": lambda batch: (batch, list(range(len(batch)))),
}
CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "iterator": iter,
    "dataset": Items,
    "unbatched loader": lambda items: DataLoader(Items(items), None, collate_fn=lambda item: item),
    **{
        f"loader of {size}, {name}": lambda items, size=size, collate=collate: DataLoader(
            Items(items), size, collate_fn=collate
        )
        for name, collate in COLLATES.items()
        for size in (1, 3)
    },
}
STACKING = {
    "default": default_collate,
    "by hand": lambda batch: default_collate(batch),
    "columns": lambda batch: tuple(zip(*batch, strict=True)) if isinstance(batch[0], tuple) else batch,
}
labels = st.none() | st.sampled_from(range(len(LABELS)))
single = st.tuples(st.just("single"), st.sampled_from(list(FORMS)), labels)
stacked = st.tuples(
    st.just("stacked"),
    st.sampled_from(["array", "tensor", "grey tensor", "name"]),
    labels,
    st.sampled_from(list(STACKING)),
    st.integers(1, 6),
    st.integers(1, 6),
)
files = st.recursive(
    st.sampled_from(["png", "npy", "table", "table of lists"]),
    lambda inner: st.tuples(st.sampled_from(ARCHIVES), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=4,
)


def depth(plan):
    return int("table" in plan) if isinstance(plan, str) else 1 + max(map(depth, plan[1]))


packed = st.tuples(
    st.just("packed"),
    files.filter(lambda plan: 0 < depth(plan) <= 3),
    st.sampled_from(["path", "bytes", "binary file", "stream"]),
)
plans = st.recursive(
    single | stacked | packed,
    lambda inner: st.tuples(st.sampled_from(list(CONTAINERS)), st.lists(inner, min_size=1, max_size=4)),
    max_leaves=8,
)


def build_file(plan, numbers):
    """The suffix and the content of a file. An archive's members all have the same name."""
    if not isinstance(plan, str):
        members = [build_file(part, numbers) for part in plan[1]]
        return plan[0], pack(plan[0], [(f"x.{suffix}", content) for suffix, content in members])
    images = [np.full((8, 9, 3), next(numbers), np.uint8) for _ in range(1 if plan == "png" else 2)]
    if plan in ("png", "npy"):
        return plan, png(images[0]) if plan == "png" else npy(np.stack(images))
    cells = [{"bytes": png(image), "path": None} for image in images]
    return "parquet", table({"x": cells if plan == "table" else [cells]})


def build(plan, folder, numbers):
    """The input that `plan` describes. Each image is filled with its own number."""
    kind, *details = plan
    if kind == "single":
        form, label = details
        number = next(numbers)
        image = FORMS[form](folder / f"{number}.png", np.full((8, 9, 3), number, np.uint8))
        return image if label is None else (image, LABELS[label])
    if kind == "packed":
        suffix, content = build_file(details[0], numbers)
        (path := folder / f"{zlib.crc32(content)}.{suffix}").write_bytes(content)
        forms = {
            "path": path,
            "bytes": content,
            "binary file": io.BytesIO(content),
            "stream": Trickle(content),
        }
        return forms[details[1]]
    if kind == "stacked":
        form, label, collate, length, size = details
        items = [build(("single", form, label), folder, numbers) for _ in range(length)]
        return DataLoader(Items(items), size, collate_fn=STACKING[collate])
    return CONTAINERS[kind]([build(part, folder, numbers) for part in details[0]])


@settings(max_examples=300)
@given(plans)
def test_every_image_in_any_nesting_becomes_one_row(tmp_path_factory, plan):
    numbers = count(2)
    frames = read(build(plan, tmp_path_factory.getbasetemp(), numbers))
    assert [int(frame.pixels.max()) for frame in frames] == list(range(2, next(numbers)))


def test_a_loader_of_lists_of_pairs_gives_every_image_and_label():
    frames = read(DataLoader(Items(zip(TENSORS, range(8), strict=True)), 4, collate_fn=list))
    assert [frame.class_index for frame in frames] == list(range(8))


@pytest.mark.parametrize("rows", [5, 8])
def test_a_grey_image_after_a_batch_is_no_label(rows):
    assert len(read([IMAGES[:rows], IMAGES[0, :, :, 0]])) == rows + 1


def test_both_images_of_a_record_are_read():
    pairs = Items(zip(TENSORS[:4], TENSORS[4:], range(4), strict=True))
    assert len(read(pairs)) == len(read(DataLoader(pairs, 3))) == 8


def test_a_records_boxes_masks_and_names_are_not_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cat").mkdir()
    target = {"boxes": torch.rand(6, 4) * 8, "mask": torch.ones(5, 5, dtype=torch.long)}
    records = Items((image, "cat", "elsewhere/1.png", target, torch.ones(1, 8, 9)) for image in TENSORS)
    assert len(read(records)) == len(read(DataLoader(records, 3))) == 8


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([IMAGES, IMAGES[0, :, :, 0] / 255], "labels or one more image"),
        ((TENSORS[:3, 0], torch.tensor([0, 4, 2])), "one colour image or 3 grey"),
        ([IMAGES[0], "absent.png"], "does not exist"),
        ([__file__, "absent"], "does not exist"),
        ([IMAGES[0], None], "NoneType"),
        ([IMAGES[0], IMAGES[1].ravel()], "not that of images"),
        ([IMAGES[0], IMAGES[1, :, :, 0].tolist()], "from int"),
        (Items([(IMAGES[0], IMAGES[1].astype(int))]), "give uint8"),
    ],
)
def test_what_may_be_another_image_is_refused(images, message):
    with pytest.raises(ToposentryError, match=message):
        read(images)


def npy(*arrays):
    buffer = io.BytesIO()
    for values in arrays:
        np.save(buffer, values)
    return buffer.getvalue()


def test_a_second_array_in_an_npy_is_refused(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(IMAGES[:4], IMAGES[4:]))
    with pytest.raises(ToposentryError, match="more data follows"):
        read(tmp_path / "a.npy")


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("images.npy", npy(IMAGES, IMAGES))], "more data follows"),
        ([("images.npy", npy(IMAGES))] * 2, "one key twice"),
        ([("images.npy", npy(IMAGES)), ("more.npy", npy(IMAGES))], "'more' may hold more images"),
        ([("images.npy", npy(IMAGES)), ("labels.npy", npy(IMAGES))], "'labels' may hold more images"),
        ([("images.npy", npy(IMAGES)), ("grey.npy", npy(IMAGES[0, :, :, 0]))], "'grey' may hold"),
        ([("images.npy", npy(IMAGES)), ("a.png", b"\x89PNG" * 9)], "'a.png' may hold"),
    ],
    ids=["appended", "twice", "other key", "under labels", "grey", "not an array"],
)
def test_further_images_in_an_npz_are_refused(tmp_path, members, message):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for name, content in members:
            archive.writestr(name, content)
    with pytest.raises(ToposentryError, match=message):
        read(tmp_path / "a.npz")


def test_an_npz_may_hold_notes_on_its_images(tmp_path):
    notes = {"labels": np.eye(8), "logits": np.eye(8) * 9 - 4, "names": ["a.png"] * 8, "seed": 3}
    np.savez(tmp_path / "a.npz", images=IMAGES, classes=np.array(["cat"], object), **notes)
    assert len(read(tmp_path / "a.npz")) == 8
