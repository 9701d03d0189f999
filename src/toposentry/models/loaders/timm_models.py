"""Classifiers from timm."""

from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]
from torch import nn

from toposentry.models.loaders.checkpoints import Checkpoint, building, for_inference, read_preprocess
from toposentry.models.preprocess import Preprocess


def load_network(checkpoint: Checkpoint, size: tuple[int, int] | None = None) -> nn.Module:
    """Return the checkpoint's classifier, frozen and in evaluation mode.

    If `size` is not the checkpoint's own input size, a vision transformer resamples its position embeddings.
    """
    own_size = tuple(checkpoint.config.get("pretrained_cfg", {}).get("input_size", ()))[1:]
    is_resized = size not in (None, own_size) and checkpoint.config["architecture"].startswith("vit_")
    options: dict[str, Any] = {"dynamic_img_size": True} if is_resized else {}
    with building(checkpoint):
        network = timm.create_model(f"local-dir:{checkpoint.folder}", pretrained=True, **options)
    return for_inference(network)


def describe(checkpoint: Checkpoint, network: Any) -> tuple[Preprocess, tuple[str, ...] | None]:
    """Return the checkpoint's own preprocessing, and its class names if it has any."""
    config = network.pretrained_cfg
    size, mode = config["input_size"][1:], config.get("crop_mode", "center")
    preprocess = read_preprocess(config, size, mode, config["crop_pct"])
    if names := config.get("label_names"):
        if isinstance(names, dict):
            # timm uses a dict when some outputs have no name.
            names = [names.get(str(index), index) for index in range(network.num_classes)]
        return preprocess, tuple(map(str, names))
    if subset := infer_imagenet_subset(network):
        descriptions = ImageNetInfo(subset).label_descriptions()
        return preprocess, tuple(description.split(",")[0] for description in descriptions)
    return preprocess, None
