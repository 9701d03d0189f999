import json
import os
import stat
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file
from torch import nn

from helpers import noise_images, tiny_network
from toposentry import Sentry, ToposentryError, load_model, wrap
from toposentry.detectors import default
from toposentry.detectors.views import View
from toposentry.sentry import file as sentry_file

OPTIONS = {"size": 16, "mean": 0.5, "std": 0.25, "precision": "float32"}
INCOMING = noise_images(6, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return Sentry(wrap(tiny_network(), labels=list("abcd"), **OPTIONS)).fit(noise_images(100))


@pytest.fixture
def path(fitted, tmp_path):
    fitted.save(tmp_path / "a.sentry")
    return tmp_path / "a.sentry"


@pytest.mark.parametrize("model", [tiny_network(), wrap(tiny_network(), **OPTIONS), "helpers:tiny_network"])
def test_a_loaded_sentry_gives_the_same_report(fitted, path, model):
    assert Sentry.load(path, model=model).scan(INCOMING) == fitted.scan(INCOMING)


def test_only_the_owner_can_read_the_file(fitted, path):
    path.chmod(0o644)
    fitted.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_the_file_is_safetensors_with_a_versioned_recipe(path):
    with safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["toposentry"])
    assert header["format_version"] == 2
    assert header["model"]["preprocess"]["std"] == [0.25] * 3


def test_scan_follows_the_precision_of_the_fit(tmp_path):
    half = Sentry(wrap(tiny_network(), **{**OPTIONS, "precision": "bfloat16"})).fit(noise_images(100))
    half.save(tmp_path / "a.sentry")
    assert Sentry.load(tmp_path / "a.sentry", wrap(tiny_network(), **OPTIONS)).scan(INCOMING) == half.scan(
        INCOMING
    )


def test_new_defaults_do_not_change_an_old_file(fitted, path, monkeypatch):
    expected = fitted.scan(INCOMING)
    monkeypatch.setattr(default.weighing, "default_views", lambda _: (View(mirror=True),))
    heavier = [type(kind)(weight=9) for kind in reversed(default.DefaultDetector.candidates)]
    monkeypatch.setattr(default.DefaultDetector, "candidates", heavier)
    assert Sentry.load(path, tiny_network()).scan(INCOMING) == expected


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (tiny_network(seed=1), "weights differ"),
        (tiny_network(activation=nn.Tanh), "other outputs"),
        (wrap(tiny_network(), **{**OPTIONS, "std": 0.5}), "preprocessing"),
        (wrap(tiny_network(), hidden="0", **OPTIONS), "layers"),
        (wrap(tiny_network(), labels=list("dcba"), **OPTIONS), "labels"),
    ],
)
def test_another_model_is_refused(path, model, message):
    with pytest.raises(ToposentryError, match=f"another model.*{message}"):
        Sentry.load(path, model=model)


def test_loading_imports_nothing_that_the_file_names(tmp_path, monkeypatch):
    (tmp_path / "own_model.py").write_text("from helpers import tiny_network as make")
    monkeypatch.syspath_prepend(tmp_path)
    Sentry(load_model("own_model:make", **OPTIONS)).fit(noise_images(30)).save(tmp_path / "a.sentry")
    del sys.modules["own_model"]
    with pytest.raises(ToposentryError, match="give that model again"):
        Sentry.load(tmp_path / "a.sentry")
    assert "own_model" not in sys.modules


def test_any_cut_or_flipped_bit_is_a_clear_error(path):
    whole, random = path.read_bytes(), np.random.default_rng(0)
    for place in random.integers(len(whole), size=300):
        flipped = bytearray(whole)
        flipped[place] ^= 1 << int(random.integers(8))
        for content in (whole[:place], flipped):
            path.write_bytes(content)
            with pytest.raises(ToposentryError, match=r"a\.sentry"):
                sentry_file.read_sentry(path)


def test_foreign_and_newer_files_are_refused(fitted, path, monkeypatch):
    save_file({"weight": np.zeros(3)}, path)
    with pytest.raises(ToposentryError, match=r"not a \.sentry file"):
        Sentry.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(sentry_file, "FORMAT_VERSION", 3)
        fitted.save(path)
    with pytest.raises(ToposentryError, match="upgrade"):
        Sentry.load(path)


@pytest.mark.parametrize("failure", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_previous_file(fitted, path, monkeypatch, failure):
    def fail(_):
        raise failure

    path.write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((ToposentryError, KeyboardInterrupt)):
        fitted.save(path)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"previous"
