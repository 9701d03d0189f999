import gzip
import io
import stat
import tarfile
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import noise_images
from packing import ARCHIVES, Trickle, classes, faults, numbered, pack, png, read, table
from toposentry import Sentry
from toposentry.images import ImageStream, containers, limits
from toposentry.images.sources import in_groups

THREE = {"cat/1.png": numbered(1), "cat/2.png": numbered(2), "dog/3.png": numbered(3)}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(content, name="a"):
    Path(name).write_bytes(content)
    return name


def outcome(images):
    found, stream = read(images)
    return found, faults(stream), stream.skipped


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_is_read_as_the_folder_that_it_unpacks_to(kind):
    np.save(array := io.BytesIO(), np.full((2, 8, 9, 3), 7, np.uint8))
    members = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "__MACOSX/cat/._1.png": b"\0\5\x16\7\0",
        **THREE,
        "dog/cut.png": numbered(4)[:-30],
        "dog/empty.png": b"",
        "dog/no suffix": numbered(5),
        "inner.tgz": pack("tar.gz", THREE),
        "notes.txt": b"hello",
        "rows.npy": array.getvalue(),
        "rows.parquet": table({"image": [numbered(8), None]}),
        "猫/é.png": numbered(6),
    }
    for name, content in members.items():
        Path("a", name).parent.mkdir(parents=True, exist_ok=True)
        Path("a", name).write_bytes(content)
    expected, expected_classes = outcome("a"), classes("a")
    assert [len(part) for part in expected] == [11, 3, 3]
    Path("a").rename("unpacked")
    content = pack(kind, members)
    assert outcome(saved(content)) == expected
    assert classes("a") == expected_classes
    with Path("a").open("rb") as file:
        for given in (content, file, Trickle(content)):
            assert read(given)[0] == [(f"images[0]{name[1:]}", number) for name, number in expected[0]]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_every_member_has_a_name_of_its_own_inside_the_archive(kind):
    names = ["x.png", "./x.png", "x (2).png", "/x.png", "../../b.png", "c\\d.png"]
    found, _ = read(saved(pack(kind, [(name, numbered(number)) for number, name in enumerate(names)])))
    expected = ["x.png", "x (2).png", "x (2) (2).png", "x (3).png", "%2E%2E/%2E%2E/b.png", "c/d.png"]
    assert found == [(f"a/{name}", number) for number, name in enumerate(expected)]


def test_a_shards_sidecars_are_labels_or_are_skipped():
    members = {
        "._0.cls": b"\0\5\x16\7",
        "0.cls": b"4\n",
        "._0.png": b"\0\5\x16\7",
        "0.png": numbered(0),
        "0.txt": b"",
        "1.left.png": numbered(1),
        "1.right.png": numbered(2),
        "1.json": b'{"label": 9}',
        "2.png": numbered(3),
        "2.json": b"[broken",
    }
    assert classes(saved(pack("tar", members), "cats.tar")) == [
        (4, None),
        (9, None),
        (9, None),
        (None, "cats"),
    ]
    _, unreadable, skipped = outcome("cats.tar")
    assert (unreadable, len(skipped)) == ({}, 6)


def test_fit_takes_one_shard_and_reports_the_accuracy(digits):
    images = digits.images[:120]
    guesses = [
        image.prediction for image in Sentry(digits.model, "low-confidence").fit(images).scan(images).images
    ]
    members = []
    for row, (image, guess) in enumerate(zip(images, guesses, strict=True)):
        members += [(f"{row}.png", png(image)), (f"{row}.cls", b"%d" % digits.model.labels.index(guess))]
    sentry = Sentry(digits.model, "low-confidence").fit(saved(pack("tar.gz", members)))
    assert (sentry.summary.accuracy, len(sentry.summary.skipped)) == (1, 120)


def test_bad_members_of_a_zip_are_named_beside_the_others():
    with zipfile.ZipFile("a", "w") as archive:
        for name in ("good.png", "flipped.png", "secret.png", "odd.png"):
            archive.writestr(name, numbered(9 if name == "flipped.png" else 1))
        archive.getinfo("secret.png").flag_bits |= 1
        archive.getinfo("odd.png").compress_type = 9
        (link := zipfile.ZipInfo("link.png")).external_attr = stat.S_IFLNK << 16
        archive.writestr(link, "good.png")
        archive.writestr("folder/", b"")
        archive.writestr("no folder/", numbered(2))
    saved(Path("a").read_bytes().replace(numbered(9), numbered(9)[:-1] + b"x"))
    found, unreadable, _ = outcome("a")
    assert found == [("a/good.png", 1), ("a/no folder", 2)]
    causes = {"flipped": "CRC", "secret": "encrypted", "odd": "not supported", "link": "a link"}
    assert list(unreadable) == [f"a/{name}.png" for name in causes]
    assert all(cause in unreadable[f"a/{name}.png"] for name, cause in causes.items())


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_in_a_tar_is_not_followed(kind):
    link = tarfile.TarInfo("link.png")
    link.type, link.linkname = kind, saved(numbered(9), "outside.png")
    found, unreadable, _ = outcome(saved(pack("tar", [(link, b""), ("1.png", numbered(1))])))
    assert (found, list(unreadable)) == ([("a/1.png", 1)], ["a/link.png"])


@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_that_is_cut_anywhere_never_passes_as_whole(kind):
    content = pack(kind, THREE)
    # A plain tar ends with blocks of zeros, of which the first proves that nothing is missing.
    end = 3 * 1024 + 512 if kind == "tar" else len(content)
    for size in {*range(0, end, 128 if kind == "tar" else 17), 3, end - 1}:
        assert f"a.{kind}" in outcome(saved(content[:size], f"a.{kind}"))[1], size


def test_members_that_other_programs_could_find_are_not_passed_over():
    zipped, tarred = pack("zip", THREE), pack("tar", THREE)
    with zipfile.ZipFile(unlisted := io.BytesIO(), "w") as archive:
        for name, content in THREE.items():
            archive.writestr(name, content)
        del archive.filelist[1]
    cases = [
        (zipped + zipped, "does not list"),
        (unlisted.getvalue(), "does not list"),
        (tarred + tarred, "more data follows"),
        (tarred + zipped, "more data follows"),
        (tarred[:1024] + b"x" + tarred[1025:], "damaged"),
        (gzip.compress(tarred)[:-8] + bytes(8), "CRC"),
    ]
    for content, cause in cases:
        found, unreadable, _ = outcome(saved(content))
        assert found[0] == ("a/cat/1.png", 1)
        assert cause in unreadable["a"]


def test_a_file_that_is_an_image_and_an_archive_is_read_as_both():
    content = numbered(9) + pack("zip", {"1.png": numbered(1)})
    assert outcome(saved(content, "a.zip")) == ([("a.zip", 9), ("a.zip/1.png", 1)], {}, [])
    assert outcome(content)[0] == [("images[0]", 9), ("images[0]/1.png", 1)]
    assert outcome(saved(content, "a.png")) == ([("a.png", 9)], {}, [])
    # A tar begins with its first member's name, which is here a whole image.
    assert outcome(saved(pack("tar", {"P5 2 1 255 AA": numbered(1)})))[0] == [
        ("a", 65),
        ("a/P5 2 1 255 AA", 1),
    ]


def test_what_only_seems_to_be_an_archive_is_named():
    Path("in").mkdir()
    files = {
        "image.jpg": (pack("zip", THREE), "zip archive"),
        "one.png.gz": (gzip.compress(numbered(1)), "holds no tar"),
        "pointer.parquet": (b"version 1\nsize 123\n", "only text"),
    }
    for name, (content, _) in files.items():
        saved(content, f"in/{name}")
    saved(pack("zip", {}), "in/empty.zip")
    _, unreadable, skipped = outcome("in")
    assert all(cause in unreadable[f"in/{name}"] for name, (_, cause) in files.items())
    assert skipped == ["in/empty.zip"]


def test_nesting_is_limited():
    content = pack("zip", {"4.png": numbered(4)})
    for depth, kind in ((3, "tar.xz"), (2, "zip"), (1, "tar")):
        content = pack(kind, {"in": content, f"{depth}.png": numbered(depth)})
    found, unreadable, _ = outcome(saved(content))
    assert [number for _, number in found] == [3, 2, 1]
    assert "limit of 3" in unreadable["a/in/in/in"]


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_members_are_limited_across_nesting(monkeypatch, kind):
    monkeypatch.setattr(limits, "MAX_MEMBERS", 6)
    assert not outcome(saved(pack(kind, {"in": pack(kind, THREE)})))[1]
    assert (
        "limit of 6 members" in outcome(saved(pack(kind, {name: pack(kind, THREE) for name in "xy"})))[1]["a"]
    )


@pytest.mark.parametrize("kind", ["zip", "tar.zst"])
def test_a_bomb_is_stopped_and_a_large_real_archive_is_not(monkeypatch, kind):
    monkeypatch.setattr(limits, "FREE_BYTES", 100_000)
    bomb = pack(kind, {"zeros": bytes(1 << 20)})
    swarm = pack(kind, {str(name): b"" for name in range(5_000)})
    for content in (bomb, pack(kind, {"in": bomb}), pack(kind, {"in": swarm})):
        assert "expands past the limit" in outcome(saved(content))[1]["a"]
    real = pack(kind, {f"{row}.png": png(image) for row, image in enumerate(noise_images(30, 64, 64))})
    found, unreadable, _ = outcome(saved(real))
    assert (len(found), unreadable) == (30, {})


def test_a_huge_header_or_member_is_refused_unread():
    for kind, size, cause in (
        (tarfile.GNUTYPE_LONGNAME, 1 << 40, "header is over"),
        (tarfile.REGTYPE, 1 << 40, "expands"),
    ):
        info = tarfile.TarInfo("x")
        info.type, info.size = kind, size
        assert cause in outcome(saved(gzip.compress(info.tobuf(tarfile.GNU_FORMAT) + bytes(4 << 20))))[1]["a"]


@pytest.mark.parametrize("kind", ["zip", "tar.gz"])
def test_a_member_too_large_for_memory_is_streamed_if_it_is_a_tar(monkeypatch, kind):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 5_000)
    monkeypatch.setattr(containers, "_STREAM_HEAD_BYTES", 1_024)
    members = {
        "large.png": png(noise_images(1, 64, 64)[0]),
        "in.tar": pack("tar", THREE),
        "4.png": numbered(4),
    }
    found, unreadable, _ = outcome(saved(pack(kind, members)))
    assert [number for _, number in found] == [1, 2, 3, 4]
    assert list(unreadable) == ["a/large.png"]


@pytest.mark.parametrize("kind", ["zip", "tar", "stream"])
def test_memory_does_not_grow_with_the_archive(kind):
    Image.fromarray(noise_images(1, 300, 300)[0]).save(image := io.BytesIO(), "BMP")
    content = pack("tar", {f"{row}.bmp": image.getvalue() for row in range(100)})
    if kind == "zip":
        with zipfile.ZipFile("a", "w") as archive:
            for row in range(100):
                archive.writestr(f"{row}.bmp", image.getvalue())
    given = Trickle(content) if kind == "stream" else "a" if kind == "zip" else saved(content)
    tracemalloc.start()
    count = sum(1 for _ in ImageStream(given).frames(lambda pixels: pixels, ahead=2))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 100
    assert peak < len(content) / 4


@pytest.mark.parametrize("pieces", [1, 2, 99])
def test_the_pieces_for_a_cluster_add_up_to_the_whole(pieces):
    Path("in").mkdir()
    members = {**THREE, "in.zip": pack("zip", THREE), "notes.txt": b"hello", "bad.png": b"\0"}
    for kind in ("zip", "tar", "tar.gz"):
        saved(pack(kind, members), f"in/a.{kind}")
        saved(pack(kind, members)[: 2_560 if kind == "tar" else -9], f"in/cut.{kind}")
    saved(numbered(1), "in/b.png")
    saved(table({"image": [*THREE.values(), None] * 2}, row_group_size=3), "in/rows.parquet")
    groups = list(in_groups(ImageStream("in").sources, 1, pieces))
    parts = [outcome(ImageStream.part(group)) for group in groups]
    assert len(groups) == 8 if pieces == 1 else len(groups) > 12
    for index, whole in enumerate(outcome("in")):
        assert [one for part in parts for one in part[index]] == list(whole)


def test_a_real_archive_has_its_folders_as_classes(data):
    stream = ImageStream(data / "imagenette-val.zip")
    frame = next(stream.frames(lambda pixels: pixels))
    assert stream.total == 3_925
    assert frame.class_name == Path(frame.path).parent.name
    assert frame.pixels.shape == (3, 224, 224)
