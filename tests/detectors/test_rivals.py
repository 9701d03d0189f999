import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, cosine
from scipy.special import expit

from toposentry import Sentry
from toposentry.detectors import View, make_detector
from toposentry.images.convert import channels_first


def scores(name, model, images, reference=None, **settings):
    def measure(images):
        return detector.measure(model, channels_first(images), [b""] * len(images))

    detector = make_detector(name, settings)
    detector.prepare(model, 0)
    return detector.fit(measure(images if reference is None else reference)).score(measure(images)).main


@torch.no_grad()
def test_each_rival_is_its_formula(digits, clean):
    model, images = digits.model, clean[:8]
    own, mirrored, coarse = (
        model(channels_first(pixels)) for pixels in (images, images[:, :, ::-1].copy(), images // 128 * 255)
    )
    chances = own.logits.softmax(dim=1)
    moved = [(other.logits.softmax(dim=1) - chances).abs().sum(dim=1) for other in (mirrored, coarse)]
    pairs = [
        (
            scores("padding", model, images, views=[View(mirror=True)]),
            list(map(cosine, own.embedding.numpy(), mirrored.embedding.numpy(), strict=False)),
        ),
        (scores("squeezing", model, images, views=[View(mirror=True), View(bits=1)]), np.max(moved, axis=0)),
        (expit(-scores("low-confidence", model, images)), chances.amax(dim=1)),
        (
            scores("nearest-neighbour", model, images[:3], images[3:]),
            cdist(own.embedding[:3], own.embedding[3:]).min(axis=1),
        ),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["padding", "squeezing", "nearest-neighbour", "low-confidence"])
def test_a_saved_rival_scores_as_before_and_keeps_its_rate(name, digits, clean, tmp_path):
    sentry = Sentry(digits.model, name, key=b"tests").fit(digits.images[:300])
    sentry.save(tmp_path / "saved")
    report = Sentry.load(tmp_path / "saved", digits.model).scan(clean, alpha=0.1)
    assert report == sentry.scan(clean, alpha=0.1)
    assert 3 <= len(report.flagged()) <= 32
