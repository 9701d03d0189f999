"""Finding a checkpoint's files, on the Hugging Face Hub or in a folder."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from toposentry.errors import ToposentryError, first_line
from toposentry.models.recipe import Source

Library = Literal["open_clip", "timm"]
# A repository may serve both libraries, and only open_clip's files hold the text tower.
_FILES: dict[Library, tuple[str, str]] = {
    "open_clip": ("open_clip_config.json", "open_clip_model.safetensors"),
    "timm": ("config.json", "model.safetensors"),
}


@dataclass(frozen=True)
class Checkpoint:
    source: Source
    folder: Path
    library: Library


def find_checkpoint(source: Source) -> Checkpoint:
    """The local files of `source`, downloaded if need be. A Hub source comes back pinned to its commit."""
    if source.kind == "folder":
        return _inspect(source, Path(source.name))
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    for _, weights in _FILES.values() if source.revision else ():
        # A pinned model that is already here needs no network.
        with suppress(ValueError):
            cached = try_to_load_from_cache(source.name, weights, revision=source.revision)
            if isinstance(cached, str):
                return _inspect(source, Path(cached).parent)
    try:
        patterns = ["*.json", "*.txt", "*.model"]
        with disable_progress_bars():
            folder = Path(snapshot_download(source.name, revision=source.revision, allow_patterns=patterns))
    except Exception as error:  # The Hub client raises its HTTP library's errors as well as its own.
        raise ToposentryError(
            f"cannot find the model '{source.name}' in a folder or on the Hugging Face Hub; "
            "check the connection and the name, which has the form timm/resnet18.a1_in1k"
        ) from error
    source = Source("hub", source.name, folder.name)
    weights = _FILES[_library(source, folder)][1]
    try:
        hf_hub_download(source.name, weights, revision=source.revision)
    except Exception as error:
        raise ToposentryError(
            f"cannot download {weights} of '{source.name}' ({type(error).__name__}); "
            "check the connection, and that the model has safetensors weights"
        ) from error
    return _inspect(source, folder)


def _library(source: Source, folder: Path) -> Library:
    for library, (name, _) in _FILES.items():
        try:
            text = (folder / name).read_text(encoding="utf-8")
            config = json.loads(text)
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            raise ToposentryError(f"cannot read {folder / name} ({first_line(error)}); restore it") from error
        if "trust_remote_code" in json.dumps(config):
            raise ToposentryError(f"'{source.name}' asks to run its own code; load it yourself and wrap it")
        if isinstance(config, dict) and ("model_cfg" in config or "architecture" in config):
            return library
    raise ToposentryError(
        f"'{source.name}' is not an open_clip or timm checkpoint; check the name, or for another kind of "
        "model give package.module:function"
    )


def _inspect(source: Source, folder: Path) -> Checkpoint:
    library = _library(source, folder)
    weights = _FILES[library][1]
    if not (folder / weights).is_file():
        raise ToposentryError(f"'{source.name}' has no {weights}; save its weights as safetensors")
    return Checkpoint(source, folder, library)


def for_inference(network: nn.Module) -> nn.Module:
    """Freeze a network of our own loading, with its convolutions in their faster layout."""
    network.to(memory_format=torch.channels_last)
    return network.eval().requires_grad_(False)


class _WithoutRandomWeights(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # Not the tensor methods of these names: truncated initialisers loop on them until the values fit.
        if func in (nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def building(checkpoint: Checkpoint) -> Iterator[None]:
    """Skip the random initialisation that a strict load overwrites, and name the model in any failure."""
    try:
        with _WithoutRandomWeights():
            yield
    except Exception as error:
        raise ToposentryError(
            f"{checkpoint.library} cannot load '{checkpoint.source.name}' ({first_line(error)}); "
            "check that its files are whole, and install any package named"
        ) from error
