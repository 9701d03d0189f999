import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from timm.data import create_transform
from torchvision import transforms
from transformers import ConvNextImageProcessor

from helpers import noise_images
from toposentry import ToposentryError
from toposentry.images.convert import from_pil
from toposentry.models.preprocess import Preprocess

sides = st.integers(9, 90)


@given(sides, sides, st.sampled_from(["bilinear", "bicubic"]), st.sampled_from([1.0, 0.875]))
def test_resize_equals_torchvisions_on_pillow(height, width, interpolation, fraction):
    image = noise_images(1, height, width)[0]
    resize = transforms.Resize(int(28 / fraction), transforms.InterpolationMode(interpolation))
    expected = np.asarray(transforms.CenterCrop(28)(resize(Image.fromarray(image))))
    preprocess = Preprocess((28, 28), (0,) * 3, (1,) * 3, interpolation, crop_fraction=fraction)
    found = preprocess.resize(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0)
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("size", [(28, 28), (20, 32)])
@pytest.mark.parametrize("shape", [(28, 28), (20, 32), (47, 31), (33, 90)])
def test_resize_equals_timms_also_at_the_input_size(size, shape):
    image = noise_images(1, *shape)[0]
    theirs = create_transform((3, *size), crop_pct=0.875, interpolation="bicubic", normalize=False)
    preprocess = Preprocess(size, (0,) * 3, (1,) * 3, "bicubic", crop_fraction=0.875)
    expected = theirs(Image.fromarray(image))
    assert torch.equal(preprocess.resize(torch.from_numpy(image).permute(2, 0, 1)), expected)
    assert torch.equal(from_pil(preprocess.shrink(Image.fromarray(image))), expected)


@pytest.mark.parametrize("shape", [(28, 28), (47, 31), (90, 133)])
def test_resize_equals_a_transformers_processors_to_the_level(shape):
    image = Image.fromarray(noise_images(1, *shape)[0])
    theirs = ConvNextImageProcessor(size={"shortest_edge": 28}, crop_pct=0.875, resample=3)
    expected = theirs(image, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
    preprocess = Preprocess((28, 28), (0,) * 3, (1,) * 3, "bicubic", "crop", 0.875, "transformers")
    assert torch.equal(from_pil(preprocess.shrink(image)), expected)


def test_prepared_pixels_are_not_cropped_again():
    pixels = torch.rand(3, 28, 28)
    preprocess = Preprocess((28, 28), (0,) * 3, (1,) * 3, crop_fraction=0.8)
    assert torch.equal(preprocess.conform(pixels), pixels)
    assert torch.equal(preprocess.resize(preprocess.with_margin(pixels)), pixels)


def test_grey_equals_pillows():
    image = noise_images(1)[0]
    found = Preprocess((16, 16), (0,), (1,)).resize(torch.from_numpy(image).permute(2, 0, 1))
    np.testing.assert_allclose(found[0].float(), Image.fromarray(image).convert("L"), atol=1)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_black_and_white_pixels_get_a_gradient(value):
    pixels = torch.full((1, 8, 8), value, requires_grad=True)
    Preprocess((20, 20), (0,), (1,), "bicubic").resize(pixels).sum().backward()
    assert (pixels.grad > 0).all()


def test_statistics_on_the_wrong_scale_are_refused():
    with pytest.raises(ToposentryError, match="0-255"):
        Preprocess((8, 8), (123.7,), (58.4,))
