"""Choosing a device and a precision."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal

import torch

from toposentry.compute.private_torch import restoring_float32_settings
from toposentry.errors import ToposentryError, first_line

Precision = Literal["float32", "bfloat16"]
_SETTINGS_LOCK = threading.RLock()
_PRECISIONS: dict[str, Precision] = {
    "float32": "float32",
    "fp32": "float32",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
}


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=name)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ToposentryError(f"cannot use device '{name}' ({first_line(error)}); try 'cpu'") from error
    return probe.device


@cache
def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # Torch reports a lower capability where ATEN_CPU_CAPABILITY holds it back.
    is_wide = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Keep float32 whole on CUDA, whose convolutions otherwise drop 13 bits, so that devices agree."""
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    with _SETTINGS_LOCK, restoring_float32_settings():
        # PyTorch has an older and a newer form of each setting, and raises in any thread where they differ.
        backends.cudnn.allow_tf32 = False
        backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
        torch.set_float32_matmul_precision("highest")
        yield


def has_onednn() -> bool:
    """Return whether this is an x86 processor on which PyTorch can use oneDNN's matrix products."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


def device_kind(device: torch.device) -> str:
    """Devices of one kind round bfloat16 in the same places."""
    return "x86" if device.type == "cpu" and has_onednn() else device.type


def choose_precision(name: str, device: torch.device) -> Precision:
    """`auto` takes bfloat16 only where the hardware has it, since emulating it is slower than float32."""
    if name == "auto":
        return "bfloat16" if has_native_bfloat16(device) else "float32"
    if name not in _PRECISIONS:
        raise ToposentryError(f"unknown precision '{name}'; choose auto, float32 or bfloat16")
    return _PRECISIONS[name]
