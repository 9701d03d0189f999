"""Classifiers from timm."""

from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset  # type: ignore[attr-defined]
from timm.layers.attention import Attention
from timm.layers.mlp import Mlp
from timm.models import vision_transformer
from torch import Tensor, nn

from toposentry.models.backends.fast_cpu.operators import GELU, Block, fused_block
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
    for block in filter(_can_fuse, network.modules()):
        block.__class__ = _FusedBlock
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


def _can_fuse(block: Any) -> bool:
    """Return whether `block` is a plain transformer block, with none of timm's optional parts."""
    if type(block) is not vision_transformer.Block or (type(block.attn), type(block.mlp)) != (Attention, Mlp):
        return False
    attention, norms = block.attn, (block.norm1, block.norm2)
    extras = attention.q_norm, attention.k_norm, attention.norm, attention.gate, block.mlp.norm
    return (
        all(isinstance(extra, nn.Identity | None) for extra in extras)
        and all(isinstance(norm, nn.LayerNorm) and norm.bias is not None for norm in norms)
        and isinstance(block.mlp.act, nn.GELU)
    )


class _FusedBlock(vision_transformer.Block):
    """A transformer block that can run in int8."""

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        own: Any = self
        layers = own.attn.qkv, own.attn.proj, own.mlp.fc1, own.mlp.fc2
        weights = tuple((layer.weight, layer.bias) for layer in layers)
        gains = getattr(own.ls1, "gamma", None), getattr(own.ls2, "gamma", None)
        block = Block((own.norm1, own.norm2), weights, own.attn.num_heads, GELU, gains)
        fused = None if attn_mask is not None or is_causal else fused_block(x, block)
        return super().forward(x, attn_mask, is_causal) if fused is None else fused
