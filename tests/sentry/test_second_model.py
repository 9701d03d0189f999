"""Sentries with a second model, from the fit to the saved file and the commands."""

import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from typer.testing import CliRunner

import second_digits
from digit_tasks import embedder, tagger
from exports import export_onnx
from helpers import bursts, save_images
from serving.served import MODEL, encoded, in_thread
from toposentry import Evader, Sentry, ToposentryError, attack, evaluate, inspect, wrap
from toposentry.cli.app import app
from toposentry.detectors import DefaultDetector
from toposentry.models.loaders import second_models

EVADE = {"eps": "40/255", "steps": 40}


@pytest.fixture(scope="module")
def guarded(digits):
    return Sentry(digits.model, second_model=second_digits.extractor(), key=b"tests").fit(digits.images[:400])


def scores(sentry, images):
    return [image.score for image in sentry.scan(images).images]


def caught(sentry, results):
    """The fraction of the successful attacks that are not clean."""
    report = sentry.scan([result.image for result in results if result.success])
    assert len(report.images) >= len(results) / 2
    return 1 - report.count("clean") / len(report.images)


def run(line):
    return CliRunner().invoke(app, line.split())


def test_no_clean_image_is_lost_to_the_head_and_the_rate_holds(guarded, sentry, clean):
    assert guarded.summary.calibration == sentry.summary.calibration
    assert guarded.summary.second_model.compares == "classes"
    assert guarded.summary.second_model.agreement > 0.85
    assert len(guarded.scan(clean).flagged()) <= 0.1 * len(clean)


def test_a_common_scene_that_is_disputed_neither_raises_the_threshold_nor_is_flagged(digits, guarded, clean):
    images = guarded.scan(clean).images
    burst = bursts(clean[[np.argmax([image.evidence["disagreement"] for image in images])]], 60)
    plain, mixed = (
        Sentry(digits.model, second_model=guarded.second_model, key=b"tests").fit(fitted)
        for fitted in (digits.images[:200], [digits.images[:200], burst])
    )
    assert mixed.fitted.calibration.threshold(0.05) < 1.2 * plain.fitted.calibration.threshold(0.05)
    assert mixed.scan(burst).count("attacked") <= 1


def test_a_private_second_model_catches_what_evades_the_views(digits, guarded, sentry, clean):
    results = attack(digits.model, clean[:24], evade=sentry, **EVADE)
    assert caught(guarded, results) >= caught(sentry, results) + 0.3
    pairs = zip(results, guarded.scan([result.image for result in results]).images, strict=True)
    disputed = [(result, image) for result, image in pairs if image.reason == "disputed"]
    assert np.mean([image.recovered == result.original_prediction for result, image in disputed]) > 0.7


def test_an_attacker_does_better_with_the_second_model_or_stand_ins_than_without(
    digits, guarded, sentry, clean
):
    options = {"eps": "64/255", "steps": 40}
    unaware = attack(digits.model, clean[:16], evade=sentry, **options)
    with_file = attack(digits.model, clean[:16], evade=guarded, **options)
    stand_ins = {"stand_ins": [second_digits.extractor(seed) for seed in (2, 3)], "own_images": clean[16:]}
    without = attack(digits.model, clean[:16], evade=guarded, with_key=False, **stand_ins, **options)

    def doubt(results):
        images = guarded.scan([result.image for result in results if result.success]).images
        return np.mean([image.evidence["disagreement"] for image in images])

    assert max(doubt(with_file), doubt(without)) < doubt(unaware) - 0.5
    assert caught(guarded, with_file) < caught(guarded, unaware)


def test_an_attacker_without_the_file_never_runs_a_private_second_model(digits, clean):
    second, calls = second_digits.extractor(), []
    sentry = Sentry(digits.model, second_model=second).fit(digits.images[:100])
    second.network.register_forward_hook(lambda *_: calls.append(1))
    options = {"steps": 2, "evade": sentry, "stand_ins": [second_digits.extractor(2)], "attack": "targeted"}
    attack(digits.model, clean[:2], with_key=False, own_images=clean[:40], **options)
    assert not calls
    with pytest.raises(ToposentryError, match=r"only 2 images.*--own-images"):
        attack(digits.model, iter(clean[:2]), with_key=False, **options)
    attack(digits.model, clean[:2], **options)
    assert calls


def test_own_class_scores_are_matched_by_name(digits):
    """Thirty images are too few for a head to do as well."""
    found = [
        Sentry(digits.model, second_model=second_digits.classifier(order), key=b"").fit(digits.images[:30])
        for order in (range(10), range(9, -1, -1))
    ]
    assert {type(one.fitted.detector.disagreement.opinion).__name__ for one in found} == {"OwnScores"}
    np.testing.assert_allclose(*(one.fitted.calibration.scores for one in found), atol=1e-4)


@pytest.mark.parametrize(
    ("make", "protect", "compares"),
    [
        (tagger, None, "labels"),
        (tagger, "loop", "labels"),
        (embedder, None, "embeddings"),
        (None, "3", "classes"),
    ],
)
def test_every_kind_of_model_is_served_and_saved(digits, clean, tmp_path, make, protect, compares):
    model, second = make() if make else digits.model, second_digits.extractor()
    sentry = Sentry(model, second_model=second, protect=protect, key=b"tests").fit(digits.images[:300])
    assert sentry.summary.second_model.compares == compares
    results = attack(model, clean[:80], eps="32/255", protect=protect)
    reports = sentry.scan(clean), sentry.scan([result.image for result in results if result.success])
    usual, attacked = ([image.evidence["disagreement"] for image in report.images] for report in reports)
    assert np.median(attacked) > np.quantile(usual, 0.8)
    assert len(reports[0].flagged()) <= 0.1 * len(clean)
    sentry.save(tmp_path / "a.sentry")
    loaded = Sentry.load(tmp_path / "a.sentry", model, second_model=second)
    assert scores(loaded, clean[:20]) == scores(sentry, clean[:20])
    stand_ins = {"stand_ins": [second_digits.extractor(2)], "own_images": clean[:60], "with_key": False}
    for options in ({}, stand_ins):
        assert any(
            one.success for one in attack(model, clean[:24], eps=0.3, steps=8, evade=loaded, **options)
        )


def test_the_second_model_sees_the_guarded_crop_of_the_original_at_its_own_size(digits):
    second, seen = second_digits.extractor(side=64), []
    sentry = Sentry(digits.model, second_model=second).fit(digits.images[:100])
    second.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0]))
    # The middle square holds a pattern that is too fine for the guarded model's 32 pixels.
    picture = np.full((64, 128), 128, np.uint8)
    picture[:, 32:96] = np.indices((64, 64)).sum(axis=0) % 2 * 255
    for image in (Image.fromarray(picture), picture[:, :, None]):
        sentry.check(image)
        np.testing.assert_allclose(seen.pop() * 0.25 + 0.5, picture[:, 32:96] / 255, atol=1e-5)


def test_a_saved_sentry_insists_on_the_same_second_model(digits, guarded, sentry, clean, tmp_path):
    guarded.save(path := tmp_path / "a.sentry")
    assert inspect(path).evidence[-1] == "disagreement"
    for given, message in ((None, "--second-model"), (second_digits.features(2), "weights differ")):
        with pytest.raises(ToposentryError, match=f"second model.*{message}"):
            Sentry.load(path, digits.model, second_model=given)
    loaded = Sentry.load(path, digits.model, second_model=second_digits.features())
    assert scores(pickle.loads(pickle.dumps(loaded)), clean[:9]) == scores(guarded, clean[:9])
    assert loaded.extend(clean).summary.second_model == guarded.summary.second_model
    sentry.save(path)
    with pytest.raises(ToposentryError, match="without a second model"):
        Sentry.load(path, digits.model, second_model=second_digits.features())


class Subclass(DefaultDetector):
    pass


def test_a_subclass_of_the_default_detector_keeps_the_second_model(digits, clean, tmp_path):
    second = second_digits.extractor()
    sentry = Sentry(digits.model, Subclass(), second_model=second).fit(digits.images[:100])
    sentry.save(tmp_path / "a.sentry")
    loaded = Sentry.load(tmp_path / "a.sentry", digits.model, second_model=second, detector=Subclass)
    assert "disagreement" in loaded.check(clean[0]).evidence
    assert scores(loaded, clean[:9]) == scores(sentry, clean[:9])


def test_an_image_that_the_second_model_cannot_score_is_not_clean(digits, clean):
    second = second_digits.extractor()
    sentry = Sentry(digits.model, second_model=second).fit(digits.images[:100])
    second.network.register_forward_hook(
        lambda _, inputs, output: output.masked_fill(
            inputs[0].flatten(1).amin(1, keepdim=True) > 0, torch.nan
        )
    )
    report = sentry.scan([clean[0], np.maximum(clean[1], 200)])
    assert ([image.path for image in report.images], len(report.unreadable)) == (["images[0]"], 1)


def test_a_fitted_second_model_cannot_be_turned_off(digits, guarded, tmp_path):
    guarded.save(tmp_path / "a.sentry")
    with pytest.raises(ToposentryError, match="cannot be turned off; fit again"):
        Sentry.load(tmp_path / "a.sentry", digits.model, second_model="none")


def test_misuse_is_named(digits, monkeypatch):
    with pytest.raises(ToposentryError, match="guarded model's weights"):
        Sentry(digits.model, second_model=digits.model).fit(digits.images[:100])
    with pytest.raises(ToposentryError, match="only the default detector"):
        Sentry(digits.model, "padding", second_model=second_digits.extractor())
    with pytest.raises(ToposentryError, match="only the default detector"):
        evaluate(digits.model, digits.images, detectors="padding", second_model=second_digits.extractor())
    with pytest.raises(ToposentryError, match="second model: cannot use a int"):
        Sentry(digits.model, second_model=3)

    def offline(*_, **__):
        raise OSError

    monkeypatch.delenv(second_models.VARIABLE)
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    with pytest.raises(ToposentryError, match="your own with --second-model, or give --second-model none"):
        Sentry(digits.model)
    assert Sentry(digits.model, second_model="none").second_model is None


def test_the_commands_take_an_onnx_file_and_find_it_again(digits, clean, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_onnx(second_digits.features(side=64), "private.onnx", (2, 1, 64, 64))
    np.save("clean.npy", digits.images[:120])
    save_images(tmp_path / "new", clean[:4])
    model = "--model toposentry.demo.digits:trained_model"
    fitted = run(
        f"fit clean.npy {model} --second-model private.onnx --second-mean 0.5 --second-std 0.25 -o a.sentry"
    )
    assert "agrees with your model on" in " ".join(fitted.output.split())
    assert inspect("a.sentry").second_model.preprocess.std == (0.25,)
    assert "private.onnx" in run("inspect a.sentry").output
    (tmp_path / "private.onnx").rename("moved.onnx")
    assert run(f"scan a.sentry new {model}").exit_code == 2
    model += " --second-model moved.onnx"
    assert (
        "disagreement"
        in json.loads(run(f"scan a.sentry new {model} --json -").stdout)["images"][0]["evidence"]
    )
    assert run(f"fit new --extend a.sentry {model} -o b.sentry").exit_code == 0
    assert run(f"watch a.sentry new {model} --once --settle 0").stdout.count("disagreement") == 4
    # An ONNX file gives no gradients, so even the attacker with the file needs a stand-in.
    evade = "--evade a.sentry --stand-in second_digits:extractor --own-images clean.npy --steps 2"
    assert run(f"attack new {model} {evade} -o out").exit_code == 0


def failing_features():
    def fail(_, inputs):
        if inputs[0].min() > 1.9:
            raise RuntimeError("a fault in failing_features")

    (network := second_digits.features()).register_forward_pre_hook(fail)
    return wrap(network, size=32, mean=0.5, std=0.25, outputs="embedding", precision="float32")


def test_the_service_never_names_the_second_model(digits, clean, tmp_path):
    name = f"{__name__}:failing_features"
    sentry = Sentry(digits.model, second_model=name).fit(digits.images[:100])
    sentry.save(tmp_path / "a.sentry")
    with in_thread(str(tmp_path / "a.sentry"), model=MODEL, second_model=name) as client:
        uploads = encoded(clean[0]), encoded(np.full_like(clean[0], 255))
        responses = [client.request("POST", "/v1/check", upload) for upload in uploads]
        responses += [client.request("GET", path) for path in ("/metrics", "/openapi.json", "/healthz")]
    assert [response.status for response in responses[:2]] == [200, 500]
    assert json.loads(responses[0].content)["score"] == pytest.approx(sentry.check(clean[0]).score, abs=1e-3)
    assert not any(b"failing_features" in response.content for response in responses)


def test_evaluate_runs_both_attackers_against_a_private_second_model(digits):
    evader = Evader("64/255", images=8, steps=16, stand_ins=[second_digits.extractor(2)])
    options = {"attacks": "pgd:32/255", "count": 12, "batch_sizes": [1], "trials": 2, "evade": evader}
    found = evaluate(
        digits.model,
        digits.images[:300],
        detectors="default",
        second_model=second_digits.extractor(),
        **options,
    )
    last = {row.attacker: row.fooled.value for row in found.evasions if row.steps == 16}
    assert min(last["Without the key"], last["With the key"]) > 0.5


def test_the_default_model_downloads_and_agrees_on_real_images(digits, clean, tmp_path, monkeypatch):
    monkeypatch.delenv(second_models.VARIABLE)
    sentry = Sentry(digits.model).fit(digits.images[:100])
    summary = sentry.summary.second_model
    assert (summary.name, summary.is_public) == (second_models.DEFAULT, True)
    assert summary.agreement > 0.5
    sentry.save(tmp_path / "a.sentry")
    assert scores(Sentry.load(tmp_path / "a.sentry", digits.model), clean[:3]) == scores(sentry, clean[:3])
