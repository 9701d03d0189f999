import json
import re
from pathlib import Path

from typer.main import get_command

from toposentry.cli.app import app
from toposentry.evaluation import BatchRow, EvasionRow
from toposentry.evaluation import conclusion as conclusion_module
from toposentry.stats.intervals import Estimate

USUAL = {"Clean": (0.03, 0.04), "PGD": 0.99, "FGSM": 0.7, "Minimal": (0.1, 0.4), "JPEG 75": 0.05}


def about(value):
    return Estimate(value, value - 0.02, value + 0.02)


def test_each_attack_is_named_under_its_outcome(make_evaluation):
    found = make_evaluation({"default": USUAL}, unmeasured=("CW fooled only 2 of 100 images",))
    conclusion = found.conclusion()
    assert (
        conclusion.headline == "The default detector reliably catches 1 of the 3 attacks that were measured."
    )
    assert conclusion.caught == ("It catches 90% or more of the images from PGD (99%).",)
    assert conclusion.missed[:4] == (
        "It catches under half of Minimal (10%).",
        "It catches only part of FGSM (70%).",
        "Counting altered as well as attacked, it flags more of Minimal (40%).",
        "Not measured, so unknown: CW fooled only 2 of 100 images.",
    )
    assert "were not tested" in conclusion.missed[-1]
    assert json.loads(found.to_json())["conclusion"]["missed"] == list(conclusion.missed)


def test_a_rival_is_advised_only_if_it_is_clearly_better_and_quiet(make_evaluation):
    rates = {
        "default": USUAL,
        "better": USUAL | {"Minimal": 0.9, "PGD": 0.5},
        "close": USUAL | {"FGSM": 0.75},
        "loud": USUAL | {"Minimal": 1, "JPEG 75": 0.8},
    }
    advised = [line for line in make_evaluation(rates).conclusion().changes if "--detector" in line]
    assert advised == [
        "Consider fit --detector better. It catches more of Minimal (90%), but less of PGD (50%)."
    ]


def test_few_images_get_a_warning(make_evaluation):
    rates = {"default": {"Clean": 0, "PGD": 1}}
    few, many = (" ".join(make_evaluation(rates, count).conclusion().changes) for count in (10, 200))
    assert "rests on 10 images, and could be anywhere from 72% to 100%" in few
    assert "--images" not in many


def test_flagged_harmless_changes_reach_the_headline(make_evaluation):
    conclusion = make_evaluation({"default": USUAL | {"JPEG 75": (0.05, 0.6)}}).conclusion()
    assert "harmless images too often" in conclusion.headline
    assert "JPEG 75 (60%). It calls up to 5% of such a set attacked." in conclusion.false_alarms[1]
    assert any("include some when you fit" in line for line in conclusion.changes)


def test_without_the_default_the_best_quiet_detector_is_chosen(make_evaluation):
    rates = {
        "loud": {"Clean": (0, 0.05), "PGD": (0, 1), "JPEG 75": (0, 0.9)},
        "weak": {"Clean": 0.05, "PGD": 0.2, "JPEG 75": 0.05},
        "good": {"Clean": (0, 0.05), "PGD": (0, 0.95), "JPEG 75": (0, 0.05)},
    }
    conclusion = make_evaluation(rates).conclusion()
    assert (conclusion.detector, conclusion.attack_rates["PGD"].value) == ("good", 0.95)
    assert "--evade" not in " ".join(conclusion.changes)


def test_a_batch_detector_is_judged_on_its_batches(make_evaluation):
    found = make_evaluation({"mmd": {"Clean": 0.04, "PGD": 0.95}})
    assert "of the batches of 50 from PGD (95%)" in found.conclusion().caught[0]
    untested = make_evaluation({"mmd": {"Clean": 0.04, "PGD": 0.95}}, batches=()).conclusion()
    assert "unknown" in untested.headline
    assert "too few images for its batches: PGD" in untested.missed[0]


def test_no_measured_attack_is_never_called_a_success(make_evaluation):
    conclusion = make_evaluation({"default": {"Clean": 0.04}}, unmeasured=("PGD failed",)).conclusion()
    assert "what it catches is unknown" in conclusion.headline
    assert "What is caught" not in conclusion.sections()


def test_evasion_and_batches_are_drawn_on(make_evaluation):
    evasions = tuple(
        EvasionRow("With the key", "4/255", steps, about(0.8), None, None, about(clean))
        for steps, clean in ((10, 0.5), (20, 0.25))
    )
    sizes = (10, 0.5), (50, 0.95), (100, 0.98)
    batches = tuple(BatchRow("FGSM", size, size, "default", None, about(rate)) for size, rate in sizes)
    conclusion = make_evaluation({"default": USUAL}, evasions=evasions, batches=batches).conclusion()
    assert "40% with the key" in conclusion.missed[-1]
    assert "50 images of FGSM" in conclusion.changes[0]


def test_every_option_that_is_advised_exists():
    advised = set(re.findall(r"--[a-z-]+", Path(conclusion_module.__file__).read_text()))
    options = {name for one in get_command(app).commands["evaluate"].params for name in one.opts}
    assert "--evade" in advised
    assert advised <= options
