"""The `Model` class, which gives every kind of vision model the same interface."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from toposentry.errors import ToposentryError
from toposentry.models.backends.fast_cpu.backend import CheckpointBackend
from toposentry.models.backends.layers import find_stages
from toposentry.models.backends.protocol import TOKEN_DISTANCES, Activations, Backend, PassRequest
from toposentry.models.backends.pytorch import TorchBackend
from toposentry.models.decisions import DecisionRule, decision_rule
from toposentry.models.outputs import as_logits
from toposentry.models.preprocess import Preprocess
from toposentry.models.recipe import ModelRecipe


@dataclass(frozen=True)
class Features:
    """The float32 results of one forward pass over N images.

    Attributes:
        logits: The classes' logits, of shape (N, classes). Those of a multi-label model are measured from
            each label's threshold, so that a label is on from 0 up. An embedding model has no classes.
        embedding: The images' embeddings, of shape (N, d) and unit length.
        hidden: The pooled activations of an early layer, of shape (N, h). h is 0 in the results of
            `Model.embed_views`, and for a backend without hidden layers.
        taps: One tensor of shape (N, values) for each further layer that was named in `taps`.
        outputs: The model's own output, of shape (N, values): its logits, its probabilities, or its embedding
            before that is normalised.
        token_distances: How unlike the rest of the image each part of it is, as a flattened square map for
            each image. It is None for views, and for a backend without a late layer of tokens.
    """

    logits: Tensor
    embedding: Tensor
    hidden: Tensor
    taps: tuple[Tensor, ...] = ()
    outputs: Tensor | None = None
    token_distances: Tensor | None = None

    def __getitem__(self, rows: Tensor) -> Features:
        """Return the results of some of the images, given their indices."""
        tensors = {name: value[rows] for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **tensors, taps=tuple(tap[rows] for tap in self.taps))


@dataclass
class Watch:
    """What a model has seen while a detector ran it on one batch of `pixels`.

    Attributes:
        pixels: The batch.
        features: The model's results for that very batch, once it has been called on it.
        gave_nan: Whether any pass gave an image a best logit, or an embedding, that is NaN or infinite.
    """

    pixels: Tensor
    features: Features | None = None
    gave_nan: bool = False


class Model:
    """A model together with its preprocessing and class names. Get one from `load_model` or `wrap`.

    Args:
        backend: What runs the model. For a `torch.nn.Module`, a PyTorch backend is chosen from the recipe.
        recipe: The preprocessing, the class names, the layers to read, and the precision (float32 or
            bfloat16).
        class_vectors: For a zero-shot model, the prompts' unit embeddings times the logit scale, of shape
            (classes, d). The logits are their products with the image's embedding.

    Example:
        >>> from toposentry import wrap
        >>> model = wrap(nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), size=8, mean=0.5, std=0.25)
        >>> model(torch.rand(5, 1, 8, 8)).logits.shape
        torch.Size([5, 3])
    """

    def __init__(
        self, backend: Backend | nn.Module, recipe: ModelRecipe, class_vectors: Tensor | None = None
    ) -> None:
        if isinstance(backend, TorchBackend) and type(backend) in (TorchBackend, CheckpointBackend):
            # The recipe alone decides between these two backends, so that a sentry scans with the same
            # backend that it was fitted with.
            backend = backend.network
        if isinstance(backend, nn.Module):
            backend = (TorchBackend if recipe.source.kind == "code" else CheckpointBackend)(backend)
        self.backend, self.recipe, self.class_vectors = backend, recipe, class_vectors
        self.watch: Watch | None = None

    def __repr__(self) -> str:
        return f"Model({self.recipe.source.name!r}, {self.recipe.output_summary}, {self.recipe.precision})"

    @property
    def labels(self) -> tuple[str, ...]:
        """The class names, in the order of the logits."""
        return self.recipe.labels

    @property
    def rule(self) -> DecisionRule:
        """The rule that turns logits into predictions. `rule.names(logits)` gives them as text."""
        return decision_rule(self.recipe)

    @property
    def preprocess(self) -> Preprocess:
        """How images are resized, cropped and normalised."""
        return self.recipe.preprocess

    @property
    def device(self) -> torch.device:
        """The device that the model runs on."""
        return self.backend.device

    @property
    def has_gradients(self) -> bool:
        """Whether gradients flow from the results back to the pixels, as most attacks need."""
        return self.backend.has_gradients

    @property
    def batch_size(self) -> int:
        """The number of images in one forward pass."""
        return self.backend.batch_size(self.preprocess)

    @property
    def inference_batch_size(self) -> int:
        """The number of images to pass at once when no gradient is needed."""
        return self.backend.inference_batch_size(self.preprocess)

    @property
    def torch_backend(self) -> TorchBackend:
        """The backend, for code that reads a module's layers. It is an error if the model has no module."""
        if not isinstance(self.backend, TorchBackend):
            raise ToposentryError(
                f"this needs the layers of a torch.nn.Module, which {type(self.backend).__name__} does not "
                "have; use the default detector"
            )
        return self.backend

    @property
    def network(self) -> nn.Module:
        """The PyTorch module. For a zero-shot model it is the image tower."""
        return self.torch_backend.network

    def __call__(
        self, pixels: Tensor, taps: Sequence[str] = (), read: Callable[[Tensor], Tensor] | None = None
    ) -> Features:
        """Run the model. The pass is differentiable if the backend has gradients.

        If an image is so close to another prediction that bfloat16 rounding could change it, its logits come
        from a second pass in the dtype of the weights.

        Args:
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1]. Images that have the input
                size count as already cropped. Others are resized and cropped.
            taps: Names of further layers to read.
            read: A function that turns a tapped layer's activations into one vector per image. By default
                they are pooled.

        Returns:
            The images' logits, embeddings and hidden features.
        """
        features = self._decide_close_calls(
            pixels, self._features(pixels, PassRequest(self.recipe, taps, read))
        )
        if self.watch is not None and pixels is self.watch.pixels:
            self.watch.features = features
        return features

    def _decide_close_calls(self, pixels: Tensor, features: Features) -> Features:
        if self.recipe.precision == "float32" or self.backend.dtype == torch.bfloat16:
            return features
        if not (rows := self.rule.close_calls(features.logits.detach())).any():
            return features
        with torch.no_grad():
            in_float32 = PassRequest(replace(self.recipe, precision="float32"))
            exact = self._features(pixels[rows.to(pixels.device)], in_float32)
        # The logits take their values from the second pass, and any gradient from the first.
        corrected = features.logits.detach().index_put((rows,), exact.logits)
        if features.logits.requires_grad:
            corrected = corrected + (features.logits - features.logits.detach()).nan_to_num()
        assert features.outputs is not None
        assert exact.outputs is not None
        return replace(features, logits=corrected, outputs=features.outputs.index_put((rows,), exact.outputs))

    def embed_views(self, pixels: Tensor, corner: float = 1.0) -> Features:
        """Run the model on views as fast as the backend can, possibly in int8, and without hidden features.

        A view is a mildly transformed copy of an image, such as a crop, which a detector compares with the
        original.

        Args:
            pixels: Views of images, of shape (N, C, H, W).
            corner: The fraction of the height and width, from the top left, that contains the picture. A
                vision transformer skips the patches beyond it.

        Returns:
            The views' logits and embeddings.
        """
        if corner < 1 and not self.backend.skips_patches:
            raise ToposentryError(
                "this module cannot run on a corner of an image, as the fitted one did; "
                "give open_clip's model.visual itself, or the checkpoint's name"
            )
        return self._features(pixels, PassRequest(self.recipe, is_view=True, corner=corner))

    def watched(self, watch: Watch) -> Model:
        """Return a copy that records its passes.

        Args:
            watch: The record to fill in.
        """
        (watched := copy(self)).watch = watch
        return watched

    def probe_inputs(self) -> Tensor:
        """Return two fixed test images, as the backend's `forward` takes them."""
        return self.backend.inputs(self.preprocess.probe_images(), self.preprocess)

    def stages(self) -> tuple[str, ...]:
        """Return the names of up to six layers from the network's start to its end, to give as `taps`."""
        with self.torch_backend.exclusive_eval_mode():
            return find_stages(self.network, self.probe_inputs())

    def _activations(self, pixels: Tensor, request: PassRequest) -> Activations:
        """Run the backend, and fill in the entries that it need not give."""
        if pixels.requires_grad and torch.is_grad_enabled() and not self.backend.has_gradients:
            raise ToposentryError(
                "this model gives no gradient; attack it with square or boundary, or name a differentiable "
                "copy of it with --twin, or twin= in Python"
            )
        found = self.backend.run(pixels, request)
        # Probabilities near 0 or 1 hide how far an image moves, so their logits stand in for the embedding.
        output, recipe = found["output"], self.recipe
        stand_in = as_logits(output, True, recipe.task) if recipe.probabilities else output
        return {"embedding": stand_in, "hidden": output[:, :0], TOKEN_DISTANCES: output[:, :0], **found}

    def _features(self, pixels: Tensor, request: PassRequest) -> Features:
        """Run the backend, and turn its activations into float32 logits and unit embeddings."""
        found, recipe = self._activations(pixels, request), self.recipe
        with torch.autocast(self.device.type, enabled=False):
            # An embedding model's embedding is its output, unless a layer is named for it.
            is_output = recipe.task == "embedding" and not recipe.layers.embedding
            raw = found["output" if is_output else "embedding"].float()
            embedding, outputs = normalize(raw, dim=1), found["output"].float()
            if recipe.task == "embedding":
                outputs = raw
            elif self.class_vectors is not None:
                outputs = embedding @ self.class_vectors.to(embedding.device).T + recipe.logit_bias
            logits = as_logits(outputs, recipe.probabilities, recipe.task, recipe.thresholds)
        if self.watch is not None:
            # A classifier may rule a class out with a logit of minus infinity.
            checked = (
                logits.amax(dim=1) if recipe.task == "single-label" else logits if logits.numel() else raw
            )
            self.watch.gave_nan |= not checked.isfinite().all()
        hidden = embedding[:, :0] if request.is_view else found["hidden"].float()
        taps = tuple(found[f"tap:{name}"] for name in request.taps)
        distances = found[TOKEN_DISTANCES] if found[TOKEN_DISTANCES].numel() and not request.is_view else None
        return Features(logits, embedding, hidden, taps, outputs.detach(), distances)


def require_model(model: object) -> None:
    """Raise an error that says how to get a `Model`, unless `model` is one."""
    if not isinstance(model, Model):
        raise ToposentryError(
            f"cannot use a {type(model).__name__} as the model; use load_model(name), "
            "or wrap(module, size=..., mean=..., std=...)"
        )
