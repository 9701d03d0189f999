"""`fit --extend` and `inspect`."""

import base64
import copy
import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from toposentry import Sentry, ToposentryError, inspect
from toposentry.cli.app import app
from toposentry.detectors.baselines.simple import LowConfidence

FORMAT_1 = sorted((Path(__file__).parents[1] / "formats/1").glob("*.sentry"))
MODEL = "toposentry.demo.digits:trained_model"


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.fixture
def small(digits):
    return Sentry(digits.model, key=b"a key that stays secret").fit(digits.images[:120])


def test_the_new_calibration_is_the_old_one_and_the_scores_of_a_scan(small, digits, tmp_path):
    added, old = digits.images[120:400], small.fitted.calibration.scores[0]
    scanned, before = small.scan(added), small.scan(digits.images[400:420])
    small.save(tmp_path / "a.sentry")
    (loaded := Sentry.load(tmp_path / "a.sentry", digits.model)).extend(added)
    calibration = loaded.fitted.calibration
    rows = calibration.scores if calibration.scores_with_copies is None else calibration.scores_with_copies
    kept = [image.score for image in scanned.images if image.path not in loaded.summary.set_aside]
    np.testing.assert_allclose(rows[0, -len(kept) :], kept)
    np.testing.assert_array_equal(calibration.scores[0, : len(old)], old)
    assert loaded.smallest_alpha == pytest.approx(4 / (1 + len(old) + loaded.summary.extension.added))
    assert [one.score for one in loaded.scan(digits.images[400:420]).images] == [
        one.score for one in before.images
    ]


def test_images_that_the_sentry_has_never_count_twice(small, digits):
    only_new = copy.deepcopy(small).extend(digits.images[120:160])
    small.extend([digits.images[:160], digits.images[150:160]])
    np.testing.assert_allclose(small.fitted.calibration.scores, only_new.fitted.calibration.scores, atol=1e-4)
    with pytest.raises(ToposentryError, match="already fitted on all"):
        small.extend(digits.images[100:130])


def test_a_new_source_stops_being_flagged(sentry, digits):
    faint = (digits.images[400:] * 0.7 + 30).astype(np.uint8)
    assert sentry.scan(faint[120:]).count("clean") < 20
    extended = copy.deepcopy(sentry).extend(faint[:120])
    assert extended.scan(faint[120:]).count("clean") > 0.8 * len(faint[120:])
    assert extended.summary.extension.were_flagged > 90


def test_a_small_fit_keeps_nearly_all_of_the_clean_images_that_are_added(digits):
    # In this split the 24 reference digits are all easy, so 3% of other clean digits score very high.
    small = Sentry(digits.model, key=b"k", seed=1).fit(digits.images[:120])
    assert len(small.extend(digits.images[120:]).summary.set_aside) <= 0.01 * len(digits.images)


def test_attacked_images_are_set_aside_or_refused(sentry, clean, attacked):
    extended = copy.deepcopy(sentry).extend([clean, *attacked[:3]])
    assert len(extended.summary.set_aside) == 3
    guard = copy.deepcopy(sentry)
    with pytest.raises(ToposentryError, match="far above the rest"):
        guard.extend([clean[:20], *attacked])
    assert guard.fitted.calibration.size == sentry.fitted.calibration.size


def test_the_command_extends_in_place_and_says_when_that_blunts_the_sentry(small, digits, tmp_path):
    small.save(file := tmp_path / "a.sentry")
    scores = [image.score for image in small.scan(digits.images[120:]).images]
    np.save(cleared := tmp_path / "cleared.npy", digits.images[120:][np.argsort(scores)[-20:]])
    for wrong, message in ((["--seed", 3], "leave --seed out"), (["--size", 32], "describes its model")):
        assert message in run("fit", cleared, "--extend", file, "-o", file, *wrong).output
    assert "give --model" in run("fit", cleared, "-o", file).output
    result = run("fit", cleared, "--extend", file, "--model", MODEL, "--no-screen", "-o", file)
    assert result.exit_code == 0, result.output
    assert "weak attacks will pass more often" in result.output
    assert inspect(file).calibration == small.summary.calibration + 20


def test_a_batch_detector_is_not_extended(digits):
    with pytest.raises(ToposentryError, match="cannot be extended"):
        Sentry(digits.model, "mmd").fit(digits.images[:40]).extend(digits.images[40:50])


def test_inspect_agrees_with_the_fit_and_hides_the_key(small, tmp_path):
    small.save(file := tmp_path / "a.sentry")
    result = run("inspect", file, "--json", "-")
    info, summary, key = json.loads(result.stdout), small.summary, small.fitted.key
    assert (info["reference"], info["calibration"]) == (summary.reference, summary.calibration)
    assert (info["smallest_alpha"], info["format_version"]) == (small.smallest_alpha, 2)
    assert info["evidence"] == list(small.check(np.zeros((32, 32, 1), np.uint8)).evidence)
    assert info["versions"].keys() == {"toposentry", "torch"}
    assert "Smallest alpha" in result.stderr
    assert not any(
        form in result.output for form in (key.hex(), key.decode(), base64.b64encode(key).decode())
    )


def test_inspect_needs_no_code_and_refuses_a_damaged_file(digits, tmp_path):
    class Mine(LowConfidence):
        pass

    Sentry(digits.model, Mine()).fit(digits.images[:40]).save(file := tmp_path / "a.sentry")
    assert inspect(file).detector == "Mine"
    file.write_bytes(file.read_bytes()[:-9] + b"corrupted")
    assert (run("inspect", file).exit_code, "damaged" in run("inspect", file).output) == (2, True)


@pytest.mark.parametrize("file", FORMAT_1, ids=lambda file: file.stem)
def test_inspect_reads_every_file_of_format_1(file):
    assert "Format:         version 1\n" in run("inspect", file).output
    assert inspect(file).detector == file.stem.replace("clip", "default")
