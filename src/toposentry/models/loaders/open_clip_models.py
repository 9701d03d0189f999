"""Zero-shot image-text models from open_clip."""

import math
from typing import Any, cast

import open_clip
import torch
from open_clip.model import _build_vision_tower
from open_clip.transformer import QuickGELU, ResidualAttentionBlock, VisionTransformer
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.functional import silu

from toposentry.models.backends.fast_cpu.elementwise import can_overwrite, gate_
from toposentry.models.backends.fast_cpu.operators import GELU, Block, fused_block
from toposentry.models.backends.sharing import shallow_copy
from toposentry.models.loaders.checkpoints import Checkpoint, building, for_inference, read_preprocess
from toposentry.models.preprocess import Preprocess

_ORDINARY_SETTINGS = {"embed_dim", "quick_gelu", "vision_cfg", "text_cfg", "custom_text", "init_logit_bias"}


class ZeroShot:
    """The image and text towers of an open_clip checkpoint.

    Once the prompts are embedded, only `network`, the image tower, is needed.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._name = checkpoint, f"local-dir:{checkpoint.folder}"
        with building(checkpoint):
            changes = _without_hub_kernels(checkpoint.config["model_cfg"].get("text_cfg", {}))
            self._clip = open_clip.create_model(self._name, require_pretrained=True, **changes)
        for_inference(self._clip)
        self.network: nn.Module = self._clip.visual
        self.logit_bias = 0.0 if self._clip.logit_bias is None else float(self._clip.logit_bias)
        _speed_up(self._clip.visual)

    def preprocess(self) -> Preprocess:
        """Return the checkpoint's own preprocessing."""
        config = self._clip.visual.preprocess_cfg
        size = config["size"]
        return read_preprocess(config, (size, size) if isinstance(size, int) else size, config["resize_mode"])

    @torch.no_grad()
    def class_vectors(self, prompts: list[str], device: torch.device) -> Tensor:
        """Return the prompts' unit embeddings, multiplied by the logit scale."""
        with building(self._checkpoint):
            tokens = open_clip.get_tokenizer(self._name)(prompts).to(device)
        clip = self._clip.to(device)
        if type(clip) is open_clip.CLIP and clip.attn_mask is not None and clip.text_pool_type == "argmax":
            # The padding is most of the context. A causal mask hides it from the end token, so it is cut off.
            length = int(tokens.argmax(dim=1).max()) + 1
            tokens = tokens[:, :length]
            clip.positional_embedding.data = clip.positional_embedding[:length]
            clip.attn_mask = clip.attn_mask[:length, :length]
        vectors = torch.cat([clip.encode_text(part, normalize=True) for part in tokens.split(64)])
        scaled: Tensor = vectors * clip.logit_scale.exp()
        return scaled


def load_image_tower(checkpoint: Checkpoint) -> nn.Module:
    """Return the checkpoint's image tower. Of an ordinary CLIP, the text tower is neither built nor read."""
    config = checkpoint.config["model_cfg"]
    is_ordinary = config.keys() <= _ORDINARY_SETTINGS
    if is_ordinary and not config["vision_cfg"].get("timm_model_name"):
        with building(checkpoint):
            visual = _build_vision_tower(
                config["embed_dim"], config["vision_cfg"], config.get("quick_gelu", False)
            )
            if _read_weights(visual, checkpoint):
                _speed_up(for_inference(visual))
                return cast(nn.Module, visual)
    return ZeroShot(checkpoint).network


def _read_weights(visual: nn.Module, checkpoint: Checkpoint) -> bool:
    """Load the image tower's weights, and return whether they were stored under its own names and shapes."""
    with safe_open(checkpoint.folder / checkpoint.weights[0][0], "pt", backend="pread") as file:
        stored = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        wanted = visual.state_dict()
        if any(stored.get(f"visual.{name}") != values.shape for name, values in wanted.items()):
            return False
        weights = {
            name: file.get_tensor(f"visual.{name}").to(values.dtype) for name, values in wanted.items()
        }
    visual.load_state_dict(weights, assign=True)
    return True


def speed_up_copy(visual: nn.Module) -> nn.Module:
    """Return a copy of a user's own image tower, with the same speed-ups as a loaded checkpoint's."""
    network = for_inference(shallow_copy(visual))
    _speed_up(network)
    return network


def _without_hub_kernels(text: dict[str, Any]) -> dict[str, Any]:
    """Return overrides that keep a transformers text tower from fetching an attention kernel from the Hub."""
    if not text.get("hf_model_name"):
        return {}
    settings = (text.get("hf_model_config") or {}) | {"_attn_implementation": None}
    return {"text_cfg": text | {"hf_model_config": settings, "hf_model_pretrained": False}}


class _QuickGELU(nn.Module):
    """An activation that computes `x * sigmoid(1.702 * x)`, in place when no gradient is needed."""

    def forward(self, activations: Tensor) -> Tensor:
        if activations.requires_grad:
            return silu(activations * 1.702) / 1.702
        if can_overwrite(activations):
            return gate_(activations, 1.702)
        return silu(activations.mul_(1.702), inplace=True).mul_(1 / 1.702)


# These are the `slope` and `curve` with which `int8.activate` approximates each activation function.
_ACTIVATIONS = {_QuickGELU: (1.702, 0.0), nn.GELU: GELU}


class _SelfAttentionBlock(ResidualAttentionBlock):  # type: ignore[misc]
    """A transformer block that projects queries, keys and values in one product, and can run in int8."""

    def forward(self, tokens: Tensor, attn_mask: None = None) -> Any:
        attention, mlp, fused = self.attn, self.mlp, None
        if type(mlp.gelu) in _ACTIVATIONS and isinstance(self.ls_1, nn.Identity):
            layers = (
                (attention.in_proj_weight, attention.in_proj_bias),
                *((layer.weight, layer.bias) for layer in (attention.out_proj, mlp.c_fc, mlp.c_proj)),
            )
            block = Block((self.ln_1, self.ln_2), layers, attention.num_heads, _ACTIVATIONS[type(mlp.gelu)])
            fused = fused_block(tokens, block)
        return super().forward(tokens) if fused is None else fused

    def attention(self, q_x: Tensor, k_x: None = None, v_x: None = None, attn_mask: None = None) -> Any:
        return self.attn(q_x)


class _ClassTokenBlock(ResidualAttentionBlock):  # type: ignore[misc]
    """A last transformer block that computes only the class token, because nothing reads the others."""

    def forward(self, tokens: Tensor, attn_mask: None = None) -> Tensor:
        normed = self.ln_1(tokens)
        token = tokens[:, :1] + self.ls_1(self.attention(normed[:, :1], normed, normed))
        output: Tensor = token + self.ls_2(self.mlp(self.ln_2(token)))
        return output


class _CornerTransformer(VisionTransformer):  # type: ignore[misc]
    """A vision transformer that can run on an image's top left corner, with the same position embeddings."""

    def corner(self, images: Tensor, share: float) -> Tensor:
        """Crop `images` to the whole patches that cover the top left `share` of each side."""
        rows, columns = (
            math.ceil(share * count - 1e-6) * side
            for count, side in zip(self.grid_size, self.patch_size, strict=True)
        )
        return images[:, :, :rows, :columns]

    def _embeds(self, images: Tensor) -> Any:
        """Embed the patches as open_clip does, but with the positions of only those that are present."""
        patches = self.conv1(images).permute(0, 2, 3, 1)
        positions = self.positional_embedding[1:].unflatten(0, self.grid_size)
        patches = patches + positions[: patches.shape[1], : patches.shape[2]].to(patches.dtype)
        token = (self.class_embedding + self.positional_embedding[0]).to(patches.dtype)
        return self.ln_pre(torch.cat([token.expand(images.shape[0], 1, -1), patches.flatten(1, 2)], dim=1))


def _speed_up(visual: Any) -> None:
    """Make a vision transformer do less work for the same outputs. Its state dict does not change."""
    if type(visual) is not VisionTransformer:
        return
    blocks = visual.transformer.resblocks
    for block in blocks:
        if isinstance(block.mlp.gelu, QuickGELU):
            block.mlp.gelu = _QuickGELU().eval()
        if type(block) is ResidualAttentionBlock and not isinstance(block.attn, nn.MultiheadAttention):
            block.__class__ = _SelfAttentionBlock
    reads_class_token = visual.pool_type == "tok" and visual.attn_pool is None
    if reads_class_token and isinstance(blocks[-1], ResidualAttentionBlock):
        blocks[-1].__class__ = _ClassTokenBlock
        visual.__class__ = _CornerTransformer
