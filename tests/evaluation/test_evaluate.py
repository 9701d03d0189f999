import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from helpers import save_images, tiny_network
from toposentry import Evader, ToposentryError, attack, evaluate, wrap
from toposentry.attacks import save_attacks
from toposentry.attacks.settings import AttackSettings
from toposentry.cli.app import app
from toposentry.demo import digits as digits_module
from toposentry.detectors import ImageDetector, Scores
from toposentry.evaluation.external import read_attacked
from toposentry.evaluation.study import Study
from toposentry.images import ImageStream

EXAMPLES = Path(__file__).parents[2] / "examples"
SIZES = {"holdout": 250, "pool": 150, "count": 40, "batch_sizes": [20], "trials": 50}


class Coin(ImageDetector):
    """Knows nothing, so every figure of it is known in advance."""

    def __init__(self):
        self.seen = []

    def measure(self, model, pixels, seeds):
        self.seen += [image.numpy().tobytes() for image in pixels]
        draws = np.array([int.from_bytes(seed[:4]) for seed in seeds], float)
        return {"predictions": np.zeros((len(seeds), 1), int), "draws": draws}

    def score(self, measured):
        return Scores(attacked=measured["draws"])


class Short(Coin):
    def score(self, measured):
        return Scores(attacked=measured["draws"][:30])


@pytest.fixture(scope="module")
def found(digits):
    detectors = ["default", "low-confidence", "mmd", Coin()]
    evader = Evader("40/255", images=16, steps=16, resubmit=3)
    return evaluate(
        digits.model, digits.images, detectors=detectors, attacks=["pgd:32/255"], evade=evader, **SIZES
    )


def test_a_coin_is_at_chance_and_the_default_is_not(found):
    coin, default = (found.row("PGD 32/255", name) for name in ("Coin", "default"))
    assert abs(coin.auc.value - 0.5) < 0.18
    assert coin.caught_5.value < 0.25 < 0.7 < default.attacked.value
    assert np.trapezoid(*np.array(default.roc).T[::-1]) == pytest.approx(default.auc.value, abs=1e-3)
    assert found.row("Clean", "default").flagged.value < 0.13
    assert found.row("PGD 32/255", "low-confidence").attacked.value == 0


def test_batches_show_the_attack_and_keep_the_level(found):
    rows = {(row.images, row.changed, row.detector): row.flagged.value for row in found.batches}
    assert rows["PGD 32/255", 20, "default"] > 0.95
    assert max(rows["Clean", 0, name] for name in ("default", "mmd", "Coin")) <= 0.15


def test_mmd_finds_attacked_digits_in_large_batches(digits):
    # An attacked digit's embedding joins the cluster of its new class, and the median bandwidth is as wide
    # as the gap between clusters. The test therefore has little power on the 20 images that `found` gives it.
    sizes = {"holdout": 100, "pool": 240, "count": 240, "batch_sizes": [80], "trials": 60}
    found = evaluate(digits.model, digits.images, detectors="mmd", attacks="pgd:64/255", **sizes)
    rows = {(row.images, row.changed): row.flagged.value for row in found.batches}
    assert rows["PGD 64/255", 80] > 0.8
    assert rows["Clean", 0] <= 0.15


def test_more_submissions_pass_at_least_as_often(found):
    single, several, keyed = (row for row in found.evasions if row.steps == 16)
    passing = [row.fooled.value * row.clean.value for row in (single, several, keyed)]
    assert 0 < passing[0] <= passing[1] + 1e-9
    assert keyed.attacked.value + keyed.altered.value + keyed.clean.value == pytest.approx(1)


def test_the_originals_of_outside_images_are_in_no_split(digits):
    coin, originals = Coin(), digits.images[:30]
    outside = [result.image for result in attack(digits.model, originals, eps="32/255")]
    found = evaluate(digits.model, digits.images, detectors=[coin], attacked={"Mine": outside}, **SIZES)
    assert (found.sources[1].images, found.sources[1].count) == ("Mine", 30)
    assert not {image.tobytes() for image in originals} & set(coin.seen)


def test_a_folder_counts_its_tries_and_must_be_of_this_model(digits, tmp_path):
    settings = AttackSettings.parse("pgd", "16/255", 10, at_input_size=False, seed=0)
    made = save_attacks(digits.model, ImageStream(digits.images[:60]), settings, tmp_path)
    found = read_attacked("Mine", tmp_path, digits.model, tmp_path)
    assert (len(found.pixels), found.tried) == (sum(row.success for row in made.images), 60)
    with pytest.raises(ToposentryError, match="another model"):
        read_attacked("Mine", tmp_path, wrap(tiny_network(), size=16, mean=0, std=1), tmp_path)


def test_a_weak_attack_is_named_and_the_rest_is_measured(digits):
    options = {**SIZES, "count": 10, "batch_sizes": [10, 200]}
    found = evaluate(
        digits.model, digits.images, detectors=Coin(), attacks=["fgsm:1/255", "fgsm:0.2"], **options
    )
    assert "Not measured: FGSM 1/255" in found.notes()[-1]
    assert found.sources[1].images == "FGSM 51/255"
    assert {row.size for row in found.batches} == {10}


def test_the_cache_tells_detectors_of_one_name_apart(digits, tmp_path):
    def batches(name, cache):
        options = {
            "detectors": {"x": name},
            "attacks": "fgsm:0.2",
            "cache": cache,
            **SIZES,
            "trials": 4,
            "shares": [1],
        }
        return evaluate(digits.model, digits.images, **options).batches

    assert batches("mmd", tmp_path) != batches("me", tmp_path) == batches("me", None)


def test_an_attack_transfers_from_another_model(digits):
    other = wrap(digits.model.network, size=32, mean=0.25, std=0.4, precision="float32")
    found = evaluate(
        digits.model, digits.images, detectors="default", attacks="fgsm:0.2", transfer=other, **SIZES
    )
    assert found.sources[1].images == "FGSM 51/255 on Sequential"
    assert found.row(found.sources[1].images, "default").auc.value > 0.8


def test_a_second_run_attacks_nothing_again(digits, tmp_path, monkeypatch):
    options = {"detectors": "squeezing", "attacks": "fgsm:0.2", "cache": tmp_path, **SIZES}
    first = evaluate(digits.model, digits.images, **options)
    monkeypatch.setattr("toposentry.evaluation.cache.save", None)
    assert evaluate(digits.model, digits.images, **options).images == first.images


def test_the_command_writes_json_and_a_page_that_keeps_names_as_text(digits, attacked, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setattr(digits_module, "trained_model", lambda: digits.model)
    np.save("clean.npy", digits.images[:400])
    save_images(Path("<i>[red]$x"), attacked)
    line = "evaluate clean.npy --model toposentry.demo.digits:trained_model --attacked <i>[red]$x"
    options = "--detector default,own_detector:BlurDrift --batch-size 10 --trials 20 --json - --html a.html"
    result = CliRunner().invoke(app, f"{line} {options}".split())
    assert result.exit_code == 0, result.stderr
    assert [cost["detector"] for cost in json.loads(result.stdout)["costs"]][1] == "own_detector:BlurDrift"
    assert "<i>[red]$x" in result.stderr
    page = Path("a.html").read_text()
    assert "&lt;i&gt;[red]$x" in page
    assert "<i>" not in page


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"detectors": [object()]}, "subclass of"),
        ({"detectors": ["psychic"]}, "unknown detector"),
        ({"detectors": ["padding"], "evade": Evader()}, "add it to the detectors"),
        ({"detectors": [Short()]}, "one number an image"),
        ({"evade": True}, "takes an Evader"),
        ({"alpha": 0.001}, "too few clean images for alpha"),
        ({"holdout": 590}, "smaller --holdout"),
    ],
)
def test_misuse_is_named_before_any_attack(digits, options, cause, monkeypatch):
    monkeypatch.setattr(Study, "image_set", None)
    with pytest.raises(ToposentryError, match=cause):
        evaluate(digits.model, digits.images, **options)
