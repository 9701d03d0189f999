import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import load_file
from scipy.stats import binomtest

from toposentry import Sentry, ToposentryError, attack
from toposentry.arrays import take
from toposentry.detectors import BATCH_DETECTORS
from toposentry.images.convert import channels_first

FORMS = [(name, {}) for name in BATCH_DETECTORS] + [
    ("tpsammd", {"max_dim": 1, "order": 2}),
    ("mksammd", {"max_dim": 1, "sigma": 0.01}),
]


@pytest.fixture(scope="module")
def fooling(zero_shot, digits):
    """Within 0.2, an attacked digit's embedding lands among the clean ones of its new class.

    Untrained `me` looks at only a few places, and then finds no difference. This budget moves it past them.
    """
    return [result.image for result in attack(zero_shot, digits.images[480:], eps=0.4) if result.success]


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(("name", "settings"), FORMS)
def test_every_detector_fits_scans_saves_and_loads(
    zero_shot, digits, fooling, tmp_path, name, settings, trained
):
    sentry = Sentry(zero_shot, name, key=b"tests", **settings)
    sentry.fit(digits.images[:400], attacked=fooling[:40] if trained else None).save(tmp_path / "a.sentry")
    assert (sentry.summary.training, any("learnt" in key for key in load_file(tmp_path / "a.sentry"))) == (
        40 * trained,
        trained,
    )
    report = sentry.scan(fooling[40:])
    assert (report.verdict, report.distinct, report.flagged()) == ("altered", len(fooling) - 40, [])
    assert report.p_value == 0.001
    assert Sentry.load(tmp_path / "a.sentry", zero_shot).scan(fooling[40:]) == report
    assert sentry.scan(digits.images[400:480], alpha=0.002).verdict == "clean"


@pytest.mark.parametrize("name", BATCH_DETECTORS)
def test_the_level_holds_on_clean_embeddings(zero_shot, digits, fooling, name):
    detector, random = BATCH_DETECTORS[name](), np.random.default_rng(0)
    clean, attacked = (
        detector.measure(zero_shot, channels_first(np.array(each)), [])
        for each in (digits.images[:480], fooling[:30])
    )
    detector.set_holdout(take(clean, slice(100)), zero_shot.class_vectors.numpy())
    detector.train(detector.describe(take(clean, slice(100, 130))), detector.describe(attacked), 0)
    pool, alarms = detector.describe(take(clean, slice(130, None))), 0
    for trial in range(400):
        rows = random.permutation(350)
        alarms += (
            detector.test(take(pool, rows[:30]), take(pool, rows[30:42]), permutations=39, seed=trial).p_value
            <= 0.05
        )
    assert binomtest(alarms, 400, 0.05).pvalue > 0.001


@pytest.mark.parametrize(("name", "settings"), [("mmd", {}), ("c2st", {}), ("tpsammd", {"max_dim": 1})])
def test_the_level_holds_from_clean_images_alone(zero_shot, digits, name, settings):
    detector, random = BATCH_DETECTORS[name](**settings), np.random.default_rng(0)
    clean = detector.measure(zero_shot, channels_first(digits.images), [])
    pool = detector.set_holdout(take(clean, slice(40)), zero_shot.class_vectors.numpy()).describe(clean)
    samples = (np.split(40 + random.permutation(550)[:32], [20]) for _ in range(80))
    tests = [
        detector.test(take(pool, x), take(pool, y), permutations=99, seed=seed)
        for seed, (x, y) in enumerate(samples)
    ]
    assert np.mean([test.p_value for test in tests]) == pytest.approx(0.5, abs=0.11)


@pytest.mark.parametrize("name", ["tpsammd", "scf", "c2st"])
def test_training_works_in_inference_mode(zero_shot, digits, fooling, name):
    def statistic(examples):
        sentry = Sentry(zero_shot, name, key=b"tests").fit(digits.images[:100], attacked=examples)
        return sentry.scan(fooling[20:]).statistic

    for examples in (None, fooling[:20]):
        assert torch.inference_mode()(statistic)(examples) == pytest.approx(statistic(examples))


def test_a_loaded_sentry_fits_again_with_the_chosen_settings(zero_shot, digits, tmp_path):
    first = Sentry(zero_shot, "tpsammd", order=np.float32(2), max_dim=np.int64(1)).fit(digits.images[:40])
    first.save(tmp_path / "a.sentry")
    again = Sentry.load(tmp_path / "a.sentry", zero_shot).fit(digits.images[:40])
    assert again.scan(digits.images[40:50]).statistic == pytest.approx(
        first.scan(digits.images[40:50]).statistic, abs=1e-6
    )


def test_a_frame_of_the_fit_cannot_stand_for_its_file(fitted, digits, fooling, tmp_path):
    for row in range(12):
        first, second = (Image.fromarray(image.squeeze()) for image in (digits.images[row], fooling[row]))
        first.save(tmp_path / f"{row}.png", save_all=True, append_images=[second])
    assert fitted.scan(tmp_path).distinct == 12


@pytest.fixture(scope="module")
def fitted(zero_shot, digits):
    return Sentry(zero_shot, "tpsammd", key=b"tests").fit(digits.images[:200])


def test_order_copies_and_images_of_the_fit_change_nothing(fitted, digits):
    batch = digits.images[200:230]
    padded = np.concatenate([digits.images[:200], batch[::-1], batch[:1].repeat(40, axis=0)])
    report = fitted.scan(padded)
    assert (report.distinct, len(report.images)) == (30, 270)
    assert report.p_value == pytest.approx(fitted.scan(batch).p_value, abs=0.003)
    assert (fitted.scan(digits.images[:200]).verdict, fitted.scan(digits.images[:3]).p_value) == ("clean", 1)


def test_unreadable_files_keep_a_batch_from_being_clean(fitted, digits, tmp_path):
    (tmp_path / "bad.png").touch()
    assert fitted.scan([digits.images[:9], tmp_path / "bad.png"]).verdict == "incomplete"
    assert fitted.scan(tmp_path / "bad.png").verdict == "incomplete"
    with pytest.raises(ToposentryError, match=r"cannot read .*bad\.png"):
        fitted.scan([digits.images[200:203], tmp_path / "bad.png"])


def test_what_a_batch_test_cannot_do_points_to_the_default(fitted, digits):
    for work in (
        lambda: fitted.scan(digits.images[200:204].repeat(5, axis=0)),
        lambda: fitted.scan(torch.zeros(5_901, 1, 8, 8)),
        lambda: fitted.check(digits.images[200]),
        lambda: Sentry(digits.model, "mksammd"),
    ):
        with pytest.raises(ToposentryError, match="the default detector"):
            work()
    with pytest.raises(ToposentryError, match="cannot reach alpha"):
        fitted.scan(digits.images[200:220], alpha=1e-4)


def test_clean_images_are_no_attacked_examples(digits):
    with pytest.raises(ToposentryError, match="too few attacked examples"):
        Sentry(digits.model, "mmd").fit(digits.images[:50], attacked=digits.images[:52])
