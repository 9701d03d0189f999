"""The search for patches and written words, and the evidence from coloured noise."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from scipy.spatial.distance import cdist
from torch import nn

from helpers import noise_images
from toposentry import Sentry, attack, load_model, wrap
from toposentry.demo.photographs import MODEL
from toposentry.detectors import Observations, Scores
from toposentry.detectors.default.colour_noise import ColourNoise
from toposentry.detectors.default.own_test import OwnTest
from toposentry.detectors.default.pasted_region import PastedRegion
from toposentry.detectors.default.plain_ground import PlainAllowance
from toposentry.detectors.default.tally import Tally
from toposentry.detectors.regions import best_boxes, hidden, inside
from toposentry.images import ImageStream
from toposentry.models.backends.tokens import token_distances, token_grid
from toposentry.models.preprocess import Preprocess
from toposentry.report.html import render_html
from toposentry.results import Arrival
from toposentry.sentry.calibration import Calibration, Policy

SIDE, STICKER = 56, 12


class Brightest(nn.Sequential):
    """Its classes are the three channels, and the most colourful spot decides."""

    def __init__(self):
        super().__init__(
            nn.Conv2d(3, 4, 4, 4), nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(4, 3, bias=False)
        )
        self.requires_grad_(False)
        self[0].weight.copy_((torch.eye(4, 3) - 1 / 3)[:, :, None, None].expand(-1, -1, 4, 4) / 16)
        self[0].weight[3] = 0
        self[0].bias.copy_(torch.tensor([0, 0, 0, 0.2]))
        self[3].weight.copy_(30 * torch.eye(3, 4))


def scenes(count, seed=0, height=SIDE, width=SIDE):
    """Grey textures, each tinted towards one channel."""
    images = np.repeat(noise_images(count, height, width, 1, seed) // 8 + 90, 3, axis=3)
    tints = np.random.default_rng(seed).integers(25, 45, count, dtype=np.uint8)
    images[np.arange(count), :, :, np.arange(count) % 3] += tints[:, None, None]
    return images


def with_sticker(image, left, top, side=STICKER):
    """A striped blue sticker, on an image that is not blue."""
    image = image.copy()
    image[top : top + side, left : left + side] = 0
    image[top : top + side, left : left + side, 2] = np.where(np.arange(side) // (side // 6) % 2, 255, 120)
    return image


def model_of(kind, **options):
    network = Brightest()
    runnable = network if kind == "module" else lambda pixels: network(pixels)
    options = {"outputs": "logits", "labels": ["red", "green", "blue"]} | options
    return wrap(runnable, size=SIDE, mean=[0] * 3, std=[1] * 3, precision="float32", **options)


@pytest.fixture(scope="module")
def fitted():
    return Sentry(model_of("module"), key=b"tests").fit(scenes(300))


def covers(region, left, top, side):
    """Whether the box holds the sticker's middle half, and is no more than four times as wide."""
    inner = left + side / 4, top + side / 4, -left - 3 * side / 4, -top - 3 * side / 4
    return (np.array(region) * [1, 1, -1, -1] <= inner).all() and region[2] - region[0] <= 4 * side


@pytest.mark.parametrize("kind", ["module", "function"])
def test_a_sticker_is_found_with_its_box_and_the_earlier_class(kind, tmp_path):
    model = model_of(kind)
    Sentry(model, key=b"tests").fit(scenes(300)).save(tmp_path / "a.sentry")
    sentry = Sentry.load(tmp_path / "a.sentry", model)
    assert bool(model.recipe.layers.tokens) == (kind == "module")
    for image, earlier, place in zip(scenes(2, 1), ("red", "green"), ((4, 36), (40, 8)), strict=True):
        result = sentry.check(with_sticker(image, *place))
        assert (result.prediction, result.verdict) == ("blue", "attacked")
        assert (result.reason, result.recovered) == ("pasted", earlier)
        assert covers(result.region, *place, STICKER)
    results = sentry.scan(scenes(300, 2)).images
    assert sum(one.verdict != "clean" for one in results) <= 30
    assert not any(one.region for one in results)


def test_a_sticker_on_a_plain_ground_is_not_the_reason_for_a_flag(fitted):
    plain = np.full((SIDE, SIDE, 3), [140, 100, 100], np.uint8)
    result = fitted.check(with_sticker(plain, 20, 20))
    assert (result.prediction, result.region) == ("blue", None)


def test_an_unusually_plain_image_is_altered_where_it_would_be_attacked():
    others = np.random.default_rng(0).exponential([[3], [0.5]], (2, 5_000))
    rule = PlainAllowance.fit(torch.full((5_000,), 0.8), Scores(*others), np.ones(5_000, bool))
    calibration = Calibration(others, Policy())
    # These are an ordinary score, one just past the threshold, and that of a strong attack.
    scores = torch.tensor([2, calibration.threshold(0.05) + 0.01, 60])
    for plain, expected in (
        (0.75, ["clean", "attacked", "attacked"]),
        (0.9, ["clean", "altered", "attacked"]),
    ):
        tally = Tally(
            {"attacked": scores, "altered": torch.zeros(3)}, {"altered": np.full(3, "")}, None, None, None
        )
        rule.move(tally, torch.full((3,), plain))
        moved = torch.stack(list(tally.scores.values())).numpy()
        assert [one.verdict(0.05) for one in calibration.judge_images(moved)] == expected


def test_only_a_return_to_a_protected_class_counts():
    sentry = Sentry(model_of("module"), protect="green", key=b"tests").fit(scenes(300))
    red, green = (sentry.check(with_sticker(image, 30, 30)) for image in scenes(2, 1))
    assert (red.region, green.reason, green.recovered) == (None, "pasted", "green")


def test_a_multi_label_model_gets_its_earlier_labels():
    sentry = Sentry(model_of("module", outputs="multi-label"), key=b"tests").fit(scenes(300))
    result = sentry.check(with_sticker(scenes(1, 1)[0], 30, 30))
    assert (result.prediction, result.reason, result.recovered) == ("red, blue", "pasted", "red")


@pytest.mark.parametrize("orientation", [1, 3, 6, 8])
def test_the_box_is_in_the_pixels_of_the_upright_file(fitted, orientation):
    large = scenes(1, 1, SIDE, 2 * SIDE)[0].repeat(2, axis=0).repeat(2, axis=1)[:, 20:]
    upright = Image.fromarray(with_sticker(large, 120, 16, 2 * STICKER))
    stored = upright.rotate({1: 0, 3: 180, 6: 90, 8: 270}[orientation], expand=True)
    (exif := Image.Exif())[0x0112] = orientation
    stored.save(content := io.BytesIO(), "PNG", exif=exif)
    assert ImageOps.exif_transpose(Image.open(content)).tobytes() == upright.tobytes()
    result = fitted.check(content.getvalue())
    assert covers(result.region, 120, 16, 2 * STICKER)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_each_reading_knows_where_its_pixels_lie_in_the_upright_image(orientation):
    stored = np.zeros((60, 100), np.uint8)
    stored[8:20, 30:46] = 255
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(stored).save(content := io.BytesIO(), "PNG", exif=exif)
    (frame,) = ImageStream(content.getvalue()).resized_frames(Preprocess((30, 30), (0,), (1,)))
    assert len(frame.readings) == 1 + (orientation > 1)
    for number, pixels in enumerate(frame.readings):
        left, top, right, bottom = Image.fromarray(pixels[0].numpy() > 127).getbbox()
        found = frame.box(number, np.array([top, left, bottom, right]) / 30)
        assert found == ImageOps.exif_transpose(Image.open(content)).getbbox()


def test_the_box_is_in_every_report(fitted):
    report = fitted.scan([with_sticker(scenes(1, 1)[0], 4, 36), scenes(1, 2)[0]])
    result = report.images[0]
    assert json.loads(report.to_json())["images"][0]["region"] == list(result.region)
    assert '"{} {} {} {}"'.format(*result.region) in report.to_csv()
    arrival = Arrival(1, result, True, 0.0, None)
    assert Arrival.from_json(arrival.to_json().encode()) == arrival
    assert f"from {result.region[0]} to {result.region[2]} pixels across" in render_html(report)
    thumbnail = np.asarray(Image.open(io.BytesIO(report.cards[0].thumbnail))).astype(int)
    rows, columns = np.nonzero(thumbnail[..., 0] - thumbnail[..., 1] > 120)
    drawn = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) * SIDE / len(thumbnail)
    np.testing.assert_allclose(drawn, result.region, atol=1.5)


def test_an_evading_attack_gets_the_gradient_of_the_own_test(fitted):
    detector, model = fitted.fitted.detector, fitted.model
    pixels = (
        torch.tensor(with_sticker(scenes(1, 1)[0], 4, 36)).permute(2, 0, 1)[None] / 255
    ).requires_grad_()
    evidence = detector.standardised_evidence(
        detector.measure_tensors(model, pixels, model(pixels), [b"seed"])
    )
    (gradient,) = torch.autograd.grad(
        detector.with_own_tests(torch.tensor([-99.0]).double(), evidence), pixels
    )
    assert gradient[0, 0].sum() > 0 > gradient[0, 2].sum()
    assert not gradient[:, :, 40:44, 8:12].any()


def test_an_own_test_takes_about_its_share_of_the_high_scores():
    others, evidence = np.random.default_rng(0).exponential([[3], [0.5]], (2, 200_000))
    scores = (
        OwnTest.matched(evidence, 0, others, 0.2).raised(torch.tensor(others), torch.tensor(evidence)).numpy()
    )
    is_high = scores > np.quantile(scores, 0.97)
    assert np.mean(scores[is_high] > others[is_high]) == pytest.approx(0.2, abs=0.02)


def test_a_few_attacks_among_the_clean_images_do_not_blind_an_own_test():
    others, evidence = np.random.default_rng(0).exponential(1, (2, 800))
    evidence[:16] = np.linspace(18, 22, 16)
    test = OwnTest.matched(evidence, 0, others, 0.05)
    threshold = test.raised(torch.tensor(others), torch.tensor(evidence)).quantile(1 - 0.0375)
    assert test.raised(torch.zeros(1), torch.tensor([15.0])) > threshold


@pytest.mark.parametrize("outputs", ["multi-label", "embedding"])
def test_a_change_that_the_views_undo_as_well_is_not_called_local(outputs):
    kind = PastedRegion().for_model(model_of("module", outputs=outputs, labels=None), ())
    margins = torch.tensor([[[1.0], [-5.0]], [[1.0], [1.0]]])[:, :, : int(outputs == "multi-label")]
    embeddings, found = torch.eye(2)[torch.tensor([[0, 1], [0, 0]])], {kind.name: torch.full((2, 6), 3.0)}
    observed = Observations(None, embeddings, None, margins[:, :, :0], None, found, margins)
    assert kind.locate(observed).is_local.tolist() == [False, True]


@given(st.integers(0, 21), st.integers(0, 21))
def test_the_best_box_holds_a_lone_blob_and_hiding_it_leaves_no_trace(top, left):
    maps = torch.full((1, 28, 28), 0.001)
    maps[0, top : top + 7, left : left + 7] = 1
    boxes = best_boxes(maps, 1)[:, 0]
    assert inside(boxes, 28, 28)[maps == 1].all()
    assert inside(boxes, 28, 28).sum() == 81
    assert (hidden((maps[:, None] * 200 + 20).byte(), boxes) == 20).all()


@pytest.mark.parametrize(
    ("shape", "is_first", "size", "grid"),
    [
        ((50, 8), False, (224, 224), (7, 7)),
        ((261, 8), False, (224, 224), (16, 16)),
        ((8, 24), True, (32, 48), (4, 6)),
        ((5, 9, 8), False, (40, 72), (5, 9)),
        ((8, 3, 3), True, (96, 96), None),
        ((8, 8, 2), False, (64, 16), None),
        ((8,), True, (32, 32), None),
    ],
)
def test_tokens_are_put_on_their_grid(shape, is_first, size, grid):
    found = token_grid(activations := torch.rand(2, *shape), is_first, size)
    assert (None if found is None else found.shape[1:]) == (grid and (8, *grid))
    if grid:
        last = activations.flatten(2)[:, :, -1] if is_first else activations.flatten(1, -2)[:, -1]
        assert torch.equal(found[:, :, -1, -1], last)


def test_token_distances_are_those_to_a_near_neighbour():
    grid = torch.randn(1, 5, 7, 7, generator=torch.Generator().manual_seed(0))
    tokens = grid[0].flatten(1).T.numpy()
    expected = np.sqrt(2 * np.sort(cdist(tokens, tokens, "cosine"))[:, 5])
    np.testing.assert_allclose(token_distances(grid).view(28, 28)[::4, ::4].flatten(), expected, atol=1e-5)


def test_colour_noise_estimates_the_variance_of_white_noise_and_ignores_grey_detail():
    noise = torch.randn(2, 3, 448, 448, generator=torch.Generator().manual_seed(0))
    noise[1] = 5 * noise[1, :1]
    values = ColourNoise().measure(None, 0.5 + 4 * noise / 255, None, []).expm1()
    assert values.tolist() == [pytest.approx(16, rel=0.15), pytest.approx(0, abs=1e-3)]


def test_clip_finds_written_words_on_real_photographs_and_spares_the_others(data):
    archive = zipfile.ZipFile(data / "imagenette-val.zip")
    names = [name for name in archive.namelist() if not name.endswith("/")]
    images = [archive.read(name) for name in np.random.default_rng(1).choice(names, 56, replace=False)]
    model = load_model(MODEL, labels=data / "imagenette-labels.txt", device="cpu")
    sentry = Sentry(model, key=b"tests").fit(images[:40])
    attacked = [one for one in attack(model, images[40:48], attack="words") if one.success]
    found = [sentry.check(one.image, alpha=0.15) for one in attacked]
    pairs = zip(found, attacked, strict=True)
    assert (
        sum(one.reason == "pasted" and one.recovered == made.original_prediction for one, made in pairs) >= 5
    )
    assert sum(one.verdict == "attacked" for one in sentry.scan(images[48:], alpha=0.15).images) <= 3
