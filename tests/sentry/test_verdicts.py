"""Plain attacks on a real model, in the files, batches and fits where they could hide."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from safetensors import safe_open
from safetensors.numpy import save_file
from timm.data import create_transform, resolve_data_config

from helpers import bursts, noise_images, save_images, tiny_network
from toposentry import Model, Monitor, Sentry, ToposentryError, attack, wrap
from toposentry.arrays import checksum
from toposentry.demo.photographs import random_crops
from toposentry.detectors import DefaultDetector, ImageDetector, Scores, View
from toposentry.images import ImageStream
from toposentry.report.review import Review
from toposentry.sentry.clean_set import calibrate
from toposentry.sentry.scanning import judge

ACTIVATIONS = {}


class Remembering(Model):
    """Keeps each image's activations, because these tests fit on the same photographs again and again."""

    def _activations(self, pixels, request):
        if pixels.requires_grad:
            return super()._activations(pixels, request)
        keys = [(request.is_view, image.numpy().tobytes()) for image in pixels]
        if new := [row for row, key in enumerate(keys) if key not in ACTIVATIONS]:
            found = super()._activations(pixels[new], request)
            for place, row in enumerate(new):
                ACTIVATIONS[keys[row]] = {name: values[place].detach() for name, values in found.items()}
        return {name: torch.stack([ACTIVATIONS[key][name] for key in keys]) for name in ACTIVATIONS[keys[0]]}


@pytest.fixture(scope="module")
def small(resnet):
    """ResNet-18 at 72 pixels, which is quick and still easy to attack."""
    preprocess = replace(resnet.preprocess, size=(72, 72), crop_fraction=1.0)
    return Remembering(resnet.network, replace(resnet.recipe, preprocess=preprocess))


@pytest.fixture(scope="module")
def photographs():
    return np.stack([Image.fromarray(crop).resize((72, 72)) for crop in random_crops(300)[0]])


@pytest.fixture(scope="module")
def guard(small, photographs):
    return Sentry(small, key=b"tests").fit(photographs[:200])


@pytest.fixture(scope="module")
def plain(small, guard, photographs):
    """Attacked photographs, plainest first."""
    images = [result.image for result in attack(small, photographs[284:], steps=20) if result.success]
    return [images[row] for row in np.argsort([-image.score for image in guard.scan(images).images])]


@pytest.fixture(scope="module")
def versions(small, photographs):
    """A hundred attacked versions of one photograph."""
    return bursts(np.stack([one.image for one in attack(small, [photographs[290]] * 5, steps=20)]), 20)


def disguise(kind, image, cover, path):
    large, alpha = np.array(Image.fromarray(cover).resize((288, 288))), np.zeros((288, 288), np.uint8)
    large[2::4, 2::4], alpha[2::4, 2::4] = image, 255
    if kind == "exif":
        (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
        Image.fromarray(image).save(path, exif=exif)
    elif kind == "alpha":
        Image.fromarray(np.dstack([large, alpha])).save(path)
    else:
        rest = map(Image.fromarray, bursts(cover[None], 60))
        Image.fromarray(image).save(path, save_all=True, append_images=list(rest))
    return path


@pytest.mark.parametrize(
    ("kind", "reading"),
    [("exif", "EXIF orientation ignored"), ("alpha", "resized before conversion"), ("frames", None)],
)
def test_a_disguised_attack_is_found(kind, reading, guard, plain, photographs, tmp_path, monkeypatch):
    # The opaque pixels are also those that a nearest resize picks, which would find the attack first.
    monkeypatch.setattr("toposentry.images.readings.hidden_pictures", lambda *_: ())
    path = disguise(kind, plain[0], photographs[200], tmp_path / "a.png")
    report = guard.scan([path, photographs[200:230]])
    row = report.images[0]
    assert (report.verdict, row.verdict, row.reading) == ("attacked", "attacked", reading)
    assert row.prediction == guard.check(plain[0]).prediction


def test_a_clean_sideways_photograph_gets_its_upright_prediction(guard, photographs, tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    for number, image in enumerate(photographs[200:240]):
        Image.fromarray(np.rot90(image)).save(tmp_path / f"{number:02}.png", exif=exif)
    pairs = zip(guard.scan(tmp_path).images, guard.scan(photographs[200:240]).images, strict=True)
    passed = [
        (one.prediction, one.reading) == (other.prediction, None)
        for one, other in pairs
        if one.verdict == "clean"
    ]
    assert len(passed) >= 32
    assert all(passed)


@pytest.mark.parametrize(("storage", "margins"), [("palette", (1, 7.5)), ("deep grey", (0, 3))])
def test_a_lossy_format_gets_its_margins(storage, margins, guard, photographs, tmp_path):
    def scores(images):
        return np.hstack(
            [
                part.scores
                for part in judge(guard.model, guard.fitted, ImageStream(images), 0.05, progress=False)
            ]
        )

    paths, pixels = [tmp_path / f"{number}.png" for number in range(10)], []
    for path, image in zip(paths, map(Image.fromarray, photographs[200:]), strict=False):
        lossy = image.quantize(256) if storage == "palette" else image.convert("L")
        (lossy if storage == "palette" else Image.fromarray(np.asarray(lossy).astype(np.uint16) * 257)).save(
            path
        )
        pixels.append(np.asarray(lossy.convert("RGB")))
    # A further reading may score higher than the usual one, and then less is taken off.
    np.testing.assert_allclose((scores(pixels) - scores(paths)).max(axis=1), margins, atol=0.05)


def test_lossy_formats_are_calibrated_as_scanned_and_get_no_margin_among_grey_images(tmp_path):
    model, images = wrap(tiny_network(), size=72, mean=0.5, std=0.25), noise_images(40, 72, 72)
    for number, image in enumerate(map(Image.fromarray, images)):
        (image if number % 3 else image.quantize(256)).save(tmp_path / f"{number}.png")
    sentry = Sentry(model).fit(tmp_path, independent=True)
    scanned = np.array([image.score for image in sentry.scan(tmp_path, alpha=0.5).images])
    assert sentry.fitted.calibration.policy.storage_margins
    assert np.abs(sentry.fitted.calibration.main_scores[:, None] - scanned).min(axis=1).max() < 1e-3
    nearly_grey = images[..., :1] // 2 + images // 64
    assert not Sentry(model).fit(nearly_grey, independent=True).fitted.calibration.policy.storage_margins


def test_files_of_the_input_size_get_timms_prediction(resnet, tmp_path):
    transform = create_transform(**resolve_data_config(resnet.network.pretrained_cfg))

    def timms(paths):
        with torch.no_grad():
            logits = resnet.network(torch.stack([transform(Image.open(path)) for path in paths]))
        return [resnet.labels[index] for index in logits.argmax(dim=1)]

    paths = save_images(tmp_path / "clean", random_crops(30)[0])
    report = Sentry(resnet, "low-confidence").fit(paths, independent=True).scan(paths)
    assert [image.prediction for image in report.images] == timms(paths)
    made = attack(resnet, paths[:4], attack="fgsm", eps="1/255", at_input_size=True)
    assert [one.prediction for one in made] == timms(
        save_images(tmp_path / "made", [one.image for one in made])
    )


def test_a_close_call_goes_as_in_the_users_own_precision():
    network, pixels = tiny_network().eval(), torch.from_numpy(noise_images(200)).permute(0, 3, 1, 2) / 255
    with torch.no_grad():
        network[-1].bias += 8 - network(pixels).mean(dim=0)
        expected = network(pixels).argmax(dim=1)
        with torch.autocast("cpu"):
            assert (network(pixels).argmax(dim=1) != expected).any()
        model = wrap(network, size=16, mean=0, std=1, precision="bfloat16")
        assert torch.equal(model(pixels).logits.argmax(dim=1), expected)


def test_a_few_far_scores_convict_a_batch(small, guard, plain, photographs):
    assert guard.scan([plain[:2], photographs[200:284]]).verdict == "attacked"
    assert guard.scan(photographs[200:284]).verdict == "clean"
    assert (
        Sentry(small, key=b"tests").fit(photographs[:110], independent=True).scan(plain[0]).verdict
        == "attacked"
    )


def test_a_lone_image_and_its_batch_agree(sentry, clean):
    for image in clean[:40]:
        report = sentry.scan(image, alpha=0.3)
        assert (report.verdict, report.p_value) == (report.images[0].verdict, report.images[0].p_value)


@pytest.mark.parametrize("as_pages", [False, True])
def test_many_versions_of_one_attack_convict_and_ring(as_pages, versions, guard, photographs, tmp_path):
    if as_pages:
        first, *rest = map(Image.fromarray, versions)
        first.save(versions := tmp_path / "a.tif", save_all=True, append_images=rest)
    assert guard.scan([versions, photographs[200:284]]).verdict == "attacked"
    assert "attacked" in [arrival.alarm for arrival in Monitor(guard).observe(versions)]


def test_clean_bursts_neither_convict_nor_ring(sentry, clean):
    """Even those of the clean image that scores highest."""
    highest = max(clean[:60], key=lambda image: sentry.check(image).score)
    images = [bursts(clean[:60], 3), bursts(highest[None], 100)]
    report = sentry.scan(images)
    assert report.verdict == "clean"
    assert report.count("attacked") > 50
    assert f"they show {report.flagged_scenes} scenes" in Review(report).headline()
    assert not any(arrival.alarm for arrival in Monitor(sentry).observe(images))


def test_attacked_images_in_the_fit_are_set_aside(small, guard, plain, photographs):
    poisoned = Sentry(small, key=b"tests").fit([plain[:5], plain[0], photographs[:200]])
    assert poisoned.summary.set_aside[:6] == tuple(f"images[{row}]" for row in range(6))
    assert len(poisoned.summary.set_aside) <= 6 + 0.01 * 200
    assert not guard.summary.set_aside
    caught, expected = (one.scan(plain[5:], alpha=0.03).count("attacked") for one in (poisoned, guard))
    assert caught >= 0.9 * expected > 0
    assert poisoned.check(plain[0]).verdict == "attacked"


def test_a_hundred_images_support_the_default_alpha_although_some_are_set_aside():
    class Given(ImageDetector):
        has_light_tail, measure = True, None

        def score(self, measured):
            return Scores(attacked=measured["scores"], altered=measured["scores"])

    scores = np.concatenate([np.full(4, 100.0), np.random.default_rng(0).normal(size=96)])
    calibration = calibrate(Given(), {"predictions": np.zeros((100, 1), int), "scores": scores}, 0)
    assert calibration.set_aside == (0, 1, 2, 3)
    assert calibration.smallest_alpha == pytest.approx(0.05)


def test_a_fit_with_many_attacked_images_is_refused(small, photographs):
    """At this size, half of the usual attacks score within reach of clean images, so these are stronger."""
    strong = attack(small, photographs[276:], eps="8/255", steps=30)
    images = [[result.image for result in strong], photographs[:240]]
    with pytest.raises(ToposentryError, match=r"like attacks \(such as images\[0\].*--no-screen"):
        Sentry(small, key=b"tests").fit(images)
    assert not Sentry(small, key=b"tests").fit(images, screen=False).summary.set_aside


def test_a_common_scene_that_scores_high_excuses_only_its_own_copies(small, plain, photographs, tmp_path):
    common = bursts(plain[0][None], 90)
    fitted = Sentry(small, key=b"tests").fit([common[:60], photographs[:200]])
    assert len(fitted.summary.trusted) == 1
    fitted.save(tmp_path / "a.sentry")
    sentry = Sentry.load(tmp_path / "a.sentry", small)
    assert sum(image.trusted for image in sentry.scan(common[60:]).images) >= 27
    assert sentry.scan([plain[1:4], photographs[200:260]]).verdict == "attacked"


def test_a_version_1_file_forgets_its_attacked_images(small, plain, photographs, tmp_path, monkeypatch):
    """Such a file holds them in its calibration, and trusts one that came twice."""
    old = [
        kind
        for kind in DefaultDetector.candidates
        if kind.name not in ("pasted_region", "plain_ground", "colour_noise", "close_call", "salience")
    ]
    monkeypatch.setattr(DefaultDetector, "candidates", old)
    unscreened = Sentry(small, key=b"tests").fit([plain[:5], [plain[0]] * 9, photographs[:200]], screen=False)
    assert unscreened.check(plain[0]).trusted
    unscreened.save(path := tmp_path / "a.sentry")
    with safe_open(path, "numpy") as file:
        header, arrays = json.loads(file.metadata()["toposentry"]), file.get_tensors()
    del arrays["calibration_rows"], header["model"]["preprocess"]["library"]
    header["model"]["preprocess"]["floors_offset"], header["format_version"] = False, 1
    kinds = header["settings"].pop("evidence")
    header["settings"]["weights"] = {name: kind["weight"] for name, kind in kinds.items()}
    arrays = {name.replace("novelty.", "").replace("view_weights", "shares"): arrays[name] for name in arrays}
    header["policy"] = {
        name: header["policy"][name] for name in ("attacked_share", "depths", "leeway", "risk")
    }
    save_file(arrays, path, {"toposentry": (text := json.dumps(header)), "sha256": checksum(text, arrays)})
    report = Sentry.load(path, small).scan(plain[:3])
    assert [(image.verdict, image.trusted) for image in report.images] == [("attacked", False)] * 3


def test_the_rate_holds_when_most_images_are_blank_forms(digits, tmp_path):
    form = np.zeros((900, 32, 32, 1), np.uint8)
    form[:, ::8], form[:, :, ::8] = 200, 200
    blanks = form + np.random.default_rng(0).integers(6, size=form.shape, dtype=np.uint8)
    Sentry(digits.model, key=b"k").fit([digits.images[:300], blanks[:450]]).save(tmp_path / "a.sentry")
    sentry, incoming = Sentry.load(tmp_path / "a.sentry", digits.model), [digits.images[300:], blanks[450:]]
    report = sentry.scan(incoming)
    assert len(report.flagged()) <= 0.075 * len(report.images)
    assert report.verdict == "clean"
    assert not any(arrival.alarm for arrival in Monitor(sentry).observe(incoming))


def test_a_calibration_image_has_the_score_that_a_scan_gives_it(tmp_path):
    """With 60 classes, a view that the fit drops, and files of two readings."""
    network = tiny_network()
    network[5] = torch.nn.Identity()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network[-1] = torch.nn.Linear(12 * 12 * 12, 60)
    network[-1].weight.data *= 30
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 3
    for number, image in enumerate(noise_images(150)):
        Image.fromarray(image).save(tmp_path / f"{number}.png", **{"exif": exif} if number % 2 else {})
    views = [View(bits=7), View(bits=6), View(mirror=True)]
    sentry = Sentry(wrap(network, size=16, mean=0.5, std=0.1), views=views).fit(tmp_path)
    assert len(sentry.fitted.detector.views) < len(views)
    scanned = np.array([image.score for image in sentry.scan(tmp_path).images])
    stored = sentry.fitted.calibration.scores[0]
    assert np.abs(stored[:, None] - scanned).min(axis=1).max() < 1e-3


def test_a_pickled_monitor_goes_on_alike(sentry, clean):
    (monitor := Monitor(sentry)).observe(clean[:10])
    assert pickle.loads(pickle.dumps(monitor)).observe(clean[5:15]) == monitor.observe(clean[5:15])


def test_wrong_types_are_named(sentry, clean):
    for misuse in (
        lambda: sentry.scan(clean[0], alpha="0.05"),
        lambda: Monitor(sentry, alpha="0.05"),
        lambda: Monitor(sentry, run_length="10"),
        lambda: Monitor(sentry).restore({}),
    ):
        with pytest.raises(ToposentryError, match="give"):
            misuse()
