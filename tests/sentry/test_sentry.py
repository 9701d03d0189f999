from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from helpers import noise_images, save_images, tiny_network
from toposentry import Sentry, ToposentryError, wrap
from toposentry.detectors.views import PAD


def scores(report):
    return np.array([image.score for image in report.images])


def test_clean_images_are_flagged_at_about_alpha(sentry, clean):
    report = sentry.scan(clean)
    assert report.verdict == "clean"
    assert len(report.flagged()) <= 16
    assert 16 <= len(sentry.scan(clean, alpha=0.25).flagged()) <= 56


def test_attacked_images_are_named_in_a_mixed_batch(sentry, clean, attacked):
    report = sentry.scan([attacked, clean])
    assert report.verdict == "attacked"
    assert sum(image.verdict == "attacked" for image in report.images[: len(attacked)]) >= len(attacked) / 2


def test_verdicts_agree_with_p_values_and_the_threshold(sentry, clean, attacked):
    for alpha in (0.02, 0.05, 0.3):
        report = sentry.scan([clean, attacked], alpha=alpha)
        for image in report.images:
            assert (image.verdict != "clean") == (image.p_value <= alpha)
            assert (image.verdict == "attacked") == (image.score > report.threshold)


def test_another_source_is_altered(sentry, clean):
    assert sentry.scan(clean[:40] // 8 + 200).count("altered") >= 30


def test_an_image_scores_the_same_in_any_batch_and_form(sentry, clean, tmp_path):
    expected = scores(sentry.scan(clean[:20]))
    np.testing.assert_allclose(scores(sentry.scan(clean[::-1]))[::-1][:20], expected, atol=1e-3)
    (path,) = save_images(tmp_path, clean[:1])
    forms = path, Image.open(path).convert("RGB"), torch.from_numpy(clean[0]).permute(2, 0, 1) / 255
    assert [sentry.check(form).score for form in forms] == pytest.approx([expected[0]] * 3, abs=1e-3)


def test_the_key_is_secret_and_not_from_the_seed(digits, clean):
    first, second = (
        Sentry(digits.model, seed=0, views=[PAD]).fit(digits.images[:100]).scan(clean[:9]) for _ in range(2)
    )
    assert np.abs(scores(first) - scores(second)).max() > 0.01


def test_order_and_copies_of_clean_images_do_not_matter(digits, sentry, clean):
    again = Sentry(digits.model, key=b"tests").fit([digits.images[:400][::-1], digits.images[:50]])
    assert again.summary == replace(sentry.summary, duplicates=sentry.summary.duplicates + 50)
    np.testing.assert_allclose(scores(again.scan(clean)), scores(sentry.scan(clean)), atol=1e-3)


def test_identical_images_count_once(sentry, clean):
    highest = max(clean[50:], key=lambda image: sentry.check(image).score)
    report = sentry.scan([clean[:50], [highest] * 60])
    assert (report.verdict, report.distinct, len(report.images)) == ("clean", 51, 110)


def test_a_file_counts_once_but_each_frame_is_judged(sentry, clean, attacked, tmp_path):
    first, *rest = (Image.fromarray(image[:, :, 0]) for image in (clean[0], *attacked[:9]))
    first.save(tmp_path / "a.tif", save_all=True, append_images=rest)
    report = sentry.scan(tmp_path)
    assert (len(report.images), report.distinct) == (10, 1)
    assert sentry.check(tmp_path / "a.tif").verdict == "attacked"


def test_attacks_in_later_frames_reach_the_batch_test(sentry, clean, attacked, tmp_path):
    for number in range(30):
        first, second = (Image.fromarray(image[:, :, 0]) for image in (clean[number], attacked[number]))
        first.save(tmp_path / f"{number}.tif", save_all=True, append_images=[second])
    assert sentry.scan(tmp_path).verdict == "attacked"


def test_an_image_that_recurs_among_the_clean_ones_is_not_flagged(digits, sentry, tmp_path):
    placeholder = noise_images(1, 32, 32, channels=1)
    assert sentry.check(placeholder).verdict != "clean"
    fitted = Sentry(digits.model).fit([digits.images[:150], *[placeholder] * 30])
    assert fitted.summary.trusted == ("images[150]",)
    fitted.save(tmp_path / "a.sentry")
    row = Sentry.load(tmp_path / "a.sentry", digits.model).check(placeholder)
    assert (row.verdict, row.trusted) == ("clean", True)


def test_a_model_that_is_random_is_refused():
    class Noisy(nn.Module):
        def forward(self, values):
            return nn.functional.dropout(values)

    with pytest.raises(ToposentryError, match="each time"):
        Sentry(wrap(tiny_network().insert(5, Noisy()), size=16, mean=0, std=1)).fit(noise_images(30))


def test_unreadable_files_are_never_clean(sentry, clean, tmp_path):
    save_images(tmp_path, clean[:5])
    (tmp_path / "bad.png").write_bytes(b"not an image")
    report = sentry.scan(tmp_path)
    assert (report.verdict, len(report.images), len(report.unreadable)) == ("incomplete", 5, 1)
    assert sentry.scan(tmp_path / "bad.png").verdict == "incomplete"
    with pytest.raises(ToposentryError, match="cannot read"):
        sentry.check(tmp_path / "bad.png")


def test_an_image_that_the_model_cannot_score_is_unreadable():
    class FailsOnBlack(nn.Module):
        def forward(self, pixels):
            return pixels / pixels.amax((1, 2, 3), keepdim=True)

    model = wrap(tiny_network().insert(0, FailsOnBlack()), size=16, mean=0, std=1)
    images = noise_images(3, seed=1)
    images[1] = 0
    report = Sentry(model).fit(noise_images(100)).scan(images)
    assert [image.path for image in report.images] == ["images[0]", "images[2]"]
    assert [file.path for file in report.unreadable] == ["images[1]"]
    assert report.verdict != "clean"


def test_a_batch_too_small_for_the_batch_test_says_so(digits, sentry, attacked, tmp_path):
    """A file of several frames has two chances to score high, so two such files prove little by rank."""
    for number in range(2):
        first, second = (Image.fromarray(image.squeeze()) for image in attacked[number:4:2])
        first.save(tmp_path / f"{number}.tif", save_all=True, append_images=[second])
    ranks_only = Sentry(digits.model, "squeezing").fit(digits.images[:30])
    assert ranks_only.scan(tmp_path, alpha=0.04).too_small
    assert not sentry.scan(tmp_path).too_small


def test_threads_share_a_sentry(sentry, clean):
    with ThreadPoolExecutor(4) as pool:
        found = np.concatenate([scores(report) for report in pool.map(sentry.scan, np.split(clean, 16))])
    np.testing.assert_allclose(found, scores(sentry.scan(clean)), atol=1e-3)


def test_accuracy_comes_from_labels_or_folder_names(digits, tmp_path):
    images, labels = digits.images[:100], digits.labels[:100]
    expected = np.mean(
        digits.model(torch.from_numpy(images).permute(0, 3, 1, 2)).logits.argmax(1).numpy() == labels
    )
    for digit in range(10):
        save_images(tmp_path / str(digit), images[labels == digit])
    found = [
        Sentry(digits.model).fit(given).summary.accuracy for given in ((images, labels), tmp_path, images)
    ]
    assert found == [expected, expected, None]


def test_misuse_is_named(digits, sentry, clean):
    for call, message in (
        (lambda: Sentry(digits.model).scan(clean), "not fitted"),
        (lambda: Sentry(digits.model.network), "wrap"),
        (lambda: Sentry(digits.model, detector="psychic"), "unknown detector"),
        (lambda: Sentry(digits.model).fit(clean[:10]), "too few"),
        (lambda: Sentry(digits.model).fit([clean[0]] * 200), "1 distinct"),
        (lambda: sentry.scan(clean, alpha=0.001), "too few clean images for alpha 0.001"),
        (lambda: sentry.scan(clean, alpha=5), "between 0 and 1"),
        (lambda: sentry.check(clean[:2]), "one image"),
    ):
        with pytest.raises(ToposentryError, match=message):
            call()
