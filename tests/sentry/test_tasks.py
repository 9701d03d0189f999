"""Multi-label and embedding models, protected classes, and what `check` returns."""

import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from digit_tasks import GROUPS, Tagger, embedder, normalised, tagger, wrap_digits
from toposentry import Evader, Sentry, ToposentryError, attack, evaluate
from toposentry.attacks.folder import png_bytes
from toposentry.cli.app import app
from toposentry.detectors import DETECTORS, ImageDetector, Scores

EPS = "32/255"


def shares(report):
    return {verdict: report.count(verdict) / len(report.images) for verdict in ("clean", "attacked")}


@pytest.fixture(scope="module", params=[tagger, embedder])
def guard(request, digits):
    return Sentry(request.param(), key=b"tests").fit(digits.images[:400])


def test_attacks_are_caught_and_clean_images_pass_also_after_loading(guard, digits, clean, tmp_path):
    results = [one for one in attack(guard.model, digits.images[500:], eps=EPS) if one.success]
    report = guard.scan([one.image for one in results])
    assert len(results) > 20
    assert shares(report)["attacked"] > 0.75
    assert shares(guard.scan(clean))["clean"] > 0.9
    assert [image.prediction for image in report.images] == [one.prediction for one in results]
    guard.save(tmp_path / "a.sentry")
    loaded = Sentry.load(tmp_path / "a.sentry", guard.model.network)
    assert loaded.scan([one.image for one in results]) == report


@pytest.mark.parametrize("name", ["pgd", "targeted", "minimal", "apgd", "deepfool", "square"])
@torch.no_grad()
def test_success_is_judged_by_the_networks_own_output(guard, name, clean):
    steps = {"square": 60, "apgd": 10, "deepfool": 10}.get(name)
    results = attack(guard.model, clean[:4], attack=name, eps="80/255", steps=steps)
    before, after = (
        guard.model.network(normalised(x)) for x in (clean[:4], np.stack([r.image for r in results]))
    )
    if guard.model.labels:
        expected = ((before >= 0) != (after >= 0)).any(dim=1)
    else:
        expected = (similarities := torch.cosine_similarity(before, after)) < 0.8
        np.testing.assert_allclose([one.similarity for one in results], similarities, atol=1e-5)
    assert [one.success for one in results] == expected.tolist()
    assert expected.any()


@torch.no_grad()
def test_a_targeted_attack_moves_an_embedding_onto_the_next_images(clean):
    results = attack(model := embedder(), clean[:8], attack="targeted", eps="100/255", steps=30)
    before, after = (model.network(normalised(x)) for x in (clean[:8], np.stack([r.image for r in results])))
    assert torch.cosine_similarity(after, before.roll(-1, 0)).min() > 0.9


def test_evaluate_and_evasion_work(guard, digits):
    options = {"count": 10, "batch_sizes": [10], "trials": 2, "attacks": ["pgd:48/255"]}
    result = evaluate(guard.model, digits.images[:300], evade=Evader("80/255", images=4, steps=8), **options)
    assert result.row("PGD 48/255", "default").auc.value > 0.9
    assert result.evasions[-1].fooled.value > 0
    assert "<html" in result.to_html()


@pytest.mark.parametrize("name", sorted(DETECTORS.keys() - {"default"}))
def test_every_other_detector_works_or_says_why_not(guard, name, digits):
    needs = {"tpsammd": "zero-shot", "mksammd": "zero-shot"}
    needs |= {} if guard.model.labels else dict.fromkeys(["squeezing", "low-confidence"], "only an embedding")
    if name in needs:
        with pytest.raises(ToposentryError, match=needs[name]):
            Sentry(guard.model, name).fit(digits.images[:30])
        return
    report = Sentry(guard.model, name).fit(digits.images[:50]).scan(digits.images[400:406], alpha=0.2)
    expected = guard.scan(digits.images[400:406]).images
    assert [image.prediction for image in report.images] == [image.prediction for image in expected]


def test_an_attack_that_stops_just_past_a_threshold_shows_only_to_a_multi_label_reading(digits):
    model, images = tagger(threshold=[0.9, 0.1, 0.9]), digits.images
    results = [one for one in attack(model, images[500:], attack="minimal", eps="100/255") if one.success]
    report = Sentry(model, key=b"tests").fit(images[:500]).scan([one.image for one in results])
    as_softmax = Sentry(wrap_digits(Tagger(), outputs="logits"), key=b"tests").fit(images[:500])
    assert shares(report)["attacked"] > 0.8
    assert shares(report)["attacked"] > shares(as_softmax.scan([one.image for one in results]))["attacked"]
    pairs = [(image, one) for image, one in zip(report.images, results, strict=True) if image.recovered]
    assert np.mean([image.recovered == one.original_prediction for image, one in pairs]) > 0.8


def test_a_sentry_refuses_other_thresholds_than_its_own(digits, tmp_path):
    Sentry(tagger(threshold=0.7)).fit(digits.images[:110]).save(tmp_path / "a.sentry")
    with pytest.raises(ToposentryError, match="differs in its thresholds"):
        Sentry.load(tmp_path / "a.sentry", tagger())


@pytest.mark.parametrize(("make", "protect"), [(None, ["4", "9"]), (tagger, ["loop"])])
def test_protection_looks_in_one_direction_and_survives_a_new_fit(make, protect, digits, clean, tmp_path):
    model = make() if make else digits.model
    Sentry(model, protect=protect, key=b"tests").fit(digits.images[:400]).save(tmp_path / "a.sentry")
    guard = Sentry.load(tmp_path / "a.sentry", model)

    def is_inside(prediction):
        return bool(set(prediction.split(", ")) & set(protect))

    results = attack(model, clean, eps="40/255", protect=protect)
    for one, original in zip(results, clean, strict=True):
        assert one.success == (is_inside(one.original_prediction) and not is_inside(one.prediction))
        assert is_inside(one.original_prediction) or np.array_equal(one.image, original)
    assert shares(guard.scan([one.image for one in results if one.success]))["attacked"] > 0.9
    assert shares(report := guard.scan(clean))["clean"] > 0.9
    assert report.protect == tuple(protect)
    pushed_in = [one.image for one in attack(model, clean, eps="40/255") if is_inside(one.prediction)]
    assert len(pushed_in) > 10
    assert shares(guard.scan(pushed_in))["clean"] == 1
    assert shares(guard.fit(digits.images[:120]).scan(pushed_in))["clean"] == 1


def test_protection_needs_classes_and_the_default_detector(digits):
    with pytest.raises(ToposentryError, match="no class to protect"):
        Sentry(embedder(), protect="0")
    with pytest.raises(ToposentryError, match="only the default detector"):
        Sentry(digits.model, "padding", protect="0")


def test_a_fit_on_the_protected_classes_alone_is_refused(digits, sentry):
    is_inside = [image.prediction < "5" for image in sentry.scan(digits.images[:100]).images]
    with pytest.raises(ToposentryError, match="nearly all in the protected classes"):
        Sentry(digits.model, protect=range(5)).fit(digits.images[:100][is_inside])


def test_evaluate_attacks_only_the_protected_classes(digits):
    options = {
        "count": 10,
        "batch_sizes": [10],
        "trials": 2,
        "holdout": 120,
        "pool": 20,
        "detectors": "default",
    }
    evader = Evader("100/255", images=4, steps=8)
    result = evaluate(
        digits.model, digits.images, protect="3", attacks="pgd:100/255", evade=evader, **options
    )
    assert (result.sources[1].tried, result.evasions[-1].fooled.value) == (10, 1)


@pytest.mark.parametrize("sigmoid", [False, True])
@torch.no_grad()
def test_check_gives_the_networks_own_output_for_bytes_at_no_further_pass(sigmoid, digits):
    network, images = Tagger(sigmoid), []
    guard = Sentry(wrap_digits(network, outputs="multi-label")).fit(digits.images[:120])
    expected = network(normalised(digits.images[400:402]))[0]
    with network.register_forward_pre_hook(lambda _, inputs: images.append(len(inputs[0]))):
        result = guard.check(png_bytes(digits.images[400]))
        in_check, images[:] = list(images), []
        row = guard.scan(digits.images[400]).images[0]
    assert in_check == images
    assert result.score == row.score
    np.testing.assert_allclose(result.outputs, expected, atol=1e-4)
    embedding = network.network[:-1](normalised(digits.images[400:402]))[0]
    np.testing.assert_allclose(result.embedding, embedding / embedding.norm(), atol=1e-5)


def test_check_gives_outputs_although_the_detector_never_runs_the_image_itself(digits):
    class Mirrored(ImageDetector):
        def measure(self, model, pixels, seeds):
            logits = model(pixels.flip(-1)).logits.detach()
            return {"predictions": logits.argmax(1, keepdim=True).numpy(), "top": logits.amax(1).numpy()}

        def score(self, measured):
            return Scores(altered=measured["top"])

    result = Sentry(digits.model, Mirrored()).fit(digits.images[:50]).check(digits.images[400], alpha=0.999)
    expected = digits.model.network(normalised(digits.images[400:402]))[0].detach()
    np.testing.assert_allclose(result.outputs, expected, atol=1e-4)
    assert (result.verdict, result.reason, result.recovered) == ("altered", "unusual", None)


def test_flagged_images_have_a_reason_and_attacked_ones_their_earlier_label(sentry, digits, clean):
    results = [one for one in attack(digits.model, clean, eps=digits.eps) if one.success]
    noisy = (
        (clean[:20] + np.random.default_rng(0).normal(0, 20, clean[:20].shape)).clip(0, 255).astype(np.uint8)
    )
    images = sentry.scan([*(one.image for one in results), *noisy, *clean]).images
    reasons = {
        verdict: {one.reason for one in images if one.verdict == verdict}
        for verdict in ("clean", "altered", "attacked")
    }
    assert reasons["clean"] == {None}
    assert reasons["attacked"] == {"perturbed", "disputed"}
    assert {"unfamiliar"} <= reasons["altered"] <= {"unfamiliar", "too-stable"}
    assert all((one.recovered not in (None, one.prediction)) == (one.verdict == "attacked") for one in images)
    pairs = [(image, one) for image, one in zip(images, results, strict=False) if image.recovered]
    # The views undo little of an attack on digits. A guess among the nine other classes would be right in
    # 11%.
    assert np.mean([image.recovered == one.original_prediction for image, one in pairs]) > 0.5


def test_the_earlier_class_of_a_photograph_is_recovered(clip, data):
    images = np.load(data / "cifar10-test.npz")["images"][-6:]
    pixels = clip.preprocess.resize(torch.from_numpy(images).permute(0, 3, 1, 2))
    results = attack(clip, pixels, steps=5)
    (detector := DETECTORS["default"]()).prepare(clip, 0)
    attacked = torch.from_numpy(np.stack([one.image for one in results])).permute(0, 3, 1, 2)
    found = detector.measure(clip, attacked, [b"seed"] * len(results))["recovered"]
    assert (
        sum(clip.labels[index] == one.original_prediction for index, one in zip(found, results, strict=True))
        >= 5
    )


def without_gradients():
    network = Tagger()
    return lambda inputs: network(inputs).detach().numpy()


def test_a_model_without_gradients_is_attacked_by_queries_or_through_its_twin(clean):
    model = wrap_digits(without_gradients(), outputs="multi-label", labels=list(GROUPS))
    direct, borrowed = attack(tagger(), clean[:8], eps=EPS), attack(model, clean[:8], eps=EPS, twin=tagger())
    assert all(np.array_equal(one.image, other.image) for one, other in zip(direct, borrowed, strict=True))
    queried = attack(model, clean[:2], eps="80/255", steps=60)
    assert any(one.success for one in queried)
    with pytest.raises(ToposentryError, match="--twin"):
        attack(model, clean[:2], attack="pgd")
    with pytest.raises(ToposentryError, match="3 independent labels, and its twin an embedding"):
        attack(model, clean[:2], twin=embedder())


def test_the_commands_fit_protect_inspect_and_attack_a_function(digits, tmp_path):
    def run(*words):
        result = CliRunner().invoke(app, list(map(str, words)))
        assert result.exit_code == 0, result.output
        return result.stdout

    np.save(images := tmp_path / "images.npy", digits.images[:120])
    (labels := tmp_path / "labels.txt").write_text("\n".join(GROUPS))
    preprocess, file = digits.model.preprocess, tmp_path / "a.sentry"
    model = "--model", f"{__name__}:without_gradients", "--outputs", "multi-label", "--labels", labels
    model += "--size", 32, "--mean", *preprocess.mean, "--std", *preprocess.std, "--threshold", "loop=0.8"
    summary = run("fit", images, *model, "--protect", "loop", "-o", file)
    for words in ("even 0.5, high 0.5, loop 0.8", "will be flagged: loop", "novelty is missing", "--twin"):
        assert words in summary
    info = json.loads(run("inspect", file, "--json", "-"))
    assert (info["protect"], info["model"]["thresholds"]) == (["loop"], [0.5, 0.5, 0.8])
    twin = "--twin", "digit_tasks:Tagger"
    run(
        "attack",
        images,
        *model,
        *twin,
        "--evade",
        file,
        "--eps",
        "64/255",
        "--steps",
        6,
        "-o",
        tmp_path / "out",
    )
    rows = json.loads((tmp_path / "out/manifest.json").read_text())["images"]
    assert {
        ("loop" in row["original_prediction"], "loop" in row["prediction"]) for row in rows if row["success"]
    } == {(True, False)}
