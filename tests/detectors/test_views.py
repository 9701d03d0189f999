import numpy as np
import pytest
import torch
from scipy.ndimage import median_filter

from helpers import noise_images
from toposentry.detectors.views import CORNER_PAD, CROP, JPEG, PAD, View, draw_views

VIEWS = CROP, PAD, JPEG, View(bits=1), View(median=3)
IMAGE = torch.from_numpy(noise_images(1, 40, 60)[0]).permute(2, 0, 1)


@pytest.mark.parametrize("image", [IMAGE, IMAGE[:1]])
def test_the_seed_alone_decides_the_views(image):
    first, again, other = (draw_views(VIEWS, image[None], [seed]) for seed in (b"a", b"a", b"b"))
    assert first.shape[1:] == image.shape
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_view_is_drawn_alike_in_any_list_and_anew_when_repeated():
    alone, again = draw_views([PAD, PAD], IMAGE[None], [b"a"])
    assert torch.equal(alone, draw_views(VIEWS, IMAGE[None], [b"a"])[VIEWS.index(PAD)])
    assert not torch.equal(alone, again)


def test_a_gradient_passes_straight_through_and_changes_no_pixel():
    image, views = (IMAGE[None] / 255).requires_grad_(), [View(mirror=True, jpeg_quality=40)]
    drawn = draw_views(views, image, [b"a"])
    assert torch.equal(drawn, draw_views(views, IMAGE[None], [b"a"]) / 255)
    (drawn[0] * IMAGE).sum().backward()
    assert torch.equal(image.grad[0], IMAGE.flip(2).float())


def test_the_filters():
    assert np.array_equal(View(median=3)(IMAGE, b""), median_filter(IMAGE, (1, 3, 3), mode="nearest"))
    assert torch.equal(View(bits=2)(IMAGE, b""), IMAGE // 64 * 85)


def test_mirroring():
    assert torch.equal(View(mirror=True)(IMAGE, b""), IMAGE.flip(2))


def test_shrinking_pads_with_black():
    assert View(zoom=(0.5, 0.5))(torch.full_like(IMAGE, 255), b"").float().mean() == 255 / 4


def test_cropping_keeps_a_part_of_a_ramp():
    ramp = (4 * torch.arange(60, dtype=torch.uint8)).expand(1, 40, 60)
    view = View(zoom=(2, 2))(ramp, b"")
    assert view.max() - view.min() == 4 * 29


def test_a_view_in_the_corner_leaves_the_rest_black():
    white = torch.full((3, 224, 224), 255, dtype=torch.uint8)
    drawn = torch.stack([CORNER_PAD(white, bytes([seed])) for seed in range(50)])
    assert drawn[..., 192:, :].max() == drawn[..., 192:].max() == 0
    assert drawn[..., 191, :].max() == drawn[..., 0, :].max() == 255
