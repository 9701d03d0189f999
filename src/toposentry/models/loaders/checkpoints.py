"""Finding a checkpoint's files, on the Hugging Face Hub or in a folder."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from toposentry.errors import ToposentryError, first_line
from toposentry.models.preprocess import Preprocess
from toposentry.models.recipe import ModelSource

Library = Literal["open_clip", "timm", "transformers"]
# For each library, these are its configuration file, a key that only it writes there, and its weights file.
# A repository may serve several libraries. open_clip comes first, because timm's files lack the text tower.
_FILES: dict[Library, tuple[str, str, str]] = {
    "open_clip": ("open_clip_config.json", "model_cfg", "open_clip_model.safetensors"),
    "timm": ("config.json", "architecture", "model.safetensors"),
    "transformers": ("config.json", "model_type", "model.safetensors"),
}
# `auto_map` names a repository's own classes. An `attn_implementation` of the form owner/name is
# code that transformers would fetch and run.
_OWN_CODE = re.compile(r'trust_remote_code|"auto_map"|implementation\w*": (\{[^}]*|"[^"]*)/')
# This is in seconds. The system call takes a 32-bit number of milliseconds.
_MAX_TIMEOUT = 2_000_000


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's local folder, with the library that loads it and that library's configuration."""

    source: ModelSource
    folder: Path
    library: Library
    config: dict[str, Any]

    @property
    def is_zero_shot(self) -> bool:
        """Whether this is an image-text model, which classifies by comparing an image with prompts."""
        if self.library != "transformers":
            return self.library == "open_clip"
        has_classes = "ForImageClassification" in str(self.config.get("architectures"))
        return self.config["model_type"] in ("clip", "siglip", "blip") and not has_classes

    @property
    def weights(self) -> list[list[str]]:
        """The alternative lists of files that could hold the weights, with the preferred one first."""
        name = _FILES[self.library][2]
        if self.library != "transformers":
            return [[name]]
        shards = sorted(set(_read_json(self.folder / f"{name}.index.json").get("weight_map", {}).values()))
        # Older checkpoints have only the `.bin` file. It is loaded with `weights_only`, so it runs no code.
        return [shards or [name], ["pytorch_model.bin"]]


def find_checkpoint(source: ModelSource) -> Checkpoint:
    """Return the checkpoint for `source`, downloading it if needed.

    For a model on the Hub, the result's `source` has the exact commit as its revision.
    """
    if source.kind == "folder":
        return _require_weights(_read_config(source, Path(source.name)))
    from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
    from huggingface_hub.utils.tqdm import disable_progress_bars

    limit_hub_timeouts()
    for name, _, _ in _FILES.values() if source.revision else ():
        # If the revision is already in the cache, no connection is needed.
        with suppress(ValueError):
            cached = try_to_load_from_cache(source.name, name, revision=source.revision)
            if isinstance(cached, str):
                return _require_weights(_read_config(source, Path(cached).parent))
    try:
        patterns = ["*.json", "*.txt", "*.model"]
        with disable_progress_bars():
            folder = Path(snapshot_download(source.name, revision=source.revision, allow_patterns=patterns))
    except Exception as error:  # The Hub client raises its HTTP library's errors as well as its own.
        _refuse_gated(source, error)
        raise ToposentryError(
            f"cannot find the model '{source.name}' in a folder or on the Hugging Face Hub; "
            "check the connection and the name, which has the form timm/resnet18.a1_in1k"
        ) from error
    checkpoint = _read_config(ModelSource("hub", source.name, folder.name), folder)
    failures = []
    for files in checkpoint.weights:
        try:
            for file in files:
                hf_hub_download(source.name, file, revision=folder.name)
            return _require_weights(checkpoint)
        except Exception as error:
            _refuse_gated(source, error)
            failures.append(error)
    raise ToposentryError(
        f"cannot download {checkpoint.weights[0][0]} of '{source.name}' ({type(failures[0]).__name__}); "
        "check the connection, and that the model has safetensors weights"
    ) from failures[0]


def limit_hub_timeouts() -> None:
    """Shorten the Hub client's timeouts to what a socket can wait for.

    Some mirrors ask users to set timeouts of decades, and the client then fails with an OverflowError.
    """
    from huggingface_hub import constants

    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT)


def _refuse_gated(source: ModelSource, error: BaseException | None) -> None:
    """Raise an error that says how to get access, if `error` or its cause reports a gated repository."""
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        raise ToposentryError(
            f"the model '{source.name}' is gated; accept its terms at https://huggingface.co/{source.name}, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    if error is not None:
        _refuse_gated(source, error.__cause__)


def _read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty dict if the file is missing or holds no object."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise ToposentryError(f"cannot read {path} ({first_line(error)}); restore it") from error
    return content if isinstance(content, dict) else {}


def _read_config(source: ModelSource, folder: Path) -> Checkpoint:
    """Find which library loads `folder`, and refuse a checkpoint that would run code of its own."""
    for library, (name, key, _) in _FILES.items():
        config = _read_json(folder / name)
        if "configuration_files" in config:
            from transformers.configuration_utils import get_configuration_file

            # transformers then reads the file for its own version in place of this one.
            config = _read_json(folder / get_configuration_file(config["configuration_files"]))
        if config.get("quantization_config"):
            raise ToposentryError(
                f"'{source.name}' is quantised, and may fetch kernels to run; load it yourself and wrap it"
            )
        if _OWN_CODE.search(json.dumps(config)):
            raise ToposentryError(f"'{source.name}' asks to run its own code; load it yourself and wrap it")
        if key in config:
            return Checkpoint(source, folder, library, config)
    raise ToposentryError(
        f"'{source.name}' is not an open_clip, timm or transformers checkpoint; check the name, or for "
        "another kind of model give package.module:function"
    )


def _require_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Return `checkpoint`, or raise an error if its weights are not in its folder."""
    if not any(all((checkpoint.folder / file).is_file() for file in files) for files in checkpoint.weights):
        raise ToposentryError(
            f"'{checkpoint.source.name}' lacks {', '.join(checkpoint.weights[0])}; save its weights as "
            "safetensors"
        )
    return checkpoint


def read_preprocess(config: dict[str, Any], size: Any, mode: Any, crop_fraction: float = 1.0) -> Preprocess:
    """Return the preprocessing of a timm or open_clip `config`.

    The resize mode `crop` is called `center` in timm, and `shortest` in open_clip.
    """
    mean, std = tuple(config["mean"]), tuple(config["std"])
    mode = "crop" if mode in ("center", "shortest") else mode
    return Preprocess(tuple(size), mean, std, config["interpolation"], mode, crop_fraction)


def for_inference(network: nn.Module) -> nn.Module:
    """Freeze a network that toposentry loaded, and give its convolutions the faster channels-last layout."""
    network.to(memory_format=torch.channels_last)
    return network.eval().requires_grad_(False)


class _WithoutRandomWeights(TorchFunctionMode):
    """A context manager that skips random initialisation, as the checkpoint will overwrite those weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The tensor methods with these names must still run, because a truncated initialiser calls them until
        # its values are in range.
        if func in (nn.init.normal_, nn.init.uniform_, nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs)


@contextmanager
def building(checkpoint: Checkpoint) -> Iterator[None]:
    """Skip random initialisation while a model is built, and name the checkpoint in any error."""
    try:
        with _WithoutRandomWeights():
            yield
    except Exception as error:
        raise ToposentryError(
            f"{checkpoint.library} cannot load '{checkpoint.source.name}' ({first_line(error)}); "
            "check that its files are whole, and install any package named"
        ) from error
