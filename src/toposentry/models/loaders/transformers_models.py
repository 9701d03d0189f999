"""CLIP, SigLIP, BLIP and image classifiers from transformers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers.utils import logging

from toposentry.errors import ToposentryError
from toposentry.images.convert import to_levels, to_pil
from toposentry.models.loaders.checkpoints import Checkpoint, building, for_inference
from toposentry.models.preprocess import Interpolation, Preprocess

# `BlipModel` has other weight names than Salesforce's checkpoints, and would start from random ones.
_CLASSES = {"clip": "CLIPModel", "siglip": "SiglipModel", "blip": "BlipForImageTextRetrieval"}
_INTERPOLATIONS: dict[int, Interpolation] = {2: "bilinear", 3: "bicubic"}
# The library resizes with torchvision, which differs from Pillow by a level or two.
_LEVELS_APART = 3


class _ImageTower(nn.Module):
    def __init__(self, vision: nn.Module, projection: nn.Module, *, pooled: bool) -> None:
        super().__init__()
        self.vision, self.projection, self.pooled = vision, projection, pooled

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.vision(pixel_values=pixels)
        embedding: Tensor = self.projection(output.pooler_output if self.pooled else output[0][:, 0])
        return embedding


class TransformersTowers:
    """Both towers of a checkpoint. Once the prompts are embedded, only the image `network` is needed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._family = checkpoint, checkpoint.config["model_type"]
        self._model = model = _load(getattr(transformers, _CLASSES[self._family]), checkpoint)
        is_blip = self._family == "blip"
        projection = model.vision_proj if is_blip else getattr(model, "visual_projection", nn.Identity())
        self.network: nn.Module = _ImageTower(model.vision_model, projection, pooled=not is_blip).eval()
        self.logit_bias = float(getattr(model, "logit_bias", 0))

    def preprocess(self) -> Preprocess:
        return _preprocess(self._checkpoint)

    @torch.no_grad()
    def class_vectors(self, prompts: list[str], device: torch.device) -> Tensor:
        """The prompts' unit embeddings, times the logit scale. BLIP's retrieval heads have none."""
        model, is_siglip = self._model.to(device), self._family == "siglip"
        with _loading(self._checkpoint):
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                self._checkpoint.folder, trust_remote_code=False
            )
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


def load_network(checkpoint: Checkpoint) -> nn.Module:
    network: nn.Module = _load(transformers.AutoModelForImageClassification, checkpoint)
    return network


def describe(checkpoint: Checkpoint, network: Any) -> tuple[Preprocess, tuple[str, ...] | None]:
    """A classifier's own preprocessing and class names. Of ImageNet's synonyms, the first is kept."""
    names = [str(name) for _, name in sorted(network.config.id2label.items())]
    if names[:1] == ["tench, Tinca tinca"]:
        names = [name.split(",")[0] for name in names]
    return _preprocess(checkpoint), tuple(names) if len(names) > 1 else None


@contextmanager
def _loading(checkpoint: Checkpoint) -> Iterator[None]:
    """Keep the library's reports and progress bars out of ours. What matters in them is raised."""
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with building(checkpoint):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


def _load(kind: Any, checkpoint: Checkpoint) -> Any:
    with _loading(checkpoint):
        model, outcome = kind.from_pretrained(
            checkpoint.folder,
            dtype=torch.float32,
            weights_only=True,
            trust_remote_code=False,
            # The library would otherwise fetch kernels from the Hub, by default or as the checkpoint asks.
            use_kernels=False,
            attn_implementation=None,
            experts_implementation=None,
            output_loading_info=True,
        )
    if missing := sorted(outcome["missing_keys"]):
        raise ToposentryError(
            f"'{checkpoint.source.name}' lacks {len(missing)} of the weights of {type(model).__name__}, "
            f"such as {missing[0]}; give a trained classifier, or an image-text model with both its heads"
        )
    return for_inference(model)


def _preprocess(checkpoint: Checkpoint) -> Preprocess:
    """Read from the processor's settings, then checked against the processor, as its kinds are many."""
    with _loading(checkpoint):
        processor = transformers.AutoImageProcessor.from_pretrained(
            checkpoint.folder, trust_remote_code=False
        )
    try:
        preprocess = _read_settings(processor, checkpoint.config.get("num_channels", 3))
        image = to_levels(Preprocess((301, 403), preprocess.mean, preprocess.std).probe_images()[0])
        theirs = processor(images=to_pil(image), return_tensors="pt")["pixel_values"][0]
        apart = (theirs - preprocess.normalise(preprocess.resize(image) / 255)).abs()
        if apart.max() * min(preprocess.std) * 255 <= _LEVELS_APART:
            return preprocess
    except AttributeError, KeyError, RuntimeError, TypeError, ValueError:
        pass
    raise ToposentryError(
        f"'{checkpoint.source.name}' prepares images in a way that toposentry cannot repeat "
        f"({type(processor).__name__}); load it yourself and wrap it"
    )


def _read_settings(processor: Any, channels: int) -> Preprocess:
    shortest = processor.size.get("shortest_edge")
    scaled = (shortest, shortest) if shortest else (processor.size["height"], processor.size["width"])
    size, fraction = scaled, 1.0
    if getattr(processor, "do_center_crop", False):
        size = processor.crop_size["height"], processor.crop_size["width"]
        # Half a pixel more, so that flooring gives the scaled side back.
        fraction = 1.0 if size == scaled else size[0] / (scaled[0] + 0.5)
    elif getattr(processor, "crop_pct", None):
        # ConvNeXt's rule, which ResNets share.
        shortest, fraction = (shortest, processor.crop_pct) if shortest < 384 else (None, 1.0)
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    return Preprocess(
        size,
        tuple(np.full(channels, mean, float).tolist()),
        tuple(np.full(channels, std, float).tolist()),
        _INTERPOLATIONS[int(processor.resample)],
        "crop" if shortest else "squash",
        fraction,
        library="transformers",
    )
