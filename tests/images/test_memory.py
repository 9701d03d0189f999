import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, TensorDataset

from helpers import noise_images
from toposentry import ToposentryError
from toposentry.images import ImageStream

IMAGES = noise_images(5, 12, 16)
TENSORS = torch.from_numpy(IMAGES).permute(0, 3, 1, 2)
LABELLED = TensorDataset(TENSORS / 255, torch.arange(5))


def read(images):
    return list(ImageStream(images).frames(lambda pixels: pixels))


def reusing_one_buffer():
    buffer = np.empty_like(IMAGES[0])
    for image in IMAGES:
        buffer[:] = image
        yield buffer


class Cyclic(Dataset):
    def __len__(self):
        return len(IMAGES)

    def __getitem__(self, index):
        return IMAGES[index % len(IMAGES)], "cat"


FORMS = {
    "array": lambda: IMAGES,
    "array, channels first": lambda: TENSORS.numpy(),
    "float64 array": lambda: IMAGES / 255,
    "reversed strides": lambda: IMAGES[..., ::-1].copy()[..., ::-1],
    "list of arrays": lambda: list(IMAGES),
    "pair of batches": lambda: (IMAGES[:2], IMAGES[2:]),
    "tensor": lambda: TENSORS,
    "tensor with gradient": lambda: (TENSORS / 255).requires_grad_(),
    "PIL": lambda: [Image.fromarray(image) for image in IMAGES],
    "PIL with labels": lambda: ([Image.fromarray(image) for image in IMAGES], [0, 1, 2, 3, 4]),
    "one-hot pair": lambda: (IMAGES, np.eye(5)),
    "loader with one-hot labels": lambda: DataLoader(TensorDataset(TENSORS, torch.eye(5)), batch_size=2),
    "loader with masks": lambda: DataLoader(TensorDataset(TENSORS, TENSORS[:, :1]), batch_size=2),
    "loader of lists": lambda: DataLoader(list(IMAGES), batch_size=2, collate_fn=list),
    "dataset that never raises IndexError": Cyclic,
    "generator": reusing_one_buffer,
    "dataset": lambda: LABELLED,
    "loader": lambda: DataLoader(LABELLED, batch_size=2),
    "loader without labels": lambda: DataLoader(TensorDataset(TENSORS), batch_size=2),
    "loader with names": lambda: DataLoader([(image, "a.png", 0) for image in TENSORS], batch_size=2),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_pixels(form):
    frames = read(FORMS[form]())
    torch.testing.assert_close(torch.stack([frame.pixels for frame in frames]), TENSORS)
    assert [frame.path for frame in frames] == [f"images[{row}]" for row in range(5)]


def test_a_loaders_labels_are_kept():
    assert [frame.class_index for frame in read(DataLoader(LABELLED, batch_size=2))] == [0, 1, 2, 3, 4]


def test_values_finer_than_eight_bits_are_kept():
    image = torch.full((3, 8, 8), 100.3 / 255)
    assert torch.equal(read(image)[0].pixels, image)


def test_grey_images_need_no_channel_axis():
    torch.testing.assert_close(torch.stack([frame.pixels for frame in read(IMAGES[..., 0])]), TENSORS[:, :1])


@pytest.mark.parametrize("size", [3, 4])
def test_a_loaders_grey_images_are_not_one_colour_image(size):
    assert len(read(DataLoader(TENSORS[:, 0], batch_size=size))) == 5


def test_the_stream_reads_only_a_little_ahead():
    source = iter([IMAGES[0]] * 1000)
    next(ImageStream(source).frames(lambda pixels: pixels, ahead=8))
    assert len(list(source)) >= 990


@pytest.mark.parametrize(
    ("images", "message"),
    [
        (torch.full((1, 3, 8, 8), torch.nan), "NaN"),
        ((TENSORS / 255 - 0.45) / 0.22, "already normalised"),
        (TENSORS.float(), "divide by 255"),
        (TENSORS.long(), "uint8"),
        (np.zeros((2, 8, 8, 7), np.uint8), "not that of images"),
        (np.zeros((3, 8, 8), np.uint8), "one colour image or 3 grey"),
        (IMAGES[:0], "no images"),
        ([], "no images"),
        (iter([]), "no images"),
        (None, "NoneType"),
        ({"label": 3}, "no image in a dict"),
    ],
)
def test_bad_input_names_its_cause(images, message):
    with pytest.raises(ToposentryError, match=message):
        read(images)
