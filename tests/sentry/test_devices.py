import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from toposentry import Model, Sentry, ToposentryError, attack
from toposentry.stats import mmd_test

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def on(device, model, precision="float32"):
    return Model(copy.deepcopy(model.network).to(device), replace(model.recipe, precision=precision))


def test_only_a_float32_file_moves_to_another_kind_of_device(digits, clean, tmp_path, monkeypatch):
    for precision in ("float32", "bfloat16"):
        Sentry(on("cpu", digits.model, precision)).fit(digits.images[:120]).save(tmp_path / precision)
    monkeypatch.setattr("toposentry.sentry.fingerprint.device_kind", lambda _: "mps")
    assert len(Sentry.load(tmp_path / "float32", digits.model).scan(clean[:3]).images) == 3
    with pytest.raises(ToposentryError, match=r"would not keep its false-alarm rate on mps.*float32"):
        Sentry.load(tmp_path / "bfloat16", digits.model)


@needs_cuda
def test_cuda_gives_the_scores_of_the_processor(sentry, digits, clean, tmp_path):
    sentry.save(tmp_path / "a.sentry")
    moved = Sentry.load(tmp_path / "a.sentry", on("cuda", digits.model))
    found, expected = ([image.score for image in each.scan(clean).images] for each in (moved, sentry))
    np.testing.assert_allclose(found, expected, atol=0.01)


@needs_cuda
def test_cuda_attacks_as_the_processor_does(digits, clean):
    found, expected = (attack(on(device, digits.model), clean, eps=digits.eps) for device in ("cuda", "cpu"))
    assert np.mean([one.success == other.success for one, other in zip(found, expected, strict=True)]) > 0.95


@needs_cuda
def test_cuda_gives_the_mmd_test_of_the_processor():
    x, y = torch.randn(300, 16, generator=torch.Generator().manual_seed(0)).split([200, 100])
    found, expected = mmd_test(x.cuda(), y.cuda()), mmd_test(x, y)
    assert found.statistic == pytest.approx(expected.statistic, abs=1e-6)
    assert found.p_value == pytest.approx(expected.p_value, abs=0.005)
