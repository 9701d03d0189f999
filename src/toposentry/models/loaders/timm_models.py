"""Classifiers from timm."""

from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]
from torch import nn

from toposentry.models.loaders.checkpoints import Checkpoint, building, for_inference, read_preprocess
from toposentry.models.preprocess import Preprocess


def load_network(checkpoint: Checkpoint) -> nn.Module:
    """Return the checkpoint's classifier, frozen and in evaluation mode."""
    with building(checkpoint):
        network = timm.create_model(f"local-dir:{checkpoint.folder}", pretrained=True)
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
