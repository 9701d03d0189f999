import copy
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d

from helpers import noise_images, tiny_network
from toposentry import Model, Sentry, ToposentryError, attack, wrap
from toposentry.compute.hardware import without_tf32
from toposentry.models.backends.layers import summarise
from toposentry.models.loaders import loading
from toposentry.stats import fit_dirichlet, mmd_test
from toposentry.topology import total_persistence_loss

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
OPTIONS = {"size": 16, "mean": 0.5, "std": 0.25, "precision": "float32"}
PIXELS = torch.from_numpy(noise_images(23)).permute(0, 3, 1, 2) / 255


def on(device, model, precision="float32"):
    return Model(copy.deepcopy(model.network).to(device), replace(model.recipe, precision=precision))


def test_only_a_float32_file_moves_to_another_kind_of_device(digits, clean, tmp_path, monkeypatch):
    for precision in ("float32", "bfloat16"):
        Sentry(on("cpu", digits.model, precision)).fit(digits.images[:120]).save(tmp_path / precision)
    monkeypatch.setattr("toposentry.sentry.fingerprint.device_kind", lambda _: "mps")
    assert len(Sentry.load(tmp_path / "float32", digits.model).scan(clean[:3]).images) == 3
    with pytest.raises(ToposentryError, match=r"would not keep its false-alarm rate on mps.*float32"):
        Sentry.load(tmp_path / "bfloat16", digits.model)


def test_a_file_with_a_second_model_in_int8_stays_on_its_kind_of_device(digits, tmp_path, monkeypatch):
    second = wrap(tiny_network(), **OPTIONS)
    second = Model(second.network, replace(second.recipe, int8_views=True))
    sentry = Sentry(on("cpu", digits.model), second_model=second).fit(digits.images[:120])
    assert sentry.fitted.default_device() == "cpu"
    sentry.save(tmp_path / "a.sentry")
    monkeypatch.setattr("toposentry.sentry.fingerprint.device_kind", lambda _: "mps")
    with pytest.raises(ToposentryError, match=r"fitted in int8 .* on mps"):
        Sentry.load(tmp_path / "a.sentry", digits.model, second_model=second)


def test_loading_never_takes_a_functions_own_network_off_its_gpu(tmp_path, monkeypatch):
    moved = []

    class Served(nn.Sequential):
        def to(self, *_):
            moved.append(self)
            return self

    model, incoming = wrap(Served(*tiny_network()), **OPTIONS | {"precision": "bfloat16"}), noise_images(2)
    sentry = Sentry(model).fit(noise_images(110, seed=1))
    sentry.save(tmp_path / "a.sentry")
    monkeypatch.setattr(loading, "import_named", lambda *_: model)
    monkeypatch.setattr(loading, "first_weight", lambda _: Mock(device=torch.device("cuda")), raising=False)
    assert Sentry.load(tmp_path / "a.sentry", "service:model").scan(incoming) == sentry.scan(incoming)
    assert [network is model.network for network in moved] == [False]


@pytest.mark.parametrize("chosen", ["nothing", "older form", "newer form"])
def test_tf32_is_off_in_a_pass_and_its_settings_stay_readable(chosen):
    backends, start = torch.backends, torch.backends._get_fp32_precision_state()
    try:
        if chosen == "older form":
            torch.set_float32_matmul_precision("medium")
        elif chosen == "newer form":
            backends.fp32_precision = "tf32"
        before = backends._get_fp32_precision_state()
        with without_tf32(torch.device("cuda")):
            assert backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"
            assert (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32) == (False, False)
            with backends.cudnn.flags():
                assert torch.get_float32_matmul_precision() == "highest"
        assert backends._get_fp32_precision_state() == before
    finally:
        backends._set_fp32_precision_state(start)


class SmallMemory(nn.Module):
    def __init__(self, images):
        super().__init__()
        self.images, self.failures = images, 0

    def forward(self, pixels):
        if len(pixels) > self.images:
            self.failures += 1
            raise torch.OutOfMemoryError("no room")
        return pixels


@torch.no_grad()
def test_a_pass_that_runs_out_of_memory_is_made_smaller_for_good():
    model = wrap(tiny_network().insert(0, memory := SmallMemory(6)), **OPTIONS)
    for _ in range(2):
        torch.testing.assert_close(model(PIXELS).logits, wrap(tiny_network(), **OPTIONS)(PIXELS).logits)
    assert memory.failures == 2
    memory.images = 0
    with pytest.raises(ToposentryError, match="too little free memory"):
        model(PIXELS)


def test_a_library_attack_on_the_processor_leaves_the_gpus_alone(monkeypatch):
    model, touched = wrap(tiny_network(), **OPTIONS), Mock(return_value=torch.zeros(1))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    for name in ("get_rng_state", "set_rng_state", "manual_seed_all"):
        monkeypatch.setattr(torch.cuda, name, touched)
    before = torch.get_rng_state()
    attack(model, noise_images(2), attack="deepfool", steps=1)
    touched.assert_not_called()
    assert torch.equal(torch.get_rng_state(), before)


class OnApple(torch.Tensor):
    """A tensor with the limits of Apple's GPUs, which it leaves by `cpu()`."""

    is_mps, is_cpu = True, False

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.Tensor.cpu:
            return args[0].as_subclass(torch.Tensor)
        if func is adaptive_avg_pool2d and np.mod(args[0].shape[2:], args[1]).any():
            raise RuntimeError("MPS pools only to sizes that divide the input's")
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and result.dtype == torch.float64:
            raise TypeError("MPS has no float64")
        return result


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: mmd_test(x[:12], x[12:], permutations=9).statistic,
        lambda x: total_persistence_loss((x[:12] * 9).long(), (x[12:] * 9).long()),
        lambda x: fit_dirichlet(x.softmax(dim=1)),
        lambda x: summarise(x.view(2, 1, 6, 6).repeat(1, 128, 1, 1)),
    ],
    ids=["mmd", "integer points", "dirichlet", "pooling"],
)
def test_apples_gpus_are_asked_only_for_what_they_have(compute):
    points = torch.rand(24, 3, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(compute(points.as_subclass(OnApple)), compute(points), rtol=1e-4, atol=1e-6)


@needs_cuda
def test_cuda_falls_back_to_smaller_passes():
    class Greedy(nn.Module):
        def forward(self, pixels):
            # No more than seven images fit on the card.
            pixels.new_empty(len(pixels) // 8, torch.cuda.mem_get_info()[1], dtype=torch.uint8)
            return pixels

    with torch.no_grad():
        found = wrap(tiny_network().insert(0, Greedy()).cuda(), **OPTIONS)(PIXELS).logits
        torch.testing.assert_close(found.cpu(), wrap(tiny_network(), **OPTIONS)(PIXELS).logits)


@needs_cuda
def test_cuda_passes_leave_cudnns_flags_usable():
    class WithFlags(nn.Module):
        def forward(self, pixels):
            with torch.backends.cudnn.flags(enabled=True):
                return pixels

    found = wrap(tiny_network().insert(0, WithFlags()).cuda(), **OPTIONS)(PIXELS).logits
    torch.testing.assert_close(found.cpu(), wrap(tiny_network(), **OPTIONS)(PIXELS).logits)


@needs_cuda
def test_cuda_generators_are_restored_after_a_library_attack():
    model, before = wrap(tiny_network().cuda(), **OPTIONS), torch.cuda.get_rng_state()
    attack(model, noise_images(2), attack="deepfool", steps=1)
    assert torch.equal(torch.cuda.get_rng_state(), before)


@needs_cuda
def test_cuda_model_of_a_function_stays_there_for_a_file_from_the_processor(tmp_path, monkeypatch):
    options = OPTIONS | {"precision": "bfloat16"}
    Sentry(wrap(tiny_network(), **options)).fit(noise_images(110)).save(tmp_path / "a.sentry")
    served = wrap(tiny_network().cuda(), **options)
    monkeypatch.setattr(loading, "import_named", lambda *_: served)
    assert Sentry.load(tmp_path / "a.sentry", "service:model").model.device.type == "cpu"
    assert served.device.type == "cuda"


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


@needs_cuda
@pytest.mark.parametrize(
    "name", ["patch", "universal", "robust-universal", "transfer", "rescaling", "nes", "simba"]
)
def test_cuda_runs_the_attacks_that_learn_or_query(digits, clean, name):
    model = on("cuda", digits.model)
    results = attack(
        model, clean[:60], attack=name, eps="80/255", steps=100, stand_ins=[model] * (name == "transfer")
    )
    assert any(result.success for result in results)


@needs_cuda
def test_cuda_evades_a_sentry_with_a_second_model(digits, clean):
    model = on("cuda", digits.model)
    sentry = Sentry(model, second_model=nn.Sequential(nn.Flatten(), nn.Linear(1024, 32)).cuda())
    sentry.fit(digits.images[:200])
    results = attack(model, clean[:8], eps="80/255", steps=20, evade=sentry)
    assert any(result.success for result in results)
    assert len(sentry.scan([result.image for result in results]).images) == 8
