"""Choosing a device, and a precision (float32 or bfloat16) to compute in."""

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


def choose_device(name: str | torch.device) -> torch.device:
    """Return the named device after checking that it works. `auto` is CUDA if available, else the CPU."""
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
    """Return whether `device` has instructions for bfloat16, and so need not emulate it."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    # The capability respects ATEN_CPU_CAPABILITY, with which a user can keep PyTorch from using AVX-512.
    has_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Turn TF32 off on CUDA, so that a GPU and a CPU give the same results.

    By default, CUDA convolutions use TF32, which drops 13 bits of each float32 value.
    """
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    with _SETTINGS_LOCK, restoring_float32_settings():
        # Each setting has an old and a new form. While the two disagree, PyTorch raises an error in any
        # thread that reads them, so both are set.
        backends.cudnn.allow_tf32 = False
        backends.cudnn.conv.fp32_precision = backends.cudnn.rnn.fp32_precision = "ieee"
        torch.set_float32_matmul_precision("highest")
        yield


def has_onednn() -> bool:
    """Return whether this is an x86 processor on which PyTorch can use oneDNN's matrix products."""
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available()


def device_kind(device: torch.device) -> str:
    """Return a name shared by all devices that round to bfloat16 at the same points of a forward pass."""
    return "x86" if device.type == "cpu" and has_onednn() else device.type


def choose_precision(name: str, device: torch.device) -> Precision:
    """Return the precision that `name` stands for on `device`.

    `auto` is bfloat16 only where the hardware supports it, because emulated bfloat16 is slower than float32.
    """
    if name == "auto":
        return "bfloat16" if has_native_bfloat16(device) else "float32"
    if name in ("float32", "fp32"):
        return "float32"
    if name in ("bfloat16", "bf16"):
        return "bfloat16"
    raise ToposentryError(f"unknown precision '{name}'; choose auto, float32 or bfloat16")
