"""The interface between a `Model` and whatever runs its network."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toposentry.errors import ToposentryError
from toposentry.models.preprocess import Preprocess
from toposentry.models.recipe import ModelRecipe

Activations = dict[str, Tensor]
TOKEN_DISTANCES = "token_distances"
_ENGINE_LOCK = threading.RLock()


@dataclass(frozen=True)
class PassRequest:
    """A request tells a backend what one forward pass must compute.

    Attributes:
        recipe: The model's preprocessing, precision (float32 or bfloat16) and layer names.
        taps: Names of further layers to read. The layer `name` is returned under the key `tap:name`.
        read: A function that turns a tapped layer's activations into one vector per image. By default they
            are pooled.
        is_view: Whether the images are views, which are mildly transformed copies such as crops. Views need
            no `hidden` features, and a backend may run them in faster, less exact arithmetic, such as int8.
        corner: The fraction of the height and width, from the top left, that contains the whole picture. The
            rest of the input can be skipped. It is below 1 only for a backend that sets `skips_patches`.
    """

    recipe: ModelRecipe
    taps: Sequence[str] = ()
    read: Callable[[Tensor], Tensor] | None = None
    is_view: bool = False
    corner: float = 1.0

    @property
    def wants_int8(self) -> bool:
        """Whether the pass should multiply in 8-bit integers, where the backend can."""
        return self.is_view and self.recipe.int8_views


class Backend(ABC):
    """A backend runs a model. Subclass it to guard a model that `wrap` and `load_model` cannot run.

    Write `forward` and `weights_digest`, and give an instance to `wrap`. The attributes below say what the
    backend can do. Without `has_hidden_layers`, the default detector leaves out its check of hidden features.

    Attributes:
        has_gradients: Whether gradients flow from the activations back to the pixels. Most attacks need that.
        has_embedding: Whether `forward` returns an `embedding` apart from the output, such as the input of
            the last layer. It becomes true once `forward` has returned one.
        has_hidden_layers: Whether `forward` returns `hidden` features, the pooled activations of an early
            layer.
        skips_patches: Whether a forward pass can save time by running only the top left corner of the image,
            as a vision transformer can by dropping the other patches.

    Example:
        >>> from toposentry import wrap
        >>> class BrightestChannel(Backend):
        ...     def forward(self, inputs, request):
        ...         return {"output": inputs.mean(dim=(2, 3))}
        ...     def weights_digest(self):
        ...         return "no weights"
        >>> model = wrap(BrightestChannel(), size=8, mean=[0, 0, 0], std=[1, 1, 1], outputs="logits")
        >>> model(torch.rand(5, 3, 8, 8)).logits.shape
        torch.Size([5, 3])
    """

    has_gradients = False
    has_embedding = False
    has_hidden_layers = False
    skips_patches = False

    @property
    def device(self) -> torch.device:
        """The device that `forward` takes its inputs on."""
        return torch.device("cpu")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights, and so of the inputs of `forward`."""
        return torch.float32

    @abstractmethod
    def forward(self, inputs: Tensor, request: PassRequest) -> Activations:
        """Run the model on one batch.

        Args:
            inputs: Normalised images, of shape (N, C, H, W).
            request: What to compute. A simple backend can ignore it.

        Returns:
            Tensors of shape (N, values), by name. `output` is the model's own output. `embedding` is
            optional, and defaults to the output. `hidden` is expected if the backend sets
            `has_hidden_layers`.
        """

    @abstractmethod
    def weights_digest(self) -> str:
        """Return a text that changes whenever the weights do, such as their SHA-256.

        Return "" if the weights cannot be read. The model is then recognised by its outputs alone.
        """

    def run(self, pixels: Tensor, request: PassRequest) -> Activations:
        """Preprocess any number of images, and run `forward` on them in batches.

        Args:
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1].
            request: What to compute.

        Returns:
            The tensors that `forward` returns, with the batches joined.
        """
        preprocess, parts = request.recipe.preprocess, []
        # An inference engine often reuses its buffers, so threads take turns and each result is copied.
        with _ENGINE_LOCK:
            for batch in pixels.split(self.batch_size(preprocess)):
                found = self.forward(self.inputs(batch, preprocess), request)
                parts.append({name: torch.as_tensor(values).clone() for name, values in found.items()})
        self.has_embedding |= "embedding" in parts[0]
        needed = ["output", *(f"tap:{name}" for name in request.taps)]
        needed += ["embedding"] * self.has_embedding
        needed += ["hidden"] * (self.has_hidden_layers and not request.is_view)
        for name in needed:
            if any(name not in part or part[name].ndim != 2 for part in parts):
                raise ToposentryError(
                    f"{type(self).__name__}.forward must return '{name}', of shape (N, values)"
                )
        return concatenate(parts)

    def inputs(self, pixels: Tensor, preprocess: Preprocess) -> Tensor:
        """Return `pixels` as `forward` takes them: resized, normalised, and on the backend's device.

        Args:
            pixels: Images of shape (N, C, H, W), as uint8 or as floats in [0, 1].
            preprocess: The model's preprocessing.
        """
        # The inputs must be contiguous, because users' modules call `view` on their activations.
        return preprocess.normalise(preprocess.conform(pixels).to(self.device).contiguous()).to(self.dtype)

    def batch_size(self, preprocess: Preprocess) -> int:
        """Return the number of images in one call of `forward`.

        Args:
            preprocess: The model's preprocessing. A smaller input size gives a larger batch size.
        """
        return min(512, max(4, self._batch_size_at_224() * 224 * 224 // math.prod(preprocess.size)))

    def inference_batch_size(self, preprocess: Preprocess) -> int:
        """Return the number of images to give `run` at once when no gradient is needed.

        Args:
            preprocess: The model's preprocessing.
        """
        return self.batch_size(preprocess)

    def clear_caches(self) -> None:
        """Forget whatever was derived from the weights, which may have changed since."""
        return

    def _batch_size_at_224(self) -> int:
        """Return the batch size for inputs of 224 x 224 pixels."""
        return 32 if self.device.type == "cpu" else 256


def concatenate(parts: Sequence[Activations]) -> Activations:
    """Join the activations of consecutive batches."""
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
