from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from helpers import bursts, clouds
from toposentry import Sentry, ToposentryError
from toposentry.images import ImageStream
from toposentry.sentry.copies import choose_radius, find_scenes, sketch
from toposentry.sentry.scanning import ScoredImages, gather, judge


@given(clouds(2), st.sampled_from([0.5, 1.2, 300.1]))
def test_groups_are_the_components_of_the_radius_graph(points, radius):
    groups = connected_components(cdist(points, points) <= radius)[1]
    scenes = find_scenes(range(len(points)), points, "a" * len(points), radius)
    np.testing.assert_array_equal(scenes[:, None] == scenes, groups[:, None] == groups)


def test_bursts_among_the_clean_images_do_not_raise_the_rate(digits):
    """One fit's rate varies by a few points, so this takes the mean of eight. One view is enough."""
    random, rates = np.random.default_rng(0), {False: [], True: []}
    for _ in range(8):
        scenes, others = np.split(random.permutation(digits.images)[:320], [120])
        images = random.permutation(bursts(scenes, 5))
        for independent, found in rates.items():
            sentry = Sentry(digits.model, key=b"k", views=[{"bits": 2}])
            sentry.fit(images, independent=independent, screen=False)
            found.append(len(sentry.scan(others).flagged()) / len(others))
    assert np.mean(rates[False]) <= 0.075
    assert np.mean(rates[True]) > 1.5 * np.mean(rates[False])


def test_the_reference_images_themselves_are_not_flagged_for_that(sentry, digits):
    assert len(sentry.scan(digits.images[:400]).flagged()) <= 0.08 * 400


def test_images_that_are_alike_by_nature_stay_apart():
    """A fixed camera, and a part that lies anywhere along one line."""
    places = torch.rand(300, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    sketches = sketch((-((torch.linspace(0, 1, 32) - places) ** 2) * 30).exp().expand(-1, 1, 32, -1))
    assert len(set(find_scenes(range(300), sketches, "a" * 300, choose_radius(sketches)))) > 100


def test_grouping_that_leaves_the_unusual_images_over_convicts_nothing(sentry, clean):
    (part, *_) = judge(sentry.model, sentry.fitted, ImageStream(clean[:1]), 0.05, progress=False)
    scores, sketches = np.full((2, 20_000), -np.inf), np.zeros((20_000, 8), np.float32)
    scores[:, :8], sketches[:8] = sentry.fitted.calibration.scores.max(1)[:, None] + 0.01, np.eye(8)
    names = list(map(str, range(20_000)))
    images = [replace(part.images[0], path=name) for name in names]
    judged = ScoredImages(images, scores, [name.encode() for name in names], sketches + noise(20_000), [], [])
    report = gather(sentry.fitted, [judged], ImageStream.part([]), 0.05)
    assert (report.distinct, report.verdict) == (9, "clean")


def noise(count):
    return np.random.default_rng(0).normal(0, 1e-3, (count, 8)).astype(np.float32)


def test_too_few_scenes_are_named(digits):
    with pytest.raises(ToposentryError, match=r"near copies of only 10 scenes.*--independent"):
        Sentry(digits.model).fit(bursts(digits.images[:10], 15))
