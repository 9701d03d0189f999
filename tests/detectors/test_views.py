import pytest
import torch

from helpers import noise_images
from toposentry.detectors.default import DEFAULTS
from toposentry.detectors.views import View, draw_views

IMAGE = torch.from_numpy(noise_images(1, 40, 60)[0]).permute(2, 0, 1)


@pytest.mark.parametrize("image", [IMAGE, IMAGE[:1]])
def test_the_seed_alone_decides_the_views(image):
    first, again, other = (
        torch.stack(draw_views(DEFAULTS.views, image, seed)) for seed in (b"a", b"a", b"b")
    )
    assert first.shape[1:] == image.shape
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_mirroring():
    assert torch.equal(View(mirror=True)(IMAGE, b""), IMAGE.flip(2))


def test_shrinking_pads_with_black():
    assert View(zoom=(0.5, 0.5))(torch.full_like(IMAGE, 255), b"").float().mean() == 255 / 4


def test_cropping_keeps_a_part_of_a_ramp():
    ramp = (4 * torch.arange(60, dtype=torch.uint8)).expand(1, 40, 60)
    view = View(zoom=(2, 2))(ramp, b"")
    assert view.max() - view.min() == 4 * 29
