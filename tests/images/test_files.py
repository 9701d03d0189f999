import os

import numpy as np
import pytest
from PIL import Image

from helpers import noise_images, save_images
from toposentry import ToposentryError
from toposentry.images import ImageStream, array_files, files


def read(images):
    stream = ImageStream(images)
    return list(stream.frames(lambda pixels: pixels)), stream


def pixels_of(path):
    (frame,), _ = read(path)
    return frame.pixels.permute(1, 2, 0).numpy()


def test_folders_are_read_recursively_in_name_order(tmp_path):
    images = noise_images(70)
    paths = save_images(tmp_path / "a" / "deep", images[:40]) + save_images(tmp_path / "b", images[40:])
    (tmp_path / "b" / "loop").symlink_to(tmp_path)
    frames, stream = read(tmp_path)
    assert [frame.path for frame in frames] == list(map(str, paths))
    np.testing.assert_array_equal([frame.pixels.permute(1, 2, 0) for frame in frames], images)
    assert stream.total == stream.done == 70


@pytest.mark.parametrize("name", ["A.JPG", "notes.txt", ".hidden", "._twin.png", "día 猫", "Thumbs.db"])
def test_no_name_hides_an_image(tmp_path, name):
    image = noise_images(1)[0]
    Image.fromarray(image).save(tmp_path / name, "PNG")
    np.testing.assert_array_equal(pixels_of(tmp_path), image)


def test_only_plain_non_images_are_skipped(tmp_path):
    (good,) = save_images(tmp_path, noise_images(1))
    skipped = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "._000.png": b"\0\5\x16\7\0",
        "README": b"hello",
        ".gitkeep": b"",
    }
    unreadable = {
        "cut.png": good.read_bytes()[:200],
        "empty.jpg": b"",
        "upload": b"",
        "header": good.read_bytes()[:8],
        "page.jpg": b"<html>404</html>",
        "drawing.svg": b"<svg/>",
        "photo.txt": b"\0\0\0\x18ftypheic\0\0",
        "script.eps": b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n",
        "broken.npz": b"PK\3\4\0",
    }
    for name, content in (skipped | unreadable).items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "dangling.png").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.png")
    frames, stream = read(tmp_path)
    assert [frame.path for frame in frames] == [str(good)]
    assert set(stream.skipped) == {str(tmp_path / name) for name in skipped}
    expected = {str(tmp_path / name) for name in [*unreadable, "dangling.png", "pipe.png"]}
    assert {file.path for file in stream.unreadable} == expected


def test_a_stray_array_does_not_stop_a_folder(tmp_path):
    save_images(tmp_path, noise_images(2))
    np.save(tmp_path / "embeddings.npy", np.zeros((50, 64)))
    np.save(tmp_path / "normalised.npy", noise_images(1) / 64 - 2)
    frames, stream = read(tmp_path)
    assert (len(frames), len(stream.unreadable)) == (2, 2)


def test_a_cameras_extra_pictures_are_not_frames(tmp_path):
    first, second = map(Image.fromarray, noise_images(2))
    first.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[second])
    assert pixels_of(tmp_path / "a.jpg").shape == (16, 16, 3)


def test_exif_rotation_is_undone(tmp_path):
    upright, exif = noise_images(1, 10, 20)[0], Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.png"), upright)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_sixteen_bits_equal_their_eight_bit_twin(tmp_path, name):
    grey = noise_images(1, channels=1)[0]
    Image.fromarray(grey[:, :, 0].astype(np.uint16) * 257).save(tmp_path / name)
    np.testing.assert_array_equal(pixels_of(tmp_path / name), grey)


def test_colours_under_transparent_pixels_are_kept(tmp_path):
    image = noise_images(1, channels=4)[0]
    Image.fromarray(image).save(tmp_path / "a.png")
    np.testing.assert_array_equal(pixels_of(tmp_path / "a.png"), image[:, :, :3])


def test_every_frame_is_read_up_to_the_limit(tmp_path, monkeypatch):
    images = noise_images(3)
    first, *rest = map(Image.fromarray, images)
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    frames, _ = read(tmp_path)
    assert [frame.frame for frame in frames] == [0, 1, 2]
    np.testing.assert_array_equal([frame.pixels.permute(1, 2, 0) for frame in frames], images)
    monkeypatch.setattr(files, "MAX_FRAMES", 2)
    frames, stream = read(tmp_path)
    assert not frames
    assert "limit of 2" in stream.unreadable[0].reason


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(10_000, 10_000), (5_000, 2)])
def test_absurd_sizes_are_unreadable(tmp_path, size):
    Image.new("1", size).save(tmp_path / "a.png")
    assert "limit" in read(tmp_path)[1].unreadable[0].reason


def test_real_files_of_every_form_are_read(data):
    frames, stream = read(data / "formats")
    assert not stream.unreadable
    assert {path.rpartition("/")[2] for path in stream.skipped} == {"LICENSE"}
    portraits = [frame.pixels.float() for frame in frames if "Portrait" in frame.path]
    assert all((portrait - portraits[0]).abs().mean() < 5 for portrait in portraits[1:])


def test_array_files_carry_labels(tmp_path):
    images = noise_images(3)
    np.save(tmp_path / "a.npy", images)
    np.savez(tmp_path / "b.npz", images=images, labels=[1, 0, 1], classes=["cat", "dog"])
    frames, _ = read([tmp_path / "a.npy", tmp_path / "b.npz"])
    np.testing.assert_array_equal([frame.pixels.permute(1, 2, 0) for frame in frames], [*images, *images])
    assert frames[4].path == f"{tmp_path}/b.npz[1]"
    assert [frame.class_name for frame in frames[3:]] == ["dog", "cat", "dog"]


def test_bad_array_files_are_refused(tmp_path, monkeypatch):
    np.savez(tmp_path / "key.npz", x=noise_images(1))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.save(tmp_path / "cut.npy", noise_images(9))
    os.truncate(tmp_path / "cut.npy", 500)
    np.savez_compressed(tmp_path / "large.npz", images=np.zeros((99, 32, 32, 3), np.uint8))
    monkeypatch.setattr(array_files, "MAX_NPZ_BYTES", 100_000)
    messages = {"key.npz": "'images'", "objects.npy": "numeric", "cut.npy": "numeric", "large.npz": "unpacks"}
    for name, message in messages.items():
        with pytest.raises(ToposentryError, match=message):
            read(tmp_path / name)


def test_missing_and_empty_folders_are_refused(tmp_path):
    for path, message in (
        (tmp_path / "absent", "does not exist"),
        ("", "does not exist"),
        (tmp_path, "empty"),
    ):
        with pytest.raises(ToposentryError, match=message):
            read(path)
    (tmp_path / "notes.txt").write_text("no images here")
    with pytest.raises(ToposentryError, match="found no images"):
        read(tmp_path)
