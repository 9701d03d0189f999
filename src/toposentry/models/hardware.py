"""Choosing a device and a precision."""

import torch

from toposentry.errors import ToposentryError, first_line
from toposentry.models.recipe import Precision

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


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_precision(name: str, device: torch.device) -> Precision:
    """`auto` takes bfloat16 only where the hardware has it, since emulating it is slower than float32."""
    if name == "auto":
        return "bfloat16" if has_native_bfloat16(device) else "float32"
    if name not in _PRECISIONS:
        raise ToposentryError(f"unknown precision '{name}'; choose auto, float32 or bfloat16")
    return _PRECISIONS[name]
