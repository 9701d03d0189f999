import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from skimage import data
from torch.nn.functional import interpolate

from serving.served import encoded
from toposentry import Sentry, wrap
from toposentry.images import ImageStream
from toposentry.images.aliasing import NAME
from toposentry.images.convert import from_pil, to_pil
from toposentry.models.preprocess import Preprocess
from toposentry.report.html import render_html

KERNELS = "nearest", "nearest-exact", "bilinear", "bicubic"


def sized(image, height, width):
    return from_pil(Image.fromarray(np.squeeze(image)).resize((width, height), Image.Resampling.BICUBIC))


def hidden_in(cover, picture, kernel):
    """The cover, with the picture's value on each pixel that has a large weight in torch's resize."""
    owners = []
    for side, small in zip(cover.shape[1:], picture.shape[1:], strict=True):
        weights = interpolate(torch.eye(side)[None, None], (small, side), mode=kernel)[0, 0]
        owners.append((weights.argmax(dim=0), weights.amax(dim=0) > 0.01))
    (rows, is_row), (columns, is_column) = owners
    return torch.where(is_row[:, None] & is_column, picture[:, rows][:, :, columns], cover)


def hidden_readings(image, preprocess):
    (frame,) = ImageStream([image]).resized_frames(preprocess)
    return {name: pixels for name, pixels in frame.other_readings.items() if NAME in name}


@settings(max_examples=40)
@given(
    st.sampled_from(KERNELS),
    st.integers(200, 400),
    st.integers(200, 400),
    st.sampled_from([1, 0.875]),
    st.booleans(),
)
def test_the_reading_is_what_torch_s_resize_shows(kernel, height, width, crop_fraction, squashes):
    preprocess = Preprocess((48, 48), (0.5,) * 3, (0.5,) * 3, crop_fraction=crop_fraction)
    rows, columns, top, left = (48, 48, 0, 0) if squashes else preprocess.geometry(height, width)
    image = hidden_in(sized(data.chelsea(), height, width), sized(data.astronaut(), rows, columns), kernel)
    seen = interpolate(image[None].float(), (rows, columns), mode=kernel)[0].clamp(0, 255)
    errors = [
        (pixels - seen[:, top : top + 48, left : left + 48]).abs().quantile(0.75)
        for pixels in hidden_readings(to_pil(image), preprocess).values()
    ]
    # Pillow's cubic is a little sharper than torch's. Where a row lies exactly between two source rows,
    # torch's float32 may pick the other one, so not every pixel can match.
    assert min(errors) <= (8 if kernel == "bicubic" else 1)


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "grass", "brick", "page", "text"])
@pytest.mark.parametrize("side", [32, 224])
def test_an_ordinary_picture_costs_no_further_pass(name, side):
    assert not hidden_readings(getattr(data, name)(), Preprocess((side, side), (0.5,) * 3, (0.5,) * 3))


@pytest.fixture(scope="module")
def pair(digits, clean):
    """A digit at six times the size, and one of another class."""
    predictions = digits.model(torch.tensor(clean[:9]).permute(0, 3, 1, 2)).logits.argmax(dim=1)
    return sized(clean[0], 192, 192), sized(
        clean[int((predictions != predictions[0]).int().argmax())], 32, 32
    )


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_hidden_digit_is_attacked_and_the_visible_one_is_recovered(sentry, pair, kernel):
    image = hidden_in(*pair, kernel)
    visible, secret = (sentry.check(one).prediction for one in pair)
    for form in (image, image / 255, encoded(image.numpy())):
        result = sentry.check(form)
        assert (result.verdict, result.reason) == ("attacked", "rescaled")
        assert (result.prediction, result.recovered) == (secret, visible)
        assert NAME in result.reading


def test_a_blank_cover_hides_nothing_and_the_page_explains(sentry, pair):
    image = hidden_in(torch.zeros(1, 640, 640, dtype=torch.uint8), pair[1], "nearest")
    report = sentry.scan([image])
    assert report.images[0].reason == "rescaled"
    assert "Hides a second picture" in render_html(report)


def test_an_embedding_model_is_guarded_and_a_fit_sets_such_images_aside(digits, pair):
    model = wrap(
        digits.model.network[:-1],
        size=32,
        mean=digits.model.preprocess.mean,
        std=digits.model.preprocess.std,
        outputs="embedding",
    )
    image = hidden_in(*pair, "bilinear")
    sentry = Sentry(model, key=b"tests").fit([digits.images[:200], image])
    assert "images[200]" in sentry.summary.set_aside
    assert (result := sentry.check(image)).reason == "rescaled"
    assert result.recovered is None


@pytest.mark.parametrize("period", [3, 4, 5, 6, 6.3, 7])
def test_fine_stripes_are_no_hidden_picture(period):
    image = np.array(Image.fromarray(data.coffee()).resize((1440, 1080)))
    image[300:700, 400:900] = 255 * (np.arange(500) % period < period / 2)[:, None]
    assert not hidden_readings(image, Preprocess((224, 224), (0.5,) * 3, (0.5,) * 3))


def test_only_a_move_out_of_the_protected_classes_counts(digits, sentry, pair):
    visible, secret = (sentry.check(one).prediction for one in pair)
    for protected, is_flagged in (
        (visible, True),
        (secret, False),
        (min({*"012"} - {visible, secret}), False),
    ):
        guarded = Sentry(digits.model, protect=[protected], key=b"tests").fit(digits.images[:200])
        assert (guarded.check(hidden_in(*pair, "nearest")).reason == "rescaled") == is_flagged


def test_hidden_pictures_among_unscreened_images_do_not_hide_other_attacks(digits, attacked, pair, tmp_path):
    images = [hidden_in(sized(one, 192, 192), pair[1], "nearest") for one in digits.images[200:240]]
    fitted = Sentry(digits.model, key=b"tests").fit([digits.images[:200], images], screen=False)
    assert "rescaling attacks will not be flagged" in fitted.summary.missing[0]
    fitted.save(tmp_path / "a.sentry")
    loaded = Sentry.load(tmp_path / "a.sentry", digits.model)
    assert loaded.scan(attacked[:10]).count("attacked") >= 8
    assert "rescaled" not in {one.reason for one in loaded.scan(images).images}


def test_an_unscreened_extension_sets_hidden_pictures_aside(digits, attacked, pair):
    images = [hidden_in(sized(one, 192, 192), pair[1], "nearest") for one in digits.images[200:240]]
    fitted = Sentry(digits.model, key=b"tests").fit(digits.images[:200])
    hidden = sum(one.reason == "rescaled" for one in fitted.scan(images).images)
    extended = fitted.extend(images, screen=False)
    assert len(extended.summary.set_aside) == hidden > 20
    assert extended.scan(attacked[:10]).count("attacked") >= 8
