"""CLIP, SigLIP, BLIP, image classifiers and backbones from transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers.utils import logging

from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels, to_pil
from toposentry.models.loaders.checkpoints import Checkpoint, building, for_inference
from toposentry.models.preprocess import Interpolation, Preprocess, ResizeMode

# `BlipModel` has other weight names than Salesforce's checkpoints, and would start from random ones.
_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel", "blip": "BlipForImageTextRetrieval"}
_INTERPOLATIONS: dict[int, Interpolation] = {2: "bilinear", 3: "bicubic"}
# transformers resizes with torchvision, whose uint8 results differ from Pillow's by 1 or 2 out of 255.
_MAX_LEVEL_DIFFERENCE = 3


class _ImageTower(nn.Module):
    """A vision encoder and its projection, which together give an image's embedding."""

    def __init__(self, vision: nn.Module, projection: nn.Module, *, pooled: bool) -> None:
        super().__init__()
        self.vision, self.projection, self.pooled = vision, projection, pooled

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.vision(pixel_values=pixels)
        embedding: Tensor = self.projection(output.pooler_output if self.pooled else output[0][:, 0])
        return embedding


class ZeroShot:
    """The image and text towers of a CLIP, SigLIP or BLIP checkpoint.

    Once the prompts are embedded, only `network`, the image tower, is needed.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._family = checkpoint, checkpoint.config["model_type"]
        self._model = model = _load(getattr(transformers, _CLASSES[self._family]), checkpoint)
        is_blip = self._family == "blip"
        projection = model.vision_proj if is_blip else getattr(model, "visual_projection", nn.Identity())
        self.network: nn.Module = _ImageTower(model.vision_model, projection, pooled=not is_blip).eval()
        self.logit_bias = float(getattr(model, "logit_bias", 0))

    def preprocess(self) -> Preprocess:
        """Return the checkpoint's own preprocessing."""
        return _preprocess(self._checkpoint)

    @torch.no_grad()
    def class_vectors(self, prompts: list[str], device: torch.device) -> Tensor:
        """Return the prompts' unit embeddings, multiplied by the logit scale, which is 1 for BLIP."""
        model, is_siglip = self._model.to(device), self._family == "siglip"
        with _loading(self._checkpoint) as folder:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            # Without its files, the library makes a tokenizer that reads every word as unknown.
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise ValueError("its tokenizer's files are missing")
        parts = []
        for start in range(0, len(prompts), 64):
            tokens = tokenizer(
                prompts[start : start + 64],
                # SigLIP was trained to attend to the padding, and reads its last position.
                padding="max_length" if is_siglip else "longest",
                padding_side="right",
                max_length=model.config.text_config.max_position_embeddings,
                truncation=True,
                return_tensors="pt",
            ).to(device)
            parts.append(self._embed(tokens["input_ids"], None if is_siglip else tokens["attention_mask"]))
        scale = 1 if self._family == "blip" else model.logit_scale.exp()
        return normalize(torch.cat(parts), dim=1) * scale

    def _embed(self, ids: Tensor, mask: Tensor | None) -> Any:
        model = self._model
        if self._family == "blip":
            return model.text_proj(model.text_encoder(input_ids=ids, attention_mask=mask)[0][:, 0])
        return model.get_text_features(input_ids=ids, attention_mask=mask).pooler_output


def load_image_tower(checkpoint: Checkpoint) -> nn.Module:
    """Return a zero-shot checkpoint's image tower."""
    return ZeroShot(checkpoint).network


class _Backbone(nn.Module):
    """A checkpoint without a head, such as DINOv2. It returns the embedding that the checkpoint pools."""

    num_classes = 0

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(pixel_values=pixels)
        for name in ("image_embeds", "pooler_output"):
            if (embedding := output.get(name)) is not None:
                return cast(Tensor, embedding)
        return cast(Tensor, output.last_hidden_state[:, 0])


def load_network(checkpoint: Checkpoint) -> nn.Module:
    """Return the checkpoint's classifier, or else its backbone, frozen and in evaluation mode."""
    saved_as = next(iter(checkpoint.config.get("architectures") or ()), "")
    if not saved_as.endswith(("Model", "ModelWithProjection")):
        return cast(nn.Module, _load(transformers.AutoModelForImageClassification, checkpoint))
    is_projected = saved_as == "CLIPVisionModelWithProjection"
    model_class = transformers.CLIPVisionModelWithProjection if is_projected else transformers.AutoModel
    return _Backbone(_load(model_class, checkpoint)).eval()


def describe(checkpoint: Checkpoint, network: Any) -> tuple[Preprocess, tuple[str, ...] | None]:
    """Return a model's own preprocessing and class names. Only the first ImageNet synonym is kept."""
    if isinstance(network, _Backbone):
        return _preprocess(checkpoint), None
    names = [str(name) for _, name in sorted(network.config.id2label.items())]
    if names[:1] == ["tench, Tinca tinca"]:
        names = [name.split(",")[0] for name in names]
    return _preprocess(checkpoint), tuple(names) if len(names) > 1 else None


@contextmanager
def _loading(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield the checkpoint's folder, with the logs and progress bars of transformers turned off.

    The callers raise errors of their own for the warnings that matter, such as missing weights.
    """
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with building(checkpoint):
            yield checkpoint.folder
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _load(model_class: Any, checkpoint: Checkpoint) -> Any:
    """Load the checkpoint as a `model_class` without running its code. Missing weights are an error."""
    with _loading(checkpoint) as folder:
        model, report = model_class.from_pretrained(
            folder,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            # The library would otherwise fetch kernels from the Hub, by default or as the checkpoint asks.
            use_kernels=False,
            attn_implementation=None,
            experts_implementation=None,
            output_loading_info=True,
        )
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        # A backbone such as DINO is saved without a pooler, and its embedding is the class token.
        model.pooler = None
    elif missing:
        raise ToposentryError(
            f"'{checkpoint.source.name}' lacks {len(missing)} of the weights of {type(model).__name__}, "
            f"such as {missing[0]}; give a trained classifier, or an image-text model with both its heads"
        )
    return for_inference(model)


def _preprocess(checkpoint: Checkpoint) -> Preprocess:
    """Return the preprocessing of the checkpoint's image processor.

    There are many kinds of processor, so the result is checked against the processor's output for a test
    image.
    """
    with _loading(checkpoint) as folder:
        processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    try:
        preprocess = _read_settings(processor, checkpoint.config.get("num_channels", 3))
        image = to_levels(Preprocess((301, 403), preprocess.mean, preprocess.std).probe_images()[0])
        expected = processor(images=to_pil(image), return_tensors="pt")["pixel_values"][0]
        difference = (expected - preprocess.normalise(preprocess.resize(image) / 255)).abs()
        if difference.max() * min(preprocess.std) * 255 <= _MAX_LEVEL_DIFFERENCE:
            return preprocess
    except AttributeError, KeyError, RuntimeError, TypeError, ValueError:
        pass
    raise ToposentryError(
        f"'{checkpoint.source.name}' prepares images in a way that toposentry cannot repeat "
        f"({type(processor).__name__}); load it yourself and wrap it"
    )


def _read_settings(processor: Any, channels: int) -> Preprocess:
    """Return the preprocessing that the attributes of an image `processor` describe."""
    shortest = processor.size.get("shortest_edge")
    scaled = (shortest, shortest) if shortest else (processor.size["height"], processor.size["width"])
    size, fraction = scaled, 1.0
    if getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"], processor.crop_size["width"]
        # Half a pixel is added, so that rounding `size / fraction` down gives exactly the scaled side.
        fraction = 1.0 if size == scaled else size[0] / (scaled[0] + 0.5)
    elif getattr(processor, "crop_pct", None):
        # This is the rule of ConvNeXt's processor, which ResNets also use.
        shortest, fraction = (shortest, processor.crop_pct) if shortest < 384 else (None, 1.0)
    statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = (tuple(np.full(channels, values, float).tolist()) for values in statistics)
    interpolation = _INTERPOLATIONS[int(processor.resample)]
    mode: ResizeMode = "crop" if shortest else "squash"
    return Preprocess(size, mean, std, interpolation, mode, fraction, library="transformers")
