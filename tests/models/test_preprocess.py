import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from helpers import noise_images
from toposentry import ToposentryError
from toposentry.models.preprocess import Preprocess

sides = st.integers(9, 90)


@given(sides, sides, st.sampled_from(["bilinear", "bicubic"]), st.sampled_from([1.0, 0.875]))
def test_resize_equals_torchvisions_on_pillow(height, width, interpolation, fraction):
    image = noise_images(1, height, width + (width == height == 28))[0]
    resize = transforms.Resize(int(28 / fraction), transforms.InterpolationMode(interpolation))
    expected = np.asarray(transforms.CenterCrop(28)(resize(Image.fromarray(image))))
    preprocess = Preprocess((28, 28), (0,) * 3, (1,) * 3, interpolation, crop_fraction=fraction)
    found = preprocess.resize(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0)
    np.testing.assert_array_equal(found, expected)


def test_an_image_at_the_input_size_is_taken_as_it_is():
    pixels = torch.rand(3, 28, 28)
    assert torch.equal(Preprocess((28, 28), (0,) * 3, (1,) * 3, crop_fraction=0.8).resize(pixels), pixels)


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
